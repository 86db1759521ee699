"""Operators and parts of operators that both formats have."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tosac.frontend.capture.files.source import check_size
from tosac.frontend.capture.files.tape import Ints, Operator
from tosac_schemas.errors import require
from tosac_schemas.graph import Array

Pads = Sequence[tuple[int, int]]  # before and after, for each spatial axis
_LONGEST_WINDOW = 256  # NPUs take no longer one, but they reduce an axis of any length.


def same_pads(sizes: Ints, kernel: Ints, strides: Ints, dilations: Ints, more_first: bool = False) -> Pads:
    """So that each axis keeps its size, over the stride."""
    totals = (
        max((math.ceil(size / stride) - 1) * stride + (taps - 1) * gap + 1 - size, 0)
        for size, taps, stride, gap in zip(sizes, kernel, strides, dilations, strict=True)
    )
    return [(total - total // 2, total // 2) if more_first else (total // 2, total - total // 2) for total in totals]


def padded(x: Tensor, pads: Pads, value: float = 0) -> Tensor:
    """On its last axes."""
    return F.pad(x, [amount for pair in pads[::-1] for amount in pair], value=value) if any(map(any, pads)) else x


def mirrored(x: Tensor, pads: Pads, mode: str) -> Tensor:
    """`mode` is NumPy's."""
    for axis, pair in enumerate(pads):
        if any(pair) and mode == "reflect" and 0 <= min(pair) <= max(pair) < x.shape[axis]:
            rows = x.movedim(axis, -1)
            x = F.pad(rows.reshape(1, -1, x.shape[axis]), pair, mode).reshape(*rows.shape[:-1], -1).movedim(-1, axis)
        elif any(pair):
            places = np.pad(np.arange(x.shape[axis]), np.maximum(pair, 0), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.tensor(places[max(-pair[0], 0) : len(places) + min(pair[1], 0)]))
    return x


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, pads: Pads, *geometry: Ints, groups: int) -> Tensor:
    """With the channels first. `geometry` is the strides and the dilations."""
    (strides, dilations), is_even = geometry, all(before == after for before, after in pads)
    require(1 <= len(pads) <= 3, f"it has {len(pads)} spatial axes")
    function: Operator = getattr(F, f"conv{len(pads)}d")
    own = [before for before, _ in pads] if is_even else 0
    result: Tensor = function(x if is_even else padded(x, pads), weight, bias, strides, own, dilations, groups)
    return result


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, pads: Pads, *geometry: Ints, groups: int
) -> Tensor:
    """`pads` are cut off the whole result. A negative one adds positions that hold only the bias."""
    (strides, dilations), function = geometry, getattr(F, f"conv_transpose{len(pads)}d")
    if all(0 <= before - after < stride and before >= 0 for (before, after), stride in zip(pads, strides, strict=True)):
        own, extra = [before for before, _ in pads], [before - after for before, after in pads]
        result: Tensor = function(x, weight, bias, strides, own, extra, groups, dilations)
        return result
    only_cuts = min(map(min, pads)) >= 0
    y = function(x, weight, bias if only_cuts else None, strides, 0, 0, groups, dilations)
    y = padded(y, [(-before, -after) for before, after in pads])
    return y if only_cuts or bias is None else y + bias.reshape(-1, *[1] * len(pads))


def _is_one_or_all(taps: int, size: int) -> bool:
    return taps in (1, size)


def max_pool(x: Tensor, kernel: Ints, pads: Pads, strides: Ints, dilations: Ints) -> Tensor:
    is_plain = not any(map(any, pads)) and max(strides) == max(dilations) == 1
    if is_plain and max(kernel) > _LONGEST_WINDOW and all(map(_is_one_or_all, kernel, x.shape[2:])):
        return x.amax([axis for axis, taps in enumerate(kernel, 2) if taps > 1], keepdim=True)
    function: Operator = getattr(F, f"max_pool{len(pads)}d")
    if own := _own_padding(x, kernel, pads, strides, dilations):
        return torch.as_tensor(function(x, kernel, strides, own[0], dilations, own[1]))
    # A copy of the edge lies in every window that the padding does, so it changes no maximum and needs no range.
    has_the_edge = max(dilations) == 1 and all(max(pair) < taps for pair, taps in zip(pads, kernel, strict=True))
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    amounts = [amount for pair in pads[::-1] for amount in pair]
    x = F.pad(x, amounts, "replicate") if has_the_edge else padded(x, pads, lowest)
    return torch.as_tensor(function(x, kernel, strides, 0, dilations))


