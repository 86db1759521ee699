"""Rankings, the indices of pools, products along an axis, distances and constant warps."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from catalogue import above_zero
from judging import EXACT, LITERT, MICRO, assert_right_and_whole, on_targets, shipped, spaced, worst_decibels
from toolkit import FLOAT, U55, U85, Net, draw

GRID = torch.randn(1, 5, 7, 2, generator=torch.Generator().manual_seed(0)) * 0.8


def detections(heat, sizes):
    """As a centre-point detector decodes them."""
    scores, best = heat.flatten(1).topk(4)
    label, cell = best // 30, best % 30
    size = sizes.flatten(2).gather(2, cell[:, None].expand(-1, 2, -1))
    return scores, label, torch.stack([cell % 6, cell // 6], 1).float() + size


def unpooled(x):
    values, places = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return places, F.max_unpool2d(values, places, 3, 2, 1, x.shape[2:])


def warps(x):
    ways = (("bilinear", "zeros", False), ("bilinear", "reflection", True), ("nearest", "border", False))
    return [F.grid_sample(x, GRID, *way) for way in ways]


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", (torch.eye(7).roll(2, 0) - torch.eye(7).roll(3, 1) / 2)[:5].to_sparse())

    def forward(self, x):
        return self.edges @ x


CASES = {
    "detections": ([FLOAT, U55, U85], detections, spaced(1, 3, 5, 6), (1, 2, 5, 6)),
    "least_along_rows": ([MICRO], lambda x: x.topk(3, 0, largest=False), spaced(9, 4)),
    "unpooled": ([LITERT, U85], unpooled, spaced(1, 2, 7, 6)),
    "products": ([FLOAT, U55], lambda x: (x.cumprod(1), x.prod(1)), above_zero(3, 5, 2)),
    "distances": ([U55], lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1)), (2, 5, 3), (4, 3)),
    "bilinear": ([MICRO], nn.Bilinear(5, 3, 4), (2, 3, 5), (2, 3, 3)),
    "sparse": ([U85], Graph(), (7, 4)),
    "warps": ([FLOAT, U85], warps, (1, 2, 6, 4)),
}


@on_targets(CASES)
def test_right_and_whole(target, case):
    assert_right_and_whole(target, *case)


@pytest.mark.parametrize("target", [FLOAT, U55])
def test_topk_takes_each_of_equal_values_once(target):
    x = torch.tensor([[-2.0, 3, -2, 3, -2, -2]])
    compiled = shipped(Net(lambda x: x.topk(5)).eval(), [(x,)], target)
    assert not compiled.report.host_ops
    assert compiled.on("reference")(x)[1].tolist() == [[1, 3, 0, 2, 4]]


@pytest.mark.parametrize("target", [U55, U85])
def test_a_run_time_grid_is_not_quantized(target):
    model = Net(lambda x, grid: F.grid_sample(x, grid, align_corners=False)).eval()
    compiled = shipped(model, draw((1, 2, 6, 6), (1, 3, 3, 2), count=1), target)
    assert "computes positions" in compiled.report.host_ops[0].reason


def test_topk_of_very_many_stays_on_the_host():
    model, samples = Net(lambda x: x.topk(301)).eval(), draw((400,), count=1)
    compiled = shipped(model, samples, FLOAT)
    assert "301 values" in compiled.report.host_ops[0].reason
    assert worst_decibels(model, compiled, samples) == EXACT
