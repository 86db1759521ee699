"""In floats, an infinity or a NaN reaches the results that it reaches in PyTorch, and no others."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tosac
from judging import LITERT, shipped
from toolkit import FLOAT, Net, assert_whole, draw, settled

PLACES = torch.tensor([5, 0, 5, 2, 5, 1, 7])
GRID = torch.linspace(-1.4, 1.3, 40).reshape(1, 2, 10, 2).flip(1)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        edges = torch.eye(7).roll(2, 0) - torch.eye(7).roll(3, 1) / 2
        edges[0], edges[3] = 0, 0.25
        self.register_buffer("edges", edges.to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.edges, x)


SPREADERS = {
    "cumsum": (lambda x: x.cumsum(0), (151, 3)),
    "adaptive_pool": (nn.AdaptiveAvgPool2d((5, 4)), (1, 2, 12, 11)),
    "bicubic": (lambda x: F.interpolate(x, (14, 16), mode="bicubic"), (1, 2, 12, 11)),
    "index_add": (lambda x: torch.ones(9, 3).index_add(0, PLACES, x), (7, 3)),
    "run_time_index_add": (lambda x, i: torch.ones(9, 3).index_add(0, i, x), (7, 3), PLACES.clone),
    "sparse": (Sparse(), (7, 3)),
    "fold": (lambda x: F.fold(x, (7, 8), (3, 2), dilation=(1, 2)), (1, 12, 30)),
    "grid_sample": (lambda x: F.grid_sample(x, GRID, align_corners=False), (1, 2, 6, 6)),
    "bidirectional": (Net(lambda gru, x: gru(x)[0], nn.GRU(2, 3, bidirectional=True)), (8, 2, 2)),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (1, 4, 5, 6)),
    "transposed_with_gaps": (nn.ConvTranspose1d(2, 3, 3, 4, dilation=2), (1, 2, 9)),
}


def planted(x, number):
    x = x.clone()
    x.view(-1)[[0, x.numel() * 2 // 5]] = number
    return x


@pytest.mark.parametrize("target", [FLOAT, LITERT])
@pytest.mark.parametrize("name", SPREADERS)
def test_an_infinity_does_not_spread(name, target):
    model, *inputs = SPREADERS[name]
    model, samples = settled(model), draw(*inputs, count=1)
    assert_whole(compiled := shipped(model, samples, target))
    x, *others = samples[0]
    torch.testing.assert_close(compiled.on("reference")(x, *others), model(x, *others), atol=1e-4, rtol=1e-4)
    for number in (-math.inf, math.nan):
        expected = model(planted(x, number), *others)
        actual = compiled.on("reference")(planted(x, number), *others)
        is_finite = expected.isfinite()
        assert is_finite.any()
        torch.testing.assert_close(actual[is_finite], expected[is_finite], atol=1e-4, rtol=1e-4)
        assert not (actual[~is_finite].abs() < 1e38).any()  # TFLite's layers saturate


def test_a_resize_in_a_file_spreads_no_infinity(tmp_path):
    onnx = pytest.importorskip("onnx")
    node = onnx.helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="cubic")
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 1, 12, 11])
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 1, 14, 16])
    sizes = onnx.helper.make_tensor("sizes", onnx.TensorProto.INT64, [4], [1, 1, 14, 16])
    graph = onnx.helper.make_graph([node], "resize", [x], [y], [sizes])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), tmp_path / "m.onnx")
    image = torch.ones(1, 1, 12, 11)
    image[0, 0, 0, 0] = math.inf
    result = tosac.compile(tmp_path / "m.onnx", target=FLOAT).on("reference")(image)
    torch.testing.assert_close(result[0, 0, 4:], torch.ones(10, 16))


@pytest.mark.parametrize("target", [FLOAT, LITERT])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_ranks_nan_above_every_number(largest, target):
    top = torch.finfo(torch.float32).max
    x = torch.tensor([[1, math.inf, -math.inf, math.nan, top, -top], [math.nan, 2, -3, math.inf, 0, -math.inf]])
    model = Net(lambda x: tuple(x.topk(6, largest=largest))).eval()
    assert_whole(compiled := shipped(model, draw((2, 6), count=1), target))
    torch.testing.assert_close(compiled.on("reference")(x), model(x), equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.nan_to_num(a / b * 0.5, posinf=7, neginf=-7),
        lambda a, b: (a / b + 1).isfinite(),
        lambda a, b: a.masked_fill(b == 0, -math.inf) * 0.5 + b,
        lambda a, b: ((b == 0) * torch.finfo(torch.float32).min + a).isinf(),
    ],
    ids=["nan_to_num", "isfinite", "stored", "finite_mask"],
)
def test_tflite_keeps_the_infinities_that_a_model_asks_about(function):
    model, sample = Net(function).eval(), (torch.tensor([1.0, -2, 3]), torch.tensor([0.0, 0, 2]))
    assert_whole(compiled := shipped(model, draw((3,), (3,), count=1), LITERT))
    torch.testing.assert_close(compiled(*sample), model(*sample))
