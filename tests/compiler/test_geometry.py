"""Seeded property tests of windows, resizing and layout, against PyTorch."""

import math

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from toolkit import FLOAT, U55, U85, assert_whole, build, decibels, draw, operators, settled

examples = settings(max_examples=40)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def check(model, shape, npu, floor=26):
    """In float to the last bits, and in int8 through the NPU's rewrites and Vela."""
    model, samples = settled(model), [(x + 0.5,) for (x,) in draw(shape, count=3)]
    try:
        assume(bool(model(*samples[0]).isfinite().all()))
    except RuntimeError:
        assume(False)
    program = torch.export.export(model, samples[0])
    for target, least in ((FLOAT, 90), (npu, floor)):
        compiled = build(program, samples, target, npu_compiler=True, calibration_method="minmax")
        assert_whole(compiled)
        assert decibels(model, compiled, samples) > least


npus = st.sampled_from([U55, U85])


@examples
@given(
    pairs(1, 7), pairs(1, 5), pairs(0, 3), pairs(1, 4), st.sampled_from([1, 1, 2, 4]), pairs(1, 3), pairs(8, 24), npus
)
def test_convolution(kernel, stride, pad, dilation, groups, widths, size, npu):
    check(
        nn.Conv2d(groups * widths[0], groups * widths[1], kernel, stride, pad, dilation, groups),
        (1, groups * widths[0], *size),
        npu,
    )


@examples
@given(pairs(1, 5), pairs(1, 4), pairs(0, 2), pairs(0, 3), pairs(1, 2), st.integers(1, 2), pairs(2, 7), npus)
def test_transposed_convolution(kernel, stride, pad, extra, dilation, groups, size, npu):
    pad = tuple(amount % ((taps + 1) // 2) for amount, taps in zip(pad, kernel, strict=True))
    extra = tuple(amount % step for amount, step in zip(extra, stride, strict=True))
    check(nn.ConvTranspose2d(4, 6, kernel, stride, pad, extra, groups, dilation=dilation), (1, 4, *size), npu)


@examples
@given(
    pairs(1, 10),
    pairs(1, 6),
    pairs(0, 5),
    st.booleans(),
    st.sampled_from(["max", "dilated", True, False]),
    pairs(10, 20),
    npus,
)
def test_pools(kernel, stride, pad, ceil_mode, kind, size, npu):
    pad = tuple(amount % (taps // 2 + 1) for amount, taps in zip(pad, kernel, strict=True))
    if isinstance(kind, bool):
        pool = nn.AvgPool2d(kernel, stride, pad, ceil_mode, count_include_pad=kind)
    else:
        pool = nn.MaxPool2d(kernel, stride, pad, 1 + (kind == "dilated"), ceil_mode=ceil_mode)
    check(pool, (1, 3, *size), npu)


@examples
@given(
    st.sampled_from(
        [("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True), ("area", None)]
    ),
    pairs(1, 20).map(lambda size: {"size": size})
    | st.sampled_from([0.5, 0.7, 1.3, 2.0, 2.5, 3.0, 8.0]).map(lambda f: {"scale_factor": f}),
    pairs(2, 12),
    npus,
)
def test_resize(mode, amount, size, npu):
    check(lambda x: F.interpolate(x, mode=mode[0], align_corners=mode[1], **amount), (1, 3, *size), npu)


@st.composite
def view_chains(draw_from):
    factors = draw_from(st.lists(st.sampled_from([1, 2, 2, 3, 4, 5]), min_size=3, max_size=6))

    def shape():
        shuffled = draw_from(st.permutations(factors))
        cuts = sorted(draw_from(st.sets(st.integers(1, len(factors) - 1), max_size=4)))
        return [math.prod(shuffled[a:b]) for a, b in zip([0, *cuts], [*cuts, len(factors)], strict=True)]

    shapes = [shape() for _ in range(draw_from(st.integers(2, 5)))]
    return [(each, draw_from(st.permutations(range(len(each)))), draw_from(st.integers(0, 3))) for each in shapes]


@settings(max_examples=80)
@given(view_chains(), st.sampled_from(["npu", "pytorch"]))
def test_permute_and_reshape_chains(chain, layout):
    def model(x):
        for shape, order, then in chain:
            x = x.reshape(shape).permute(order)
            ramp = torch.arange(float(x.shape[-1]))
            x = [x, x + ramp, x.flip(0), F.linear(x, torch.diag(ramp + 1).roll(1, 0))][then]
        return x

    samples = draw(tuple(chain[0][0]), count=1)
    compiled = build(settled(model), samples, FLOAT, layout=layout)
    assert_whole(compiled)
    assert decibels(model, compiled, samples) > 120


def test_a_cnn_has_no_transpose_and_takes_nhwc():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ChannelShuffle(2), nn.Conv2d(8, 4, 3), nn.MaxPool2d(2))
    model = settled(nn.Sequential(model, nn.Flatten(), nn.Linear(36, 5)))
    samples = draw((1, 3, 10, 10))
    for target in (FLOAT, U55):
        compiled = build(model, samples, target)
        assert "TRANSPOSE" not in operators(compiled)
        (port,) = compiled.report.partitions[0].inputs
        assert (port.shape, port.dim_order) == ((1, 10, 10, 3), (0, 2, 3, 1))
        assert decibels(model, compiled, samples) > 28


def test_ports_can_keep_pytorchs_layout():
    compiled = build(settled(nn.Conv2d(3, 4, 3)), draw((1, 3, 6, 7)), U55, layout="pytorch")
    (partition,) = compiled.report.partitions
    assert [port.shape for port in (*partition.inputs, *partition.outputs)] == [(1, 3, 6, 7), (1, 4, 4, 5)]


def test_a_tensor_that_is_both_returned_and_read_needs_no_transpose():
    class Both(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y, y.relu()

    assert "TRANSPOSE" not in operators(build(settled(Both(4, 5, 1)), draw((1, 4, 6, 7)), FLOAT))
