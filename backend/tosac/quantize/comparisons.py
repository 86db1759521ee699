"""Comparisons that ask whether a mask hides an element, such as `mask > -inf`.

Quantized, whatever a mask hides lies at the bottom of its tensor's range, so that is where the comparison must look.
Minus infinity and -1e9 then look alike. The graph or the calibration data tell which of them a mask uses.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from tosac.ir.evaluate import is_scalar, scalar_function
from tosac.ir.grids import range_of, scale_of
from tosac.ir.primitives import Kind
from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Graph, Op, TensorType, Value, constant

_UNKNOWN = math.inf
_MOST_SLACK = 4.0  # half of the room that a mask has below the other values


def mask_fills(graph: Graph, masked: Collection[Value], statistics: Mapping[Value, Statistics]) -> dict[Value, float]:
    """The least number that each masked tensor of a float graph may hold. Without a sign of another it is -inf."""
    producers = graph.producers()
    fills: dict[Value, float] = {}
    for value in (*graph.inputs, *graph.constants(), *producers):
        if value not in masked:
            continue
        op = producers.get(value)
        seen = statistics.get(value)
        candidates = [_UNKNOWN]
        if value.is_constant:
            candidates.append(float(value.data.min()))
        elif seen and seen.is_masked:
            candidates.append(seen.least)
        elif seen and op is None:
            candidates.append(-math.inf)
        if op:
            candidates.append(_fill_made_by(op, fills))
        fills[value] = min(candidates)
    return {value: -math.inf if fill == _UNKNOWN else fill for value, fill in fills.items()}


def _fill_made_by(op: Op, fills: Mapping[Value, float]) -> float:
    given = min(fills.get(value, _UNKNOWN) for value in op.inputs)
    function = scalar_function(op)
    if function and all(value.dtype.is_float for value in op.inputs):
        is_passed_on = any(value in fills and not value.is_constant for value in op.inputs)
        if is_passed_on and given == _UNKNOWN:
            return _UNKNOWN
        return float(function(np.array([given] if is_passed_on else [0.0, 1.0])).min())
    if op.kind == Kind.PAD and op.attrs["value"] < -_MOST_SLACK:
        return min(given, float(op.attrs["value"]))
    return given


def with_mask_comparisons(graph: Graph, fills: Mapping[Value, float], counterparts: Mapping[Value, Value]) -> Graph:
    """Of a quantized graph, which holds the float tensors' `counterparts`. Each keeps its identity."""
    masks = {new: (new.type, fills[old]) for old, new in counterparts.items() if old in fills and new.type.quant}
    ops = []
    for op in graph.ops:
        mask = next((value for value in op.inputs if value in masks), None)
        if mask is None:
            ops.append(op)
        elif op.kind == Kind.MAP:
            body = op.attrs["body"]
            steps = tuple(_compared(step, body.inputs[0], *masks[mask]) for step in body.ops)
            ops.append(replace(op, attrs={"body": replace(body, ops=steps)}))
        else:
            ops.append(_compared(op, mask, *masks[mask]))
        if mask and op.kind == Kind.REQUANTIZE:
            masks.setdefault(op.output, masks[mask])
    return replace(graph, ops=tuple(ops))


def _compared(op: Op, mask: Value, type: TensorType, fill: float) -> Op:
    if op.kind not in (Kind.EQ, Kind.GT, Kind.GE) or mask not in op.inputs:
        return op
    number = op.inputs[op.inputs[0] is mask]
    if not is_scalar(number) or not number.dtype.is_float:
        return op
    assert type.quant
    covered = range_of(type.quant, type.dtype)
    if number.data.item() >= covered.low:
        return op

    def answer(real: float) -> bool:
        function = scalar_function(op)
        assert function
        return bool(function(np.array([real]))[0])

    if answer(fill) == answer(covered.low):
        return op
    slack = max(min(_MOST_SLACK, covered.span / 100), scale_of(type) / 2)
    threshold = constant(np.full(number.shape, covered.low + slack), number.dtype)
    return replace(op, kind=Kind.GT, inputs=(threshold, mask) if answer(fill) else (mask, threshold))
