"""Sums, means, extremes, variances and norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch._ops import OpOverload

from tosac.frontend.registry import rule
from tosac.ir.compose import mix
from tosac.ir.expr import Expr, binary
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType, TensorType

Dims = int | Sequence[int] | None
_ON_BOOLEANS = {"amax": Kind.ANY, "amin": Kind.ALL}

_BLOCK, _LONGEST_TRIANGLE = 32, 128


def _axes(x: Expr, dims: Dims) -> list[int]:
    return [x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims or range(x.rank)) if x.rank]


@rule("sum mean amax amin prims::sum")
def _reduce(x: Expr, dims: Dims = None, _: bool = False, *, like: TensorType, op: OpOverload, **__: Any) -> Expr:
    kind = _ON_BOOLEANS.get(op._opname) if like.dtype is DType.BOOL else Kind(op._opname)
    if not kind:
        raise Unsupported("a sum of booleans as a boolean", "use torch.any")
    return x.cast(like.dtype).reduce(kind, _axes(x, dims)).reshape(*like.shape)


@rule("any all")
def _any(x: Expr, dims: Dims = None, _: bool = False, *, like: TensorType, op: OpOverload) -> Expr:
    return x.cast(DType.BOOL).reduce(Kind(op._opname), [] if dims == [] else _axes(x, dims)).reshape(*like.shape)


@rule("prod")
def _prod(x: Expr, dim: int | None = None, _: bool = False, *, like: TensorType, dtype: Any = None) -> Expr:
    x = x.cast(like.dtype)
    return (x.reshape(-1).reduce(Kind.PROD, [0]) if dim is None else x.reduce(Kind.PROD, [dim])).reshape(*like.shape)


@rule("argmax argmin")
def _argmax(x: Expr, dim: int | None, _: bool, *, like: TensorType, op: OpOverload) -> Expr:
    x, dim = (x.reshape(-1), 0) if dim is None or not x.rank else (x, x.axis(dim))
    x = x.cast(DType.INT8) if x.dtype is DType.BOOL else x
    if "min" in op._opname:
        x = -x if x.dtype.is_float else -1 - x
    return x.op(Kind.ARGMAX, axes=(dim,)).reshape(*like.shape)


@rule("max.default min.default max.dim min.dim")
def _max(x: Expr, dim: int | None = None, keep: bool = False, *, like: TensorType, op: OpOverload) -> list[Expr]:
    kind = _ON_BOOLEANS[f"a{op._opname}"] if x.dtype is DType.BOOL else Kind(f"a{op._opname}")
    extremes = x.reduce(kind, _axes(x, dim)).reshape(*like.shape)
    return [extremes] if dim is None else [extremes, _argmax(x, dim, keep, like=like, op=op)]


@rule("var std var_mean std_mean")
def _variance(
    x: Expr, *options: Any, correction: float | None = None, like: TensorType, op: OpOverload, **_: Any
) -> list[Expr]:
    if op._overloadname == "default":
        options = (None, *options)
    axes = _axes(x, options[0])
    correction = options[1] if len(options) > 1 else 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes)
    require(count > correction, f"a variance of {count} values with a correction of {correction} is not a number")
    x = x.in_float32()
    mean = x.reduce(Kind.MEAN, axes)
    deviation = x - mean
    spread = (deviation * deviation).reduce(Kind.MEAN, axes) * (count / (count - correction))
    return [each.reshape(*like.shape) for each in (spread.op(Kind.SQRT) if "std" in op._opname else spread, mean)]


@rule("linalg_vector_norm")
def _vector_norm(x: Expr, order: float, dims: Dims, _: bool, *, like: TensorType, dtype: Any = None) -> Expr:
    x, axes = x.in_float32(), _axes(x, dims)
    if math.isinf(order):
        norm = x.op(Kind.ABS).reduce(Kind.AMAX if order > 0 else Kind.AMIN, axes)
    elif order in (0, 1):
        norm = (x.op(Kind.ABS) if order else (~x.eq(0)).cast(x.dtype)).reduce(Kind.SUM, axes)
    elif order == 2:
        norm = (x * x).reduce(Kind.SUM, axes).op(Kind.SQRT)
    else:
        norm = binary(Kind.POW, binary(Kind.POW, x.op(Kind.ABS), order).reduce(Kind.SUM, axes), 1 / order)
    return norm.reshape(*like.shape)


@rule("logsumexp")
def _logsumexp(x: Expr, dims: Dims, _: bool, *, like: TensorType) -> Expr:
    x, axes = x.real(), _axes(x, dims)
    peak = x.reduce(Kind.AMAX, axes).clamp(-3e38, 3e38)
    return ((x - peak).op(Kind.EXP).reduce(Kind.SUM, axes).op(Kind.LOG) + peak).reshape(*like.shape)


def _in_blocks(x: Expr) -> Expr:
    """Running sums within each block of the last axis, plus the totals of the blocks before it."""
    size = x.shape[-1]
    if size <= _LONGEST_TRIANGLE:
        return mix(x, -1, np.tri(size))
    blocks = x.pad({x.rank - 1: (0, -size % _BLOCK)}).reshape(x.type.size // size, -1, _BLOCK)
    within = mix(blocks, -1, np.tri(_BLOCK))
    totals = _in_blocks(within.narrow(2, _BLOCK - 1, 1).reshape(*blocks.shape[:2])).pad({1: (1, -1)})
    return (within + totals.reshape(*totals.shape, 1)).reshape(*x.shape[:-1], -1).narrow(-1, 0, size)


@rule("cumsum")
def _cumsum(x: Expr, dim: int, *, like: TensorType, dtype: Any = None) -> Expr:
    x, dim = x.cast(like.dtype), x.axis(dim)
    size = x.shape[dim] if x.rank else 1
    if x.dtype.is_float and size > 1:
        return mix(x, dim, np.tri(size)) if size <= _LONGEST_TRIANGLE else _in_blocks(x.move(dim, -1)).move(-1, dim)
    for step in (1 << power for power in range((size - 1).bit_length())):
        x = x + x.pad({dim: (step, -step)})
    return x
