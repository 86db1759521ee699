"""Rules for what only the CPU can do, or does in another way than an NPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.registry import CPU_RULES, RULES, rule
from tosac.ir.expr import Expr, Operand, equal_ranks, promoted
from tosac.ir.primitives import Kind
from tosac_schemas.errors import require
from tosac_schemas.graph import DType, TensorType
from tosac_schemas.shapes import around

cpu_rule = functools.partial(rule, table=CPU_RULES)
_REDUCTIONS = {"add": Kind.SUM, "multiply": Kind.PROD, "mean": Kind.SUM}


def _as_rows(x: Expr, dim: int) -> Expr:
    return x.with_rank(max(x.rank, 1)).move(dim, -1)


# Ranking.


@cpu_rule("topk")
def _topk(x: Expr, count: int, dim: int, descending: bool, _: bool = True, *, like: TensorType) -> list[Expr]:
    rows, order = _as_rows(x, dim), {"count": count, "descending": descending}
    indices, values = rows.op(Kind.ARGSORT, **order), rows.op(Kind.SORT, **order)
    return [each.move(-1, dim).reshape(*like.shape) for each in (values, indices)]


@cpu_rule("sort.default sort.stable")
def _sort(x: Expr, dim: int = -1, descending: bool = False, *, like: TensorType, stable: bool = True) -> list[Expr]:
    return _topk(x, _as_rows(x, dim).shape[-1], dim, descending, like=like)


@cpu_rule("kthvalue.default")
def _kthvalue(x: Expr, k: int, dim: int, _: bool, *, like: TensorType) -> list[Expr]:
    rows = _as_rows(x, dim)
    least = _topk(rows, k, -1, False, like=rows.type.with_shape((*rows.shape[:-1], k)))
    return [each.narrow(-1, k - 1, 1).reshape(*like.shape) for each in least]


@cpu_rule("median.default median.dim")
def _median(x: Expr, dim: int | None = None, _: bool = False, *, like: TensorType) -> list[Expr]:
    rows = x.reshape(-1) if dim is None else _as_rows(x, dim)
    return _kthvalue(rows, (rows.shape[-1] + 1) // 2, -1, False, like=like)


@cpu_rule("tosac::nms")
def _nms(boxes: Expr, scores: Expr, iou_threshold: float, max_count: int, min_score: float) -> Expr:
    return boxes.op(Kind.NMS, scores, scores > min_score, count=max_count, most_overlap=iou_threshold)


@cpu_rule("searchsorted.Tensor")
def _searchsorted(edges: Expr, x: Expr, *, out_int32: bool = False, right: bool = False, side: str = "") -> Expr:
    points, edges = x.reshape(*x.shape, 1), edges.reshape(*edges.shape[:-1], *[1] * min(x.rank, 1), edges.shape[-1])
    not_passed = edges > points if right or side == "right" else edges >= points
    return (~not_passed).cast(DType.INT32).reduce(Kind.SUM, [-1]).reshape(*x.shape)


@cpu_rule("bucketize.Tensor")
def _bucketize(x: Expr, edges: Expr, *, out_int32: bool = False, right: bool = False) -> Expr:
    return _searchsorted(edges, x, right=right)


# Running totals.


def _scan(x: Expr, dim: int, reduction: Kind) -> Expr:
    return _as_rows(x, dim).op(Kind.SCAN, reduction=reduction).move(-1, dim).reshape(*x.shape)


@cpu_rule("cumsum cumprod")
def _cumulative(x: Expr, dim: int, *, like: TensorType, op: OpOverload, dtype: Any = None) -> Expr:
    return _scan(x.cast(like.dtype), dim, Kind(op._opname.removeprefix("cum")))


@cpu_rule("cummax cummin")
def _running_extreme(x: Expr, dim: int, *, op: OpOverload) -> list[Expr]:
    extremes = _scan(x, dim, Kind(op._opname.replace("cum", "a")))
    places = x.builder.constant(np.arange(_as_rows(x, dim).shape[-1]), DType.INT32).along(x.axis(dim), x.rank)
    return [extremes, _scan(x.eq(extremes).where(places, 0), dim, Kind.AMAX)]


# Writes by index.


def _write(x: Expr, indices: Expr, rows: Expr, reduction: str | None) -> Expr:
    indices, rows = indices.cast(DType.INT32).broadcast(rows.shape[:2]), rows.cast(x.dtype)
    if reduction is None:
        return x.op(Kind.SCATTER, indices, rows)
    return x.op(Kind.ACCUMULATE, indices, rows, reduction=Kind(_REDUCTIONS.get(reduction, reduction)))


def _as_tensor(source: Operand, like: Expr) -> Expr:
    return source if isinstance(source, Expr) else like.constant(source)


@cpu_rule("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(x: Expr, dim: int, indices: Expr, source: Operand, *, reduce: str | None = None) -> Expr:
    shape, dim = x.shape, x.axis(dim)
    x, indices = (each.with_rank(max(each.rank, 1)) for each in (x, indices))
    source = _as_tensor(source, x)
    source = source.slice((0,) * x.rank, indices.shape) if source.rank else source.broadcast(indices.shape)
    if any(axis != dim and size < x.shape[axis] for axis, size in enumerate(indices.shape)):
        starts = np.arange(x.type.size).reshape(x.shape).take([0], dim)[tuple(map(slice, indices.shape))]
        flat = indices * math.prod(x.shape[dim + 1 :]) + indices.constant(starts)
        return _write(x.reshape(1, -1, 1), flat.reshape(1, -1), source.reshape(1, -1, 1), reduce).reshape(*shape)
    rows, count = x.move(dim, -1), indices.shape[dim]
    picks, updates = indices.move(dim, -1).reshape(-1, count), source.move(dim, -1).reshape(-1, count, 1)
    written = _write(rows.reshape(-1, x.shape[dim], 1), picks, updates, reduce)
    return written.reshape(*rows.shape).move(-1, dim).reshape(*shape)


@cpu_rule("scatter_add")
def _scatter_add(x: Expr, dim: int, indices: Expr, source: Expr) -> Expr:
    return _scatter(x, dim, indices, source, reduce=Kind.SUM)


@cpu_rule("scatter_reduce.two")
def _scatter_reduce(x: Expr, dim: int, indices: Expr, source: Expr, how: str, *, include_self: bool = True) -> Expr:
    require(x.dtype.is_float or (how != "mean" and x.dtype.is_integer), f"the {how} of {x.dtype} tensors")
    least, greatest = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.limits
    neutral = {"prod": 1, "amax": least, "amin": greatest}.get(how, 0)
    result = _scatter(x if include_self else _scatter(x, dim, indices, neutral), dim, indices, source, reduce=how)
    if how != "mean":
        return result
    return result / _scatter(x.constant(np.full(x.shape, include_self)), dim, indices, 1, reduce=Kind.SUM).clamp(low=1)


def _write_slices(x: Expr, dim: int, indices: Expr, source: Expr, reduction: str | None = None) -> Expr:
    before, size, after = around(x.shape or (1,), x.axis(dim))
    rows = source.reshape(before, -1, after) if source.rank else source.broadcast((before, indices.type.size, after))
    return _write(x.reshape(before, size, after), indices.reshape(1, -1), rows, reduction).reshape(*x.shape)


@cpu_rule("index_copy.default")
def _index_copy(x: Expr, dim: int, indices: Expr, source: Expr) -> Expr:
    return _write_slices(x, dim, indices, source)


@cpu_rule("index_add.default")
def _index_add(x: Expr, dim: int, indices: Expr, source: Expr, *, alpha: float = 1) -> Expr:
    return _write_slices(x, dim, indices, source * alpha, Kind.SUM)


@cpu_rule("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(x: Expr, dim: int, indices: Expr, value: Operand) -> Expr:
    return _write_slices(x, dim, _from_the_start(indices, _as_rows(x, dim).shape[-1]), _as_tensor(value, x))


def _from_the_start(indices: Expr, size: int) -> Expr:
    indices = indices.cast(DType.INT32)
    return (indices < 0).where(indices + size, indices)


@cpu_rule("index_put _unsafe_index_put")
def _index_put(x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool) -> Expr:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (DType.BOOL, DType.UINT8) for index in given.values()):
        masked: Expr = RULES["aten.index_put"](x, indices, values, accumulate)
        return masked
    first, *rest = axes = list(given)
    flat = _from_the_start(given[first], x.shape[first])
    for axis in rest:
        flat = flat * x.shape[axis] + _from_the_start(given[axis], x.shape[axis])
    # The indexed axes keep their place if they are adjacent, and go first if not.
    place = first if axes[-1] - first < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    order = [*others[:place], *axes, *others[place:]]
    moved = x.permute(*order)
    before, after = moved.shape[:place], moved.shape[place + len(axes) :]
    wanted = (*before, *flat.shape, *after)
    rows = values.reshape(*values.shape[max(values.rank - len(wanted), 0) :]).broadcast(wanted)
    written = _write_slices(moved.reshape(*before, -1, *after), place, flat, rows, Kind.SUM if accumulate else None)
    return written.reshape(*moved.shape).permute(*np.argsort(order).tolist())


# Functions of two numbers that C's library has.


def library_function(op: OpOverload, *operands: Operand) -> Expr:
    builder = next(x.builder for x in operands if isinstance(x, Expr))
    first, *rest = equal_ranks(*(x.real() for x in promoted(builder, *operands)))
    return first.op(Kind.FUNCTION, *rest, name=str(op), call=op)


@cpu_rule("atan2.default hypot.default copysign.Tensor copysign.Scalar")
def _of_two_numbers(a: Expr, b: Operand, *, op: OpOverload) -> Expr:
    return library_function(torch.ops.aten.copysign.Tensor if op._opname == "copysign" else op, a, b)


def _truncated_remainder(a: Operand, b: Operand, like: TensorType) -> tuple[Expr, Expr, Expr]:
    """The dividend, the divisor and the remainder, which has the dividend's sign."""
    x, y = equal_ranks(*promoted(next(each.builder for each in (a, b) if isinstance(each, Expr)), a, b))
    if like.dtype.is_float:
        return x, y, library_function(torch.ops.aten.fmod.Tensor, x, y)
    return x, y, x - x.op(Kind.INT_DIV, y) * y


