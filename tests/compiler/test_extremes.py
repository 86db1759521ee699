"""Values at the edges of what a type or a grid can hold."""

import pytest
import torch
import torch.nn.functional as F

from toolkit import FLOAT, INTEGER, U85, Net, assert_whole, build, decibels, draw


def test_the_float_profile_compares_any_two_int32():
    edges = torch.tensor([0, 1, 3, 4, 5, 2**24, 2**24 + 1, 2**30, 2**31 - 5, 2**31 - 2, 2**31 - 1])
    values = torch.cat([edges, -edges, -edges - 1]).int()
    pair = tuple(each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    model = Net(lambda a, b: (a > b, a >= b, a == b, a < -5))
    assert_whole(compiled := build(model, [pair], FLOAT))
    torch.testing.assert_close(compiled.on("reference")(*pair), model(*pair))


@pytest.mark.parametrize("target", [INTEGER, "tflite", "tflite-micro"])
def test_group_norm_of_a_sparse_map(target):
    pytest.importorskip("tflite_micro" if "tflite" in target else "torch")

    def lit(level, count):
        return (F.pad(torch.full([count], level / 255), (0, 8192 - count)).reshape(1, 8, 32, 32),)

    model = Net(lambda x: F.group_norm(x, 1, eps=1e-8))
    compiled = build(model, [lit(255, 1), lit(100, 3)], target, calibration_method="minmax")
    for sample in (lit(255, 1), lit(30, 1), lit(10, 1), lit(10, 9), lit(1, 50), lit(255, 9), lit(200, 300)):
        assert float(compiled(*sample).max() / model(*sample).max()) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("activations, width", [("int16", 1e-5), ("int8", 1e-7)])
def test_a_very_narrow_clamp(activations, width):
    model, samples = Net(lambda x: (x + x.flip(1)).clamp(0, width)), draw((1, 4, 8, 8), count=3)
    assert decibels(model, build(model, samples, U85, activations=activations), samples) > 15
