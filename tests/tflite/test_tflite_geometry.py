"""Random windows and resizes. PyTorch's padding is TFLite's SAME or VALID only now and then."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tosac_serializer.tflite_format import SAME, VALID

seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)


def pairs(least, greatest):
    return st.tuples(st.integers(least, greatest), st.integers(least, greatest))


def check_everywhere(subject, model, shape):
    try:
        model(torch.zeros(shape))
    except RuntimeError:  # the window is larger than the image
        assume(False)
    model = subject(model, torch.randn(shape) + 1)
    for mode in ("float", "micro", "neutron"):
        assert model.check(mode).outputs


@seeded
@given(pairs(4, 12), pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.sampled_from([1, 2, 4]), st.integers(1, 2))
def test_convolutions(subject, size, kernel, stride, padding, dilation, groups, batch):
    torch.manual_seed(0)
    check_everywhere(subject, nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups), (batch, 4, *size))


@seeded
@given(pairs(4, 12), pairs(1, 5), pairs(1, 3), pairs(0, 2), st.booleans(), st.sampled_from(["max", "all", "inside"]))
def test_pools(subject, size, kernel, stride, padding, ceil_mode, counted):
    torch.manual_seed(0)
    window = kernel, stride, tuple(min(amount, taps // 2) for amount, taps in zip(padding, kernel, strict=True))
    if counted == "max":
        pool = nn.MaxPool2d(*window, ceil_mode=ceil_mode)
    else:
        pool = nn.AvgPool2d(*window, ceil_mode=ceil_mode, count_include_pad=counted == "all")
    check_everywhere(subject, pool, (1, 3, *size))


@seeded
@given(pairs(1, 9), pairs(1, 24), st.sampled_from(["nearest", "nearest-exact", "bilinear", "aligned"]))
def test_resizes(subject, size, wanted, mode):
    torch.manual_seed(0)
    options = {"mode": "bilinear", "align_corners": True} if mode == "aligned" else {"mode": mode}
    check_everywhere(subject, lambda x: F.interpolate(x, wanted, **options), (1, 3, *size))


@pytest.mark.parametrize(
    ("size", "stride", "padding", "kinds", "mode"),
    [
        (8, 1, 1, ["CONV_2D"], SAME),
        (9, 2, 1, ["CONV_2D"], SAME),
        (8, 2, 0, ["CONV_2D"], VALID),
        (8, 2, 1, ["PAD", "CONV_2D"], VALID),  # SAME would put the one padded row at the other end
    ],
)
def test_a_pad_is_explicit_only_where_it_must_be(subject, size, stride, padding, kinds, mode):
    graph = subject(nn.Conv2d(3, 4, 3, stride, padding), (1, 3, size, size)).check("micro")
    assert ([op.kind for op in graph.ops], graph.ops[-1].attrs["padding"]) == (kinds, mode)
