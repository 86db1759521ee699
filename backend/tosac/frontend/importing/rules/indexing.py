"""Lookups by index, and operators that only pick elements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.importing.registry import rule
from tosac.ir.compose import frames_of, gather, gather_in_rows, in_range, take
from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind
from tosac_schemas.errors import require
from tosac_schemas.graph import Array, DType, TensorType


class Merged(NamedTuple):
    """Indexing by several tensors, as one lookup along one axis."""

    tensor: Expr
    axis: int
    indices: Expr
    order: Sequence[int]  # of the original axes, before those with an index were merged


def is_a_mask(index: Expr | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.UINT8)


def from_the_start(indices: Expr, size: int) -> Expr:
    indices = in_range(indices, -size, size - 1)
    return indices + (indices < 0).cast(DType.INT32) * size


def _without_masks(index: Expr | None) -> list[Expr | None]:
    if index is None or not is_a_mask(index):
        return [index]
    require(index.is_constant and index.rank, "it selects by a mask that is only known at run time", "use torch.where")
    return [index.builder.constant(places, DType.INT32) for places in index.data.nonzero()]


def merge_indices(x: Expr, indices: Sequence[Expr | None]) -> Merged:
    by_axis = enumerate(each for index in indices for each in _without_masks(index))
    given = {axis: from_the_start(index, x.shape[axis]) for axis, index in by_axis if index is not None}
    first, *rest = axes = list(given)
    flat = given[first]
    for axis in rest:
        flat = flat * x.shape[axis] + given[axis]
    # The indexed axes keep their place if they are adjacent, and go first if not.
    place = first if axes[-1] - first < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    order = [*others[:place], *axes, *others[place:]]
    moved = x.permute(*order)
    return Merged(moved.reshape(*moved.shape[:place], -1, *moved.shape[place + len(axes) :]), place, flat, order)


def _look_up(x: Expr, axis: int, indices: Expr) -> Expr:
    if not indices.is_constant:
        return gather(x, axis, indices)
    return take(x, axis, indices.data.ravel()).reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _only_counts(table: Expr) -> bool:
    """Whether each row is its own number, as in the quantizer's check of indices."""
    if not table.is_constant or not table.dtype.is_integer:
        return False
    return np.array_equal(table.data, np.arange(table.shape[0])[:, None])


@rule("embedding")
def _embedding(table: Expr, indices: Expr, *_: Any) -> Expr:
    indices = in_range(indices, 0, table.shape[0] - 1)
    if _only_counts(table):
        return indices.reshape(*indices.shape, 1)
    return _look_up(table, 0, indices)


@rule("index_select")
def _index_select(x: Expr, dim: int, indices: Expr, *, like: TensorType) -> Expr:
    x = x.with_rank(max(x.rank, 1))
    return _look_up(x, x.axis(dim), in_range(indices, 0, x.shape[dim] - 1)).reshape(*like.shape)


@rule("gather")
def _gather(x: Expr, dim: int, indices: Expr) -> Expr:
    shape, dim = indices.shape, x.axis(dim)
    x, indices = (each.with_rank(max(each.rank, 1)) for each in (x, indices))
    indices = in_range(indices, 0, x.shape[dim] - 1)
    for axis, size in enumerate(indices.shape):
        x = x if axis == dim else x.narrow(axis, 0, size)
    return gather_in_rows(x.move(dim, -1), indices.move(dim, -1)).move(-1, dim).reshape(*shape)


@rule("index.Tensor _unsafe_index")
def _index(x: Expr, indices: Sequence[Expr | None]) -> Expr:
    merged = merge_indices(x, indices)
    return _look_up(merged.tensor, merged.axis, merged.indices)


@rule("masked_select")
def _masked_select(x: Expr, mask: Expr) -> Expr:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    return _index(x.broadcast(shape).reshape(-1), [mask.broadcast(shape).reshape(-1)])


@rule("take")
def _take(x: Expr, indices: Expr) -> Expr:
    return _index(x.reshape(-1), [indices])


@rule("repeat_interleave.self_Tensor")
def _repeat_each(x: Expr, repeats: Expr, dim: int | None, *, output_size: int | None = None) -> Expr:
    require(repeats.is_constant, "its counts are only known at run time")
    return _repeat_interleave(x, repeats.data, dim)


@rule("repeat_interleave.self_int")
def _repeat_interleave(x: Expr, repeats: int | Array, dim: int | None, *, output_size: int | None = None) -> Expr:
    x, dim = (x.reshape(-1), 0) if dim is None else (x.with_rank(max(x.rank, 1)), dim)
    return take(x, dim, np.arange(x.shape[dim]).repeat(repeats))


@rule("unfold unfold_copy")
def _unfold(x: Expr, dim: int, size: int, step: int, *, like: TensorType) -> Expr:
    if not x.rank:
        return x.reshape(*like.shape)
    return frames_of(x.move(dim, -1), size, step).move(-2, x.axis(dim))


@rule("diagonal diagonal_copy diagonal_scatter diag diag_embed diagflat im2col block_diag")
@rule("as_strided as_strided_copy as_strided_scatter")
def _picks_elements(*args: Any, op: OpOverload, like: TensorType) -> Expr:
    """Runs the operator on the elements' numbers, to see where each goes. Number 0 stands for a zero."""
    sources: list[Expr] = []

    def numbered(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [numbered(item) for item in argument]
        if not isinstance(argument, Expr):
            return argument
        first = 1 + sum(source.type.size for source in sources)
        sources.append(argument.cast(like.dtype).reshape(argument.type.size))
        return torch.arange(first, first + argument.type.size, dtype=torch.float64).reshape(argument.shape)

    picks = op(*numbered(args)).long().numpy().ravel()
    pool = concat(sources, 0)
    return (take(pool, 0, picks - 1) if picks.all() else take(pool.pad({0: (1, 0)}), 0, picks)).reshape(*like.shape)


@rule("one_hot")
def _one_hot(x: Expr, _: int, *, like: TensorType) -> Expr:
    classes = math.prod(like.shape[-1:])
    x = in_range(x, 0, classes - 1)
    return x.reshape(*x.shape, 1).eq(x.constant(np.arange(classes)))


@rule("embedding_bag")
def _embedding_bag(table: Expr, indices: Expr, offsets: Expr, _: bool, mode: int, *options: Any) -> list[Expr | None]:
    __, weights, has_last_offset, *padding = options
    ends = offsets.data if offsets.is_constant else np.zeros(0)
    sizes = set(np.diff(ends if has_last_offset else [*ends, indices.type.size]).tolist())
    require(len(sizes) == 1 and ends[0] == 0 and padding in ([], [None]), "its bags differ in size", "pad them to one")
    rows = gather(table, 0, in_range(indices, 0, table.shape[0] - 1).reshape(-1, *sizes))
    rows = rows if weights is None else rows * weights.reshape(*rows.shape[:2], 1)
    return [rows.reduce((Kind.SUM, Kind.MEAN, Kind.AMAX)[mode], [1]).reshape(-1, table.shape[1]), None, None, None]
