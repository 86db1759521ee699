"""Programs that already hold quantize and dequantize nodes."""

import pytest

pytest.importorskip("torchao")

import numpy as np
import torch
from torch import nn

import tosac
from pt2e.helpers import IMAGE, TOKENS, U55, Wired, draw, quantize, small_cnn, sqnr
from tosac_serializer.tosa import read_tosa

ops = torch.ops.quantized_decomposed
LOWERINGS = {
    "compile": lambda program: tosac.compile(program, target="tosa-1.0+int"),
    "to_backend": lambda program: tosac.to_backend(program, tosac.Partitioner("tosa-1.0+int")),
}


def on_grid(x, scale, zero_point=0, dtype=torch.int8):
    grid = scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)


class Quantized(nn.Module):
    """Its weights use a tenth of their range, so choosing scales afresh would give other integers."""

    def __init__(self, layer, shape, axis):
        super().__init__()
        self.layer, self.axis = layer, axis
        self.register_buffer("weight", torch.randint(-12, 13, shape, dtype=torch.int8))
        self.register_buffer("scales", torch.rand(shape[axis]) * 0.02 + 0.01)

    def forward(self, x):
        weight = ops.dequantize_per_channel(self.weight, self.scales, None, self.axis, -127, 127, torch.int8)
        return on_grid(self.layer(on_grid(x, 0.03, 5), weight), 0.04, -7)


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [(torch.conv2d, (6, 4, 3, 3), 0), (torch.conv_transpose2d, (4, 6, 1, 1), 1), (torch.matmul, (8, 5), 1)],
)
def test_scales_and_integer_weights_are_kept(lowering, layer, shape, axis, tmp_path):
    model, (x,) = Quantized(layer, shape, axis), draw(IMAGE)[0]
    compiled = LOWERINGS[lowering](torch.export.export(model, (x,)))
    (partition,) = compiled.report.partitions
    ports = (*partition.inputs, *partition.outputs)
    assert [(port.scale, port.zero_point) for port in ports] == [(0.03, 5), (0.04, -7)]
    compiled.save(tmp_path / "bundle")
    graph = read_tosa((tmp_path / "bundle" / partition.files["tosa"]).read_bytes())
    (weight,) = (op.inputs[1].data for op in graph.ops if op.kind == "CONV2D")
    assert np.array_equal(np.sort(weight, None), np.sort(model.weight.numpy(), None))
    assert (compiled(x) - model(x)).abs().max() < 0.041


def test_the_partitioner_tags_every_node_of_a_quantized_model():
    program = quantize(small_cnn(), draw(IMAGE))
    result = tosac.Partitioner(U55).partition(program)
    calls = [node for node in result.tagged_exported_program.graph.nodes if node.op == "call_function"]
    assert {node.meta.get("delegation_tag") for node in calls} == {"tag0"}


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (lambda x: on_grid(x, 0.03).tanh(), "not quantized"),
        (lambda x: on_grid(on_grid(x, 0.03).log_softmax(-1), 0.05, 127), "not quantized"),
        (
            lambda x: on_grid((y := on_grid(x, 0.03)) * (y.abs().mean(-1, True) + 1e-6).rsqrt(), 0.03),
            "not quantized",
        ),
        (lambda x: on_grid(on_grid(x, 0.03, 128, torch.uint8).tanh(), 0.01), "uint8"),
    ],
    ids=["no grid after it", "no range inside it", "a useless range inside it", "unsigned"],
)
@pytest.mark.filterwarnings("ignore::tosac.TosacWarning")
def test_what_has_no_usable_grid_stays_on_the_host(inner, reason):
    (x,) = draw(TOKENS)[0]
    compiled = tosac.compile(Wired(inner), (x,), target=U55, npu_compiler=False)
    assert any(reason in each.reason for each in compiled.report.host_ops)
    assert sqnr(inner(x), compiled(x)) > 30


def test_xnnpacks_quantizer():
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    model, samples = small_cnn(), draw(IMAGE)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    compiled = tosac.compile(quantize(model, samples, quantizer), target=U55, npu_compiler=False)
    assert (len(compiled.report.partitions), compiled.report.host_ops) == (1, ())
    assert sqnr(model(*samples[0]), compiled(*samples[0])) > 25
