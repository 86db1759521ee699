"""Convolutions of every kind, as plain 2-D ones over NHWC images."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosac.frontend.importing.registry import rule
from tosac.ir import compose
from tosac.ir.expansions import windows
from tosac.ir.expr import Expr, concat
from tosac.ir.forms import either
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Array, Shape, TensorType

Ints = Sequence[int]
Pads = Sequence[tuple[int, int]]


def per_axis(values: int | Ints, count: int, what: str) -> Shape:
    values = (values,) if isinstance(values, int) else tuple(values)
    require(len(values) in (1, count), f"{what} has {len(values)} values for {count} axes")
    return values * (count // len(values))


@rule("conv1d conv2d conv3d")
def _conv(x: Expr, weight: Expr, bias: Expr | None, *geometry: Any, like: TensorType) -> Expr:
    stride, padding, dilation, groups = geometry
    return _convolution(x, weight, bias, stride, padding, dilation, False, [0], groups, like=like)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(x: Expr, weight: Expr, bias: Expr | None, *geometry: Any, like: TensorType) -> Expr:
    stride, padding, output_padding, groups, dilation = geometry
    return _convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups, like=like)


@rule("convolution _convolution")
def _convolution(
    x: Expr,
    weight: Expr,
    bias: Expr | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
    *_: bool,
    like: TensorType,
) -> Expr:
    require(x.dtype.is_float, f"a convolution of {x.dtype} tensors", "cast them to float")
    kernel, count = weight.shape[2:], weight.rank - 2
    stride, dilation = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
    if isinstance(padding, str):
        spans = [(taps - 1) * step * (padding == "same") for taps, step in zip(kernel, dilation, strict=True)]
        pads = [(span // 2, span - span // 2) for span in spans]
    else:
        pads = [(amount, amount) for amount in per_axis(padding, count, "padding")]
    image = x.with_rank(weight.rank).move(1, -1)
    fused_bias = bias.data if bias is not None and bias.is_constant and weight.is_constant else None
    if not weight.is_constant and transposed:
        raise Unsupported("its weights are only known at run time", "make them a parameter or a buffer")
    if not weight.is_constant:
        y = _as_product(image, weight, stride, pads, dilation, groups)
    elif transposed:
        y = _transposed(image, weight.data, fused_bias, stride, pads, dilation, groups, like.shape[-count:])
    else:
        y = _plain(image, np.moveaxis(weight.data, 1, -1), fused_bias, stride, pads, dilation, groups)
    return (y + bias if bias is not None and fused_bias is None else y).move(-1, 1).reshape(*like.shape)


def _plain(x: Expr, weight: Array, bias: Array | None, stride: Shape, pads: Pads, dilation: Shape, groups: int) -> Expr:
    """Over one, two or three axes, with channels last in `x` and in `weight`."""
    if x.rank == 3:
        row = x.reshape(x.shape[0], 1, *x.shape[1:])
        y = _plain(row, weight[:, None], bias, (1, *stride), [(0, 0), *pads], (1, *dilation), groups)
        return y.reshape(y.shape[0], *y.shape[2:])
    if x.rank == 5:  # the kernel's depth joins the channels, and the result's depth joins the batch
        planes = windows(x.pad({1: pads[0]}), 1, weight.shape[1], stride[0], dilation[0])
        stacked = concat([plane.reshape(-1, *x.shape[2:4], groups, x.shape[4] // groups) for plane in planes], 4)
        flat = np.moveaxis(weight, 1, 3).reshape(len(weight), *weight.shape[2:4], -1)
        y = _plain(stacked.reshape(*stacked.shape[:3], -1), flat, bias, stride[1:], pads[1:], dilation[1:], groups)
        return y.reshape(x.shape[0], -1, *y.shape[1:])
    x = x.pad({axis: (min(before, 0), min(after, 0)) for axis, (before, after) in enumerate(pads, 1)})
    return compose.conv(x, weight, bias, stride, tuple(max(n, 0) for pair in pads for n in pair), dilation, groups)


def _transposed(
    x: Expr, weight: Array, bias: Array | None, stride: Shape, pads: Pads, dilation: Shape, groups: int, size: Shape
) -> Expr:
    """Each phase of the result (its index modulo the stride) is a plain convolution with every stride-th tap."""
    count = len(stride)
    spans = [(taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilation, strict=True)]
    taps = [math.ceil(span / step) for span, step in zip(spans, stride, strict=True)]
    spread = np.zeros((*weight.shape[:2], *np.multiply(taps, stride)), np.float32)
    spread[(..., *(slice(0, span, step) for span, step in zip(spans, dilation, strict=True)))] = weight
    # [group, in, out, tap, phase, tap, phase...] to [group, phases..., out, reversed taps..., in]
    spread = spread.reshape(groups, -1, weight.shape[1], *itertools.chain(*zip(taps, stride, strict=True)))
    tap_axes, phase_axes = range(3, spread.ndim, 2), range(4, spread.ndim, 2)
    kernel = np.flip(spread, tuple(tap_axes)).transpose(0, *phase_axes, 2, *tap_axes, 1)
    if bias is not None:
        bias = np.repeat(bias.reshape(groups, 1, -1), math.prod(stride), 1).ravel()
    starts = [before for before, _ in pads]
    inner = [
        (taps[i] - 1 - starts[i] // stride[i], (starts[i] + size[i] - 1) // stride[i] + 1 - x.shape[1 + i])
        for i in range(count)
    ]
    ones = (1,) * count
    kernel = kernel.copy().reshape(-1, *taps, kernel.shape[-1])
    real_taps = list(map(_real_taps, weight.shape[2:], stride, dilation))
    if all(each.all() for each in real_taps):
        y = _plain(x, kernel, bias, ones, inner, ones, groups)
    else:
        y = either(
            x.builder,
            lambda: _plain(x, kernel, bias, ones, inner, ones, groups),
            lambda: _by_real_taps(x.pad(dict(enumerate(inner, 1))), kernel, bias, real_taps, groups),
        )
    cells = y.shape[1:-1]
    y = y.reshape(*y.shape[:-1], groups, *stride, -1)
    y = y.permute(0, *itertools.chain(*((1 + i, count + 2 + i) for i in range(count))), count + 1, -1)
    y = y.reshape(x.shape[0], *(a * b for a, b in zip(cells, stride, strict=True)), -1)
    for i in range(count):
        y = y.narrow(1 + i, starts[i] % stride[i], size[i])
    return y


def _real_taps(taps: int, stride: int, dilation: int) -> Array:
    """As [phases, reversed taps]: which weights along one axis are the model's, and no zeros in between."""
    span = (taps - 1) * dilation + 1
    is_real = np.zeros(math.ceil(span / stride) * stride, bool)
    is_real[:span:dilation] = True
    return is_real.reshape(-1, stride)[::-1].T


