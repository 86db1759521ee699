"""Products with matrices that are mostly zeros by construction. In floats, no such zero is multiplied."""

import math

import numpy as np

from tosac.ir import compose
from tosac.ir.expr import Expr, concat
from tosac.ir.forms import either
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Array, DType


def mix(x: Expr, axis: int, matrix: Array) -> Expr:
    """As `compose.mix`, but an infinity or a NaN reaches only the results whose weight for it is not zero."""
    return either(x.builder, lambda: compose.mix(x, axis, matrix), lambda: mix_by_lookups(x, axis, matrix))


def mix_by_lookups(x: Expr, axis: int, matrix: Array) -> Expr:
    targets, sources = np.nonzero(matrix)
    return weighted_sums(x, axis, len(matrix), targets, sources, matrix[targets, sources])


def weighted_sums(x: Expr, axis: int, size: int, targets: Array, sources: Array, weights: Array) -> Expr:
    """`size` results along an axis. Result `targets[i]` adds up `x[sources[i]] * weights[i]`. The targets ascend."""
    if np.array_equal(targets, np.arange(size)) and (weights == 1).all():
        return compose.take(x, axis, sources)
    front = x.move(axis, 0)
    zero_row = front.shape[0]
    table = front.reshape(1, zero_row, -1).pad({1: (0, 1)})
    counts = np.bincount(targets, minlength=size)
    starts = np.cumsum(counts) - counts
    # Results with about as many terms are computed together, and those with fewer read a row of zeros.
    buckets = np.ceil(np.log2(np.maximum(counts, 2)))
    parts = []
    for bucket in np.unique(buckets):
        members = buckets == bucket
        slots = np.arange(max(counts[members].max(), 1))
        entries = np.where(slots < counts[members, None], starts[members, None] + slots, len(targets))
        picks = x.builder.constant(np.append(sources, zero_row)[entries], DType.INT32)
        terms = table.op(Kind.GATHER, picks).reshape(*entries.shape, -1)
        factors = x.constant(np.append(weights, 0)[entries][:, None])
        parts.append(factors.op(Kind.MATMUL, terms))
    sums = compose.take(concat(parts, 0), 0, np.argsort(np.argsort(buckets, kind="stable")))
    return sums.reshape(size, *front.shape[1:]).move(0, axis)


def sum_where(hits: Expr, rows: Expr) -> Expr:
    """For each row of the booleans [N, K, W], the sum of those of [N, W, C] that it marks."""
    ones = hits.cast(rows.dtype)

    def in_floats() -> Expr:
        """The finite values are summed, and the others are counted. A NaN counts as both infinities."""
        is_below_infinity = rows < math.inf
        is_above_minus_infinity = rows > -math.inf
        finite = (is_below_infinity & is_above_minus_infinity).where(rows, 0)
        rises = compose.matmul(ones, (~is_below_infinity).cast(rows.dtype)) > 0
        falls = compose.matmul(ones, (~is_above_minus_infinity).cast(rows.dtype)) > 0
        if_rising = falls.where(rows.constant(math.nan), math.inf)
        return rises.where(if_rising, falls.where(-math.inf, compose.matmul(ones, finite)))

    return either(rows.builder, lambda: compose.matmul(ones, rows), in_floats)
