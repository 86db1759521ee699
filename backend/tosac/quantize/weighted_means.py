"""Means whose weights the model computes, as in attention pooling. Such a mean of probabilities is one too."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Op, Value


class WeightedMean(NamedTuple):
    factors: tuple[Value, ...]  # It lies from 0 to 1 if these do.
    ops: tuple[Op, ...]


def weighted_mean(op: Op, makers: Mapping[Value, Op], softmaxes: Container[Value]) -> WeightedMean | None:
    """If `op` ends sum(x * softmax), sum(x * w) / sum(w) or w / sum(w)."""
    if op.kind == Kind.SUM:
        product = _made_by(op.inputs[0], Kind.MUL, makers)
        if product and any(value in softmaxes for value in product.inputs):
            return WeightedMean(product.inputs, (product, op))
    if op.kind != Kind.DIV:
        return None
    dividend, divisor = op.inputs
    guards = []
    while (guard := makers.get(divisor)) and guard.kind in (Kind.AFFINE, Kind.CLAMP) and _is_a_guard(guard):
        guards.append(guard)
        divisor = guard.inputs[0]
    total = _made_by(divisor, Kind.SUM, makers)
    if total is None:
        return None
    weights = _before_views(total.inputs[0], makers)
    if _before_views(dividend, makers) is weights:
        return WeightedMean((weights,), (total, *guards, op))
    summing = _made_by(dividend, Kind.SUM, makers)
    product = summing and _made_by(summing.inputs[0], Kind.MUL, makers)
    if summing and product and any(_before_views(value, makers) is weights for value in product.inputs):
        return WeightedMean(product.inputs, (product, summing, total, *guards, op))
    return None


def _is_a_guard(op: Op) -> bool:
    """Whether it only keeps a divisor from zero."""
    function = scalar_function(op)
    return function is not None and bool(np.allclose(function(np.array([1.0, 2.0])), [1, 2], atol=0.01))


def _before_views(value: Value, makers: Mapping[Value, Op]) -> Value:
    while (op := makers.get(value)) and op.kind == Kind.VIEW:
        value = op.inputs[0]
    return value


def _made_by(value: Value, kind: Kind, makers: Mapping[Value, Op]) -> Op | None:
    op = makers.get(_before_views(value, makers))
    return op if op and op.kind == kind else None
