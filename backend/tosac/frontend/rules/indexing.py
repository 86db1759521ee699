"""Lookups by index, and operators that only pick elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.registry import rule
from tosac.ir.compose import gather, gather_in_rows, take
from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType, TensorType


def _look_up(x: Expr, axis: int, indices: Expr) -> Expr:
    if not indices.is_constant:
        return gather(x, axis, indices)
    return take(x, axis, indices.data.ravel()).reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


@rule("embedding")
def _embedding(table: Expr, indices: Expr, *_: Any) -> Expr:
    return _look_up(table, 0, indices)


@rule("index_select")
def _index_select(x: Expr, dim: int, indices: Expr, *, like: TensorType) -> Expr:
    return _look_up(x.with_rank(max(x.rank, 1)), x.axis(dim), indices).reshape(*like.shape)


@rule("gather")
def _gather(x: Expr, dim: int, indices: Expr) -> Expr:
    shape, dim = indices.shape, x.axis(dim)
    x, indices = (each.with_rank(max(each.rank, 1)) for each in (x, indices))
    for axis, size in enumerate(indices.shape):
        x = x if axis == dim else x.narrow(axis, 0, size)
    return gather_in_rows(x.move(dim, -1), indices.move(dim, -1)).move(-1, dim).reshape(*shape)


@rule("index.Tensor _unsafe_index")
def _index(x: Expr, indices: Sequence[Expr | None]) -> Expr:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (DType.BOOL, DType.UINT8) for index in given.values()):
        raise Unsupported("it selects by a mask", "use torch.where")
    axes, flat = list(given), None
    for axis, index in given.items():
        index = index.cast(DType.INT32)
        index = index + (index < 0).cast(DType.INT32) * x.shape[axis]
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    # The indexed axes keep their place if they are adjacent, and go first if not.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    x = x.permute(*others[:place], *axes, *others[place:])
    return _look_up(x.reshape(*x.shape[:place], -1, *x.shape[place + len(axes) :]), place, flat)


@rule("repeat_interleave.self_int")
def _repeat_interleave(x: Expr, repeats: int, dim: int | None, *, output_size: int | None = None) -> Expr:
    x, dim = (x.reshape(-1), 0) if dim is None else (x.with_rank(max(x.rank, 1)), dim)
    return take(x, dim, np.arange(x.shape[dim]).repeat(repeats))


@rule("unfold unfold_copy")
def _unfold(x: Expr, dim: int, size: int, step: int, *, like: TensorType) -> Expr:
    if not x.rank:
        return x.reshape(*like.shape)
    dim = x.axis(dim)
    picks = np.arange(like.shape[dim])[:, None] * step + np.arange(size)
    return _look_up(x, dim, x.builder.constant(picks, DType.INT32)).move(dim + 1, -1)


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


@rule("index_put _unsafe_index_put")
def _index_put(x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool) -> Expr:
    values = values.cast(x.dtype)
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is DType.BOOL and values.type.size == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank))
        return mask.where(x + values.reshape() if accumulate else values.reshape(), x)
    if accumulate or not all(index is None or index.is_constant for index in indices):
        raise Unsupported("it accumulates, or its indices are only known at run time", "use torch.where or torch.cat")
    picks = np.arange(x.type.size).reshape(x.shape)
    where = tuple(slice(None) if index is None else index.data for index in indices)
    picks[where] = x.type.size + np.arange(values.type.size).reshape(values.shape)
    return take(concat([x.reshape(-1), values.reshape(-1)], 0), 0, picks.ravel()).reshape(*x.shape)


@rule("one_hot")
def _one_hot(x: Expr, _: int, *, like: TensorType) -> Expr:
    return x.reshape(*x.shape, 1).eq(x.constant(np.arange(math.prod(like.shape[-1:]))))


@rule("embedding_bag")
def _embedding_bag(table: Expr, indices: Expr, offsets: Expr, _: bool, mode: int, *options: Any) -> list[Expr | None]:
    __, weights, has_last_offset, *padding = options
    ends = offsets.data if offsets.is_constant else np.zeros(0)
    sizes = set(np.diff(ends if has_last_offset else [*ends, indices.type.size]).tolist())
    require(len(sizes) == 1 and ends[0] == 0 and padding in ([], [None]), "its bags differ in size", "pad them to one")
    rows = gather(table, 0, indices.reshape(-1, *sizes))
    rows = rows if weights is None else rows * weights.reshape(*rows.shape[:2], 1)
    return [rows.reduce((Kind.SUM, Kind.MEAN, Kind.AMAX)[mode], [1]).reshape(-1, table.shape[1]), None, None, None]