def average_pool(x: Tensor, kernel: Ints, pads: Pads, strides: Ints, dilations: Ints, counted: Pads) -> Tensor:
    """`counted` is that share of `pads` which counts towards a window's size."""
    own = _own_padding(x, kernel, pads, strides, dilations) if max(dilations) == 1 else None
    if own and (not any(map(any, counted)) or list(counted) == [(each, each) for each in own[0]]):
        function: Operator = getattr(F, f"avg_pool{len(pads)}d")
        return torch.as_tensor(function(x, kernel, strides, *own, any(map(any, counted))))
    shares = []
    for size, taps, pair, stride, gap, (first, last) in zip(
        x.shape[2:], kernel, pads, strides, dilations, counted, strict=True
    ):
        starts = np.arange(-pair[0], size + pair[1] - (taps - 1) * gap, stride)
        places = starts[:, None] + gap * np.arange(taps)
        shares.append(taps / ((places >= -first) & (places < size + last)).sum(1).clip(1))
    window = torch.full((x.shape[1], 1, *kernel), 1 / math.prod(kernel), dtype=x.dtype)
    means, factors = (
        convolve(x, window, None, pads, strides, dilations, groups=x.shape[1]),
        functools.reduce(np.multiply.outer, shares),
    )
    return means if (factors == 1).all() else means * torch.tensor(factors).to(x.dtype)


def _own_padding(x: Tensor, kernel: Ints, pads: Pads, strides: Ints, dilations: Ints) -> tuple[Ints, bool] | None:
    """PyTorch's padding and ceil_mode, if with those its pool has the same windows."""

    def agrees(rounds_up: bool, size: int, taps: int, pair: tuple[int, int], stride: int, gap: int) -> bool:
        room = size + 2 * pair[0] - (taps - 1) * gap - 1
        count = (room + (stride - 1) * rounds_up) // stride + 1
        count -= rounds_up and (count - 1) * stride >= size + pair[0]
        return 2 * pair[0] <= taps and count == (room - pair[0] + pair[1]) // stride + 1

    axes = list(zip(x.shape[2:], kernel, pads, strides, dilations, strict=True))
    fitting = (mode for mode in (False, True) if all(agrees(mode, *axis) for axis in axes))
    return next((([before for before, _ in pads], mode) for mode in fitting), None)


def sliced(x: Tensor, axis: int, places: range) -> Tensor:
    if places.step < 0:
        x, last = x.flip(axis), x.shape[axis] - 1
        places = range(last - places.start, last - places.stop, -places.step)
    return x[(slice(None),) * axis + (slice(places.start, places.stop, places.step),)]


def from_the_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`indices` are not negative."""
    axis %= x.ndim
    return x.index_select(axis, indices.reshape(-1)).reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    leading = indices.shape[:-1]
    batches = (
        torch.arange(n).reshape(-1, *[1] * (len(leading) - axis - 1)) for axis, n in enumerate(leading[:batch_dims])
    )
    return x[(*batches, *indices.long().unbind(-1))]


def depth_to_space(x: Tensor, size: int, channels_vary_last: bool) -> Tensor:
    """With the channels first."""
    if not channels_vary_last:
        return F.pixel_shuffle(x, size)
    batch, _, height, width = x.shape
    blocks = x.reshape(batch, size, size, -1, height, width).permute(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, -1, height * size, width * size)


def space_to_depth(x: Tensor, size: int) -> Tensor:
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // size, size, width // size, size).permute(0, 3, 5, 1, 2, 4)
    return blocks.reshape(batch, -1, height // size, width // size)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def running_sum(x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x = x.flip(axis) if reverse else x
    sums = x.cumsum(axis, dtype=x.dtype)
    if exclusive:
        sums = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), sums.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return sums.flip(axis) if reverse else sums


def product(x: Tensor, axes: Ints, keeps: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keeps, dtype=x.dtype)
    return x


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    long_axes = [axis for axis, size in enumerate(slope.shape, x.ndim - slope.ndim) if size > 1]
    if len(long_axes) > 1 or x.ndim < 2 or not x.is_floating_point():
        return torch.where(x < 0, x * slope, x)
    axis = next(iter(long_axes), 1)
    return F.prelu(x.movedim(axis, 1), slope.reshape(-1)).movedim(1, axis)


def arange(start: Array, limit: Array, delta: Array) -> Tensor:
    check_size("its result", [count := max(math.ceil((limit.item() - start.item()) / delta.item()), 0)], 8)
    return torch.tensor((start.item() + np.arange(count) * delta.item()).astype(start.dtype))


def expand(x: Tensor, shape: Ints) -> Tensor:
    check_size("its result", result := np.broadcast_shapes(tuple(x.shape), tuple(shape)), x.dtype.itemsize)
    return x.expand(result)


def tile(x: Tensor, repeats: Ints) -> Tensor:
    check_size("its result", [*x.shape, *repeats], x.dtype.itemsize)
    return x.repeat(repeats)
