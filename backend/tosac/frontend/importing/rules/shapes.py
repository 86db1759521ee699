"""Reshaping, slicing, joining and padding."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch._ops import OpOverload

from tosac.frontend.importing.registry import rule
from tosac.ir.compose import take
from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind
from tosac_schemas.graph import TensorType
from tosac_schemas.shapes import resized


def _with_copies(names: str) -> str:
    return " ".join(f"{name} {name}_copy" for name in names.split())


@rule(_with_copies("squeeze unsqueeze alias detach lift_fresh _reshape_alias"))
@rule("view.default view_copy.default reshape _unsafe_view flatten unflatten view_as reshape_as ravel clone contiguous")
@rule("positive resolve_conj resolve_neg dim_order_ops::_clone_dim_order prims::view_of prims::squeeze")
@rule("prims::split_dim prims::collapse_view prims::reshape")
def _reshape(x: Expr, *_: Any, like: TensorType) -> Expr:
    return x.reshape(*like.shape)


@rule(_with_copies("permute") + " prims::transpose")
def _permute(x: Expr, dims: Sequence[int]) -> Expr:
    return x.permute(*dims)


@rule(_with_copies("transpose t") + " swapaxes swapdims")
def _transpose(x: Expr, first: int = 0, second: int = -1) -> Expr:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute(*(swapped.get(axis, axis) for axis in range(x.rank)))


@rule("pixel_shuffle")
def _pixel_shuffle(x: Expr, factor: int, *, like: TensorType) -> Expr:
    return x.reshape(-1, factor, factor, *x.shape[-2:]).permute(0, 3, 1, 4, 2).reshape(*like.shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(x: Expr, factor: int, *, like: TensorType) -> Expr:
    height, width = like.shape[-2:]
    return x.reshape(-1, height, factor, width, factor).permute(0, 2, 4, 1, 3).reshape(*like.shape)


@rule("channel_shuffle")
def _channel_shuffle(x: Expr, groups: int) -> Expr:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1).permute(0, 2, 1, 3).reshape(*x.shape)


@rule(_with_copies("expand") + " expand_as broadcast_to")
def _expand(x: Expr, _: Any, *, like: TensorType) -> Expr:
    return x.broadcast(like.shape)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Expr, shape: Sequence[int], dims: Sequence[int]) -> Expr:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape(*(sizes.get(axis, 1) for axis in range(len(shape)))).broadcast(shape)


@rule("repeat tile")
def _repeat(x: Expr, _: Any, *, like: TensorType) -> Expr:
    return x.broadcast(like.shape)  # which tiles


@rule("copy fill.Tensor fill.Scalar")
def _copy(x: Expr, source: Expr | float, *_: Any) -> Expr:
    source = source if isinstance(source, Expr) else x.constant(source)
    return source.cast(x.dtype).reshape(*source.shape[max(source.rank - x.rank, 0) :]).broadcast(x.shape)


@rule(_with_copies("slice"))
def _slice(x: Expr, dim: int, start: int | None, end: int | None, step: int) -> Expr:
    picks = range(x.shape[dim])[start:end:step]
    return x.narrow(dim, picks.start, len(picks)) if step == 1 else take(x, dim, picks)


@rule("narrow.default narrow_copy.default")
def _narrow(x: Expr, dim: int, start: int, length: int) -> Expr:
    return x.narrow(dim, start % x.shape[dim], length)


@rule(_with_copies("select"))
def _select(x: Expr, dim: int, index: int, *, like: TensorType) -> Expr:
    return _narrow(x, dim, index, 1).reshape(*like.shape)


@rule(_with_copies("unbind"))
def _unbind(x: Expr, dim: int, *, like: TensorType) -> list[Expr]:
    return [part.reshape(*like.shape) for part in x.split(dim, x.shape[dim])]


@rule(_with_copies("split split_with_sizes") + " unsafe_split")
def _split(x: Expr, sizes: int | Sequence[int], dim: int) -> list[Expr]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@rule("chunk unsafe_chunk")
def _chunk(x: Expr, chunks: int, dim: int) -> list[Expr]:
    return _split(x, math.ceil(x.shape[dim] / chunks), dim)


@rule("cat concat concatenate")
def _cat(parts: Sequence[Expr], dim: int, *, like: TensorType) -> Expr:
    return concat([part.cast(like.dtype) for part in parts if part.type.size], dim)


@rule("stack")
def _stack(parts: Sequence[Expr], dim: int, *, like: TensorType) -> Expr:
    dim %= like.rank
    return _cat([part.reshape(*part.shape[:dim], 1, *part.shape[dim:]) for part in parts], dim, like=like)


@rule("slice_scatter")
def _slice_scatter(x: Expr, source: Expr, dim: int, start: int | None, end: int | None, step: int) -> Expr:
    size, picks = x.shape[dim], range(x.shape[dim])[start:end:step]
    source = source.cast(x.dtype)
    if step == 1:
        after = picks.start + len(picks)
        return concat([x.narrow(dim, 0, picks.start), source, x.narrow(dim, after, size - after)], dim)
    order = np.arange(size)
    order[picks] = size + np.arange(len(picks))
    return take(concat([x, source], dim), dim, order)


@rule("select_scatter")
def _select_scatter(x: Expr, source: Expr, dim: int, index: int) -> Expr:
    index %= x.shape[dim]
    return _slice_scatter(x, source.reshape(*resized(x.shape, x.axis(dim), 1)), dim, index, index + 1, 1)


@rule("flip prims::rev")
def _flip(x: Expr, dims: Sequence[int]) -> Expr:
    for dim in dims:
        x = x.op(Kind.REVERSE, axis=x.axis(dim)) if x.rank and x.shape[dim] > 1 else x
    return x


@rule("roll")
def _roll(x: Expr, shifts: Sequence[int], dims: Sequence[int]) -> Expr:
    if not dims or not x.rank:
        return _roll(x.reshape(-1), shifts, [0]).reshape(*x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = take(x, dim, np.roll(np.arange(x.shape[dim]), shift))
    return x


@rule("constant_pad_nd")
def _constant_pad(x: Expr, amounts: Sequence[int], value: float | None) -> Expr:
    return _pad(x, amounts, "constant", value)


@rule(" ".join(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def _edge_pad(x: Expr, amounts: Sequence[int], *, op: OpOverload) -> Expr:
    return _pad(x, amounts, "reflect" if op._opname.startswith("reflection") else "replicate", None)


@rule("pad")
def _pad(x: Expr, amounts: Sequence[int], mode: str, value: float | None) -> Expr:
    pads = {x.rank - 1 - i: (amounts[2 * i], amounts[2 * i + 1]) for i in range(len(amounts) // 2)}
    if mode == "constant":
        return x.pad(pads, x.constant(value or 0).data.item())
    if mode == "circular":  # the only mode that crops before it pads
        x = x.pad({axis: (min(before, 0), min(after, 0)) for axis, (before, after) in pads.items()})
        pads = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in pads.items()}
    for axis, (before, after) in pads.items():
        last = x.shape[axis] - 1
        at = np.arange(-before, last + 1 + after)
        picks = {"circular": at % (last + 1), "replicate": at.clip(0, last), "reflect": last - abs(last - abs(at))}
        x = take(x, axis, picks[mode])
    return x


@rule("tril triu")
def _triangle(x: Expr, diagonal: int, *, op: OpOverload) -> Expr:
    kept = getattr(np, op._opname)(np.ones(x.shape[-2:], bool), diagonal)
    return (x.constant(kept) > 0).where(x, x.constant(0))
