"""Compound operations, written in mid operators. The importer and the passes share them."""

import math
from collections.abc import Sequence

import numpy as np

from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Array, DType, Shape

_MOST_SLICES = 8  # beyond this, one gather is cheaper than a slice for each run of indices
_LARGEST_MATRIX = 1 << 24


def conv(
    x: Expr,
    weight: Array,
    bias: Array | None = None,
    stride: Shape = (1, 1),
    pad: Shape = (0, 0, 0, 0),
    dilation: Shape = (1, 1),
    groups: int = 1,
) -> Expr:
    bias = np.zeros(len(weight)) if bias is None else bias
    dilation = tuple(step if taps > 1 else 1 for step, taps in zip(dilation, weight.shape[1:3], strict=True))
    operands = x.constant(weight), x.constant(bias)
    return x.op(Kind.CONV, *operands, stride=stride, pad=pad, dilation=dilation, groups=groups)


def linear(x: Expr, weight: Array, bias: Array | None = None) -> Expr:
    return x.op(Kind.LINEAR, x.constant(weight), x.constant(np.zeros(len(weight)) if bias is None else bias))


def filter_channels(x: Expr, kernel: Array, stride: Shape = (1, 1), pad: Shape = (0, 0, 0, 0)) -> Expr:
    """Slides one 2-D kernel over every channel."""
    channels = x.shape[3]
    return conv(x, np.tile(kernel[None, :, :, None], (channels, 1, 1, 1)), None, stride, pad, groups=channels)


def check_matrix_size(rows: int, columns: int) -> None:
    if rows * columns > _LARGEST_MATRIX:
        raise Unsupported(f"it would need a constant matrix of {rows} by {columns}", "use a shorter axis")


def mix(x: Expr, axis: int, matrix: Array) -> Expr:
    """result[..., i, ...] = sum over j of matrix[i, j] * x[..., j, ...]"""
    if ((matrix != 0).sum(1) == 1).all() and (matrix.max(1) == 1).all():
        return take(x, axis, matrix.argmax(1))
    return linear(x.move(axis, -1), matrix).move(-1, axis)


def runs_of(indices: Sequence[int]) -> list[range]:
    """The indices as runs that count up or down by one."""
    runs: list[range] = []
    for index in indices:
        step = index - runs[-1][-1] if runs else 0
        if abs(step) == 1 and (len(runs[-1]) == 1 or runs[-1].step == step):
            runs[-1] = range(runs[-1].start, index + step, step)
        else:
            runs.append(range(index, index + 1))
    return runs


def take_runs(x: Expr, axis: int, runs: Sequence[range]) -> Expr:
    def piece(run: range) -> Expr:
        part = x.narrow(axis, min(run[0], run[-1]), len(run))
        return part if run.step == 1 else part.op(Kind.REVERSE, axis=axis)

    pieces = {run: piece(run) for run in dict.fromkeys(runs)}
    return concat([pieces[run] for run in runs], axis)


def take(x: Expr, axis: int, indices: Array | Sequence[int]) -> Expr:
    """`x` at constant indices along an axis, in the cheapest form that the indices allow."""
    axis, picks = x.axis(axis), np.asarray(indices)
    count, steps, before, after = len(picks), np.diff(picks), x.shape[:axis], x.shape[axis + 1 :]
    if count > 2 and steps[0] > 1 and (steps == steps[0]).all():
        first, step = int(picks[0]), int(steps[0])
        start = max(0, min(first, x.shape[axis] - count * step))
        if first - start < step:
            x = x.pad({axis: (-start, start + count * step - x.shape[axis])})
            in_steps = x.reshape(*before, count, step, *after)
            return in_steps.narrow(axis + 1, first - start, 1).reshape(*before, -1, *after)
    repeats = count // x.shape[axis]
    if repeats > 1 and np.array_equal(picks, np.arange(x.shape[axis]).repeat(repeats)):
        rows = x.reshape(math.prod(x.shape[: axis + 1]), 1, -1)
        return rows.tile((1, repeats, 1)).reshape(*before, count, *after)
    if (abs(steps) != 1).sum() < _MOST_SLICES and len(runs := runs_of(picks.tolist())) <= _MOST_SLICES:
        return take_runs(x, axis, runs)
    return gather(x, axis, x.builder.constant(picks, DType.INT32))


def frames_of(x: Expr, size: int, hop: int) -> Expr:
    """Windows along the last axis, as [..., frames, size]."""
    count, depth = (x.shape[-1] - size) // hop + 1, -(-size // hop)
    if depth > _MOST_SLICES:
        positions = np.add.outer(np.arange(count) * hop, np.arange(size))
        return take(x, -1, positions.ravel()).reshape(*x.shape[:-1], count, size)
    hops = x.pad({x.rank - 1: (0, (count + depth - 1) * hop - x.shape[-1])}).reshape(*x.shape[:-1], -1, hop)
    return concat([hops.narrow(-2, index, count) for index in range(depth)], -1).narrow(-1, 0, size)