def _signs_differ(remainder: Expr, divisor: Expr) -> Expr:
    return ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))


@cpu_rule("fmod remainder")
def _remainder(a: Operand, b: Operand, *, like: TensorType, op: OpOverload) -> Expr:
    _, divisor, left = _truncated_remainder(a, b, like)
    return left if op._opname == "fmod" else _signs_differ(left, divisor).where(left + divisor, left)


@cpu_rule("floor_divide")
def _floor_divide(a: Operand, b: Operand, *, like: TensorType) -> Expr:
    dividend, divisor, left = _truncated_remainder(a, b, like)
    if not like.dtype.is_float:
        return dividend.op(Kind.INT_DIV, divisor) - _signs_differ(left, divisor).cast(like.dtype)
    whole = library_function(torch.ops.aten.round.default, (dividend - left) / divisor)
    return divisor.eq(0).where(dividend / divisor, whole - _signs_differ(left, divisor).real())


@cpu_rule("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(a: Expr, b: Operand, *, like: TensorType, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return _floor_divide(a, b, like=like)
    if rounding_mode and not like.dtype.is_float:
        dividend, divisor = equal_ranks(*promoted(a.builder, a, b))
        return dividend.op(Kind.INT_DIV, divisor)
    return library_function(torch.ops.aten.trunc.default, a / b) if rounding_mode else a / b


@cpu_rule("__lshift__.Scalar __rshift__.Scalar bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar")
def _shift(x: Expr, bits: int, *, like: TensorType, op: OpOverload) -> Expr:
    require(0 <= bits < x.dtype.bits - 1, f"a shift of {x.dtype} by {bits} bits")
    return x * (1 << bits) if "lshift" in op._opname or "left" in op._opname else _floor_divide(x, 1 << bits, like=like)
