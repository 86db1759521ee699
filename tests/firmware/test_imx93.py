"""A split model's .vela.tflite, run the way that NXP's delegate for the i.MX 93 runs one."""

import numpy as np
import pytest
import torch
from torch import nn

import tosac
from toolkit import KEEP_ON_THE_HOST, U55, U85, Net, OnTheHost, build, draw, settled
from tosac.ir.grids import to_reals
from tosac.runtime import litert
from tosac.runtime.npu.memory import ARENA, FAST_SCRATCH, Area
from tosac.runtime.npu.model import NpuProgram
from tosac.runtime.npu.stream import read_container
from tosac.runtime.ports import encode
from tosac.targets.ethos_u import one_file, relocation
from tosac_schemas.graph import Graph
from tosac_serializer.tflite import read_tflite, write_tflite

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
U65 = "ethos-u65-256"
FILE = {"formats": "tflite", "layout": "pytorch", "overrides": KEEP_ON_THE_HOST}


def operand_offsets(data):
    """For each operator, as LiteRT's own schema reads them."""
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    (plan,) = (entry for entry in model.metadata if entry.name == b"OfflineMemoryAllocation")
    offsets = np.frombuffer(bytes(model.buffers[plan.buffer].data), "<i4")[3:]
    return [offsets[[*op.inputs, *op.outputs]].tolist() for op in model.subgraphs[0].operators]


def on_the_npu(op, offsets, weights, arrays):
    """Only the ports are copied to the device's arena and back, and region 1 is the start of that arena."""
    commands, _, scratch, fast, *inputs = op.inputs
    sizes = {ARENA: scratch.type.nbytes, FAST_SCRATCH: fast.type.nbytes}
    program = NpuProgram(*read_container(commands.data.tobytes()), weights, sizes)
    memory = program.fresh_memory()
    ports = zip((*inputs, *op.outputs), offsets[4:], strict=True)
    areas = {value: Area(ARENA, offset, (value.type.nbytes,)) for value, offset in ports}
    for value in inputs:
        memory.write(areas[value], np.frombuffer(arrays[value].tobytes(), np.uint8))
    program.run(memory)
    return [memory.read(areas[value]).view(value.dtype.numpy).reshape(value.shape) for value in op.outputs]


def on_the_cpu(op, arrays):
    inputs = tuple(dict.fromkeys(value for value in op.inputs if not value.is_constant))
    alone = write_tflite(Graph(inputs, (op,), op.outputs))
    return litert.Interpreter(alone, "litert")([arrays[value] for value in inputs])


def as_the_delegate(data, inputs):
    graph = read_tflite(data)
    weights = next(op for op in graph.ops if op.kind == "ethos-u").inputs[1].data.tobytes()
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    for op, offsets in zip(graph.ops, operand_offsets(data), strict=True):
        results = on_the_npu(op, offsets, weights, arrays) if op.kind == "ethos-u" else on_the_cpu(op, arrays)
        arrays.update(zip(op.outputs, results, strict=True))
    return [to_reals(arrays[value], value.type) for value in graph.outputs]


def assert_velas_form(data):
    graph = read_tflite(data)
    calls = [op for op in graph.ops if op.kind == "ethos-u"]
    assert len(calls) > 1 and len({op.inputs[1:4] for op in calls}) == 1
    placed = zip(graph.ops, operand_offsets(data), strict=True)
    assert {offsets[2] for op, offsets in placed if op in calls} == {0}
    # The delegate claims a builtin that has scales on both sides, and then refuses a model where that meets the NPU.
    assert not any(value.type.quant for op in calls for value in (*op.inputs, *op.outputs))
    return calls[0].inputs[3].type.nbytes


def assert_runs(data, compiled, sample):
    (result,) = as_the_delegate(data, [encode(*sample, compiled.report.partitions[0].inputs[0])])
    step = read_tflite(data).outputs[0].type.quant.scale
    np.testing.assert_allclose(result, compiled(*sample), rtol=0, atol=step / 2)


def three_stages(first, second, third, host, x):
    """The first result is held while the others run, so their scratches cannot all start at one place."""
    y = first(x)
    z = second(host(y)).tanh()
    return third(host(z)) + y


CONVOLUTIONS = [nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)]
MODEL = settled(Net(three_stages, *CONVOLUTIONS, OnTheHost(lambda x: x.flip(1))))
SAMPLES = draw((1, 3, 12, 12), count=2)


@pytest.mark.parametrize(
    ("target", "mode"), [(U65, "Dedicated_Sram_384KB"), (U55, "Shared_Sram"), (U85, "Sram_Only")], ids=str
)
def test_the_file_has_velas_own_form(target, mode, tmp_path):
    compiled = build(MODEL, SAMPLES, target, npu_compiler=True, vela=tosac.VelaOptions(memory_mode=mode), **FILE)
    compiled.save(tmp_path)
    data = (tmp_path / "model.vela.tflite").read_bytes()
    report = compiled.report
    assert assert_velas_form(data) == max(partition.estimate.fast_scratch_bytes for partition in report.partitions)
    assert_runs(data, compiled, SAMPLES[1])

    arena = 0
    for op, offsets in zip(read_tflite(data).ops, operand_offsets(data), strict=True):
        placed = zip((*op.inputs, *op.outputs), offsets, strict=True)
        arena = max(arena, *(offset + value.type.nbytes for value, offset in placed if offset >= 0))
    reported = report.memory.external_bytes or report.sram_bytes - report.memory.resident_bytes
    assert arena <= reported < arena + 32 and report.flash_bytes == len(data)
    assert report.memory.resident_bytes == (len(data) if mode == "Sram_Only" else 0)


def test_each_method_has_a_file_of_that_form_and_the_report_counts_them_all(tmp_path):
    data = {"large": SAMPLES, "small": draw((1, 3, 6, 6), count=2)}
    methods = {name: (MODEL, samples[0], samples) for name, samples in data.items()}
    compiled = tosac.compile_methods(methods, target=U65, **FILE)
    compiled.save(tmp_path)
    files = {name: (tmp_path / f"model_{name}.vela.tflite").read_bytes() for name in methods}
    for name, file in files.items():
        assert assert_velas_form(file) <= 384 * 1024
        assert_runs(file, compiled[name], data[name][1])
    assert compiled.report.flash_bytes == sum(map(len, files.values()))


def test_a_stream_that_is_moved_wrongly_fails_the_compile(monkeypatch):
    def with_the_wrong_weights(raws, starts):
        return [
            *relocation.in_one_arena(raws, starts)[:-1],
            *relocation.in_one_arena(raws[-1:], starts[-1:]),
        ]

    monkeypatch.setattr(one_file, "in_one_arena", with_the_wrong_weights)
    with pytest.raises(tosac.TosacError, match=r"\.vela\.tflite file, the command stream of partition 2"):
        build(MODEL, SAMPLES, U55, npu_compiler=True, check=True, **FILE)


def test_partitions_that_the_delegate_would_run_at_once_are_refused():
    class Apart(tosac.Partitioner):
        def partition(self, program):
            result = super().partition(program)
            for node in result.tagged_exported_program.graph.nodes:
                if "delegation_tag" in node.meta:
                    node.meta["delegation_tag"] = node.name
            return result

    x = torch.arange(8, dtype=torch.int32)
    program = torch.export.export(Net(lambda a, b: (a.clamp(min=2), b.clamp(max=5))), (x, x.clone()))
    with pytest.raises(tosac.TosacError, match="does not depend on the one before"):
        tosac.to_backend(program, Apart(U65, formats="tflite"))