def in_range(indices: Expr, low: int, high: int) -> Expr:
    """As int32. A rule passes every index of the model's through this, with the bounds that PyTorch allows."""
    if indices.is_constant:
        require(((low <= indices.data) & (indices.data <= high)).all(), "an index is out of range")
        return indices.cast(DType.INT32)
    wide = indices if indices.dtype is DType.INT64 else indices.cast(DType.INT32)
    return wide.op(Kind.IN_RANGE, low=low, high=high)


def narrowed(x: Expr) -> Expr:
    """The CPU's int64 as int32, with an error if it does not fit."""
    return in_range(x, *DType.INT32.limits) if x.dtype is DType.INT64 else x


def gather(x: Expr, axis: int, indices: Expr) -> Expr:
    """`x` at `indices` along an axis, whose place the indices' axes take."""
    front = x.move(axis, 0)
    rows = front.reshape(1, front.shape[0], -1).op(Kind.GATHER, narrowed(indices).cast(DType.INT32))
    placed = rows.reshape(-1, *front.shape[1:]).move(0, axis)
    return placed.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def gather_in_rows(x: Expr, indices: Expr) -> Expr:
    """Each row of `x` at the indices in the same row."""
    return x.reshape(-1, x.shape[-1], 1).op(Kind.GATHER, indices.cast(DType.INT32)).reshape(*indices.shape)


def matmul(a: Expr, b: Expr) -> Expr:
    """As `torch.matmul`. A constant matrix becomes the weights of a linear layer, which NPUs run far faster."""
    if a.rank == 1:
        product = matmul(a.reshape(1, -1), b)
        return product.reshape(*b.shape[:-2], *b.shape[1:][-1:])
    if b.rank == 1:
        return matmul(a, b.reshape(-1, 1)).reshape(*a.shape[:-1])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    require(a.dtype.is_float, f"a matrix product of {a.dtype} tensors", "cast them to float")
    if b.is_constant and math.prod(b.shape[:-2]) == 1:
        return linear(a, b.data.reshape(b.shape[-2:]).T).reshape(*shape)
    if a.is_constant and math.prod(a.shape[:-2]) == 1:
        return linear(b.move(-1, -2), a.data.reshape(a.shape[-2:])).move(-1, -2).reshape(*shape)
    if math.prod(b.shape[:-2]) == 1:
        return a.reshape(1, -1, a.shape[-1]).op(Kind.MATMUL, b.reshape(1, *b.shape[-2:])).reshape(*shape)
    left, right = (x.broadcast((*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return left.op(Kind.MATMUL, right).reshape(*shape)


def as_rows(x: Expr, axis: int) -> Expr:
    return x.with_rank(max(x.rank, 1)).move(axis, -1)


def scan(x: Expr, axis: int, reduction: Kind) -> Expr:
    return as_rows(x, axis).op(Kind.SCAN, reduction=reduction).move(-1, axis).reshape(*x.shape)


def positions_along(x: Expr, axis: int) -> Expr:
    """0, 1, 2 and so on, shaped to broadcast against `x`."""
    return x.builder.constant(np.arange(as_rows(x, axis).shape[-1]), DType.INT32).along(x.axis(axis), x.rank)


def neutral_of(reduction: str, dtype: DType) -> float:
    least, greatest = (-math.inf, math.inf) if dtype.is_float else (0, 1) if dtype is DType.BOOL else dtype.limits
    return {"prod": 1, "amax": least, "amin": greatest}.get(reduction, 0)


def rounded(x: Expr) -> Expr:
    """Halves go to the even neighbour."""
    below = x.op(Kind.FLOOR)
    odd = below - (below * 0.5).op(Kind.FLOOR) * 2
    return (x - below).eq(0.5).where(below + odd, (x - below > 0.5).where(below + 1, below))


def log_softmax(x: Expr, axis: int) -> Expr:
    shifted = x - x.reduce(Kind.AMAX, [axis])
    return shifted - shifted.op(Kind.EXP).reduce(Kind.SUM, [axis]).op(Kind.LOG)


def sample_positions(size: int, count: int, mode: str, align_corners: bool) -> tuple[int, int, int]:
    """(n, d, offset): result `i` of a resize samples the source at (i * d + offset) / n, rounded if nearest."""
    if align_corners:
        n, d, offset = (count - 1, size - 1, 0) if count > 1 else (1, 0, 0)
    else:
        n, d, offset = 2 * count, 2 * size, -count if mode == "nearest" else size - count
    common = math.gcd(n, d, offset)
    return n // common, d // common, offset // common


def resize_positions(size: int, count: int, mode: str, align_corners: bool) -> Array:
    """Where the `resize` operator samples one axis, in exact arithmetic."""
    n, d, offset = sample_positions(size, count, mode, align_corners)
    positions = np.arange(count) * d + offset
    return np.asarray(np.clip(positions / n if mode == "bilinear" else (2 * positions + n) // (2 * n), 0, size - 1))


def resize_matrix(size: int, count: int, mode: str, align_corners: bool) -> Array:
    check_matrix_size(size, count)
    distances = abs(resize_positions(size, count, mode, align_corners)[:, None] - np.arange(size))
    return np.asarray(np.maximum(1 - distances, 0))