def _by_real_taps(x: Expr, kernel: Array, bias: Array | None, real_taps: Sequence[Array], groups: int) -> Expr:
    """One convolution for each set of phases that have the same taps. `x` is padded already."""
    count = len(real_taps)
    bias = np.zeros(len(kernel)) if bias is None else bias
    cells = [size - taps + 1 for size, taps in zip(x.shape[1:-1], kernel.shape[1:-1], strict=True)]
    all_channels = np.arange(len(kernel)).reshape(groups, *map(len, real_taps), -1)
    parts = []
    order = []
    for patterns in itertools.product(*(np.unique(each, axis=0) for each in real_taps)):
        phases = [(each == pattern).all(1) for each, pattern in zip(real_taps, patterns, strict=True)]
        channels = all_channels[:, *np.ix_(*phases)].ravel()
        order.append(channels)
        used = [np.flatnonzero(pattern) for pattern in patterns]
        if not all(map(len, used)):
            parts.append(x.constant(np.broadcast_to(bias[channels], (x.shape[0], *cells, len(channels))).copy()))
            continue
        image = x
        for axis, taps in enumerate(used):
            image = image.narrow(1 + axis, int(taps[0]), cells[axis] + int(taps[-1] - taps[0]))
        gaps = tuple(int(np.diff(taps).max(initial=1)) for taps in used)
        weight = kernel[channels][:, *np.ix_(*used)].copy()
        parts.append(_plain(image, weight, bias[channels], (1,) * count, [(0, 0)] * count, gaps, groups))
    return compose.take(concat(parts, -1), -1, np.argsort(np.concatenate(order)))


def _as_product(x: Expr, weight: Expr, stride: Shape, pads: Pads, dilation: Shape, groups: int) -> Expr:
    """Weights that change at run time cannot be a convolution's, so the patches are multiplied as a matrix."""
    patches = [x.pad(dict(enumerate(pads, 1)))]
    for axis, (taps, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True), 1):
        patches = [cell for patch in patches for cell in windows(patch, axis, taps, step, gap)]
    rows = concat([patch.reshape(-1, groups, weight.shape[1]) for patch in patches], 2).move(1, 0)
    columns = weight.move(1, -1).reshape(groups, weight.shape[0] // groups, -1).move(1, 2)
    return rows.op(Kind.MATMUL, columns).move(0, 1).reshape(*patches[0].shape[:-1], -1)
