"""How far the logits must reach for a probability to reach 0 and 1. They go back to the layer that makes them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, traits
from tosac.passes.affine import MASK_BELOW, linear_terms
from tosac.passes.softmaxes import parts_of_a_log_softmax
from tosac.quantize.observe import Statistics
from tosac.quantize.probability_ops import (
    is_host_sigmoid,
    is_log_sigmoid,
    is_plain_arithmetic,
    is_softmax,
    only_selects,
    softsign_operand,
)
from tosac.quantize.saturation import saturation_of
from tosac_schemas.graph import Array, DType, Graph, Op, Value

# Logits that have other readers too are not coarsened further than this. No classifier's are so close to zero.
MOST_COARSENING = {DType.INT8: 16, DType.INT16: 1024}
_BEYOND_A_THRESHOLD = 1 / 16  # of the range
_LEAST_GAIN = 1 / 16  # of the greatest. A channel that is all but switched off must not set the range of the others.


@dataclass
class Logits:
    ranges: dict[Value, Range] = field(default_factory=dict)
    readers: set[Op] = field(default_factory=set)  # those that lead to a probability


def find_logits(
    graph: Graph, sources: Collection[Value], statistics: Mapping[Value, Statistics], width: DType
) -> Logits:
    """`sources` are the results of the sigmoids, softmaxes and thresholds."""
    found = Logits()
    if not sources:
        return found
    readers = graph.readers()
    makers = graph.producers()
    for op in reversed(graph.ops):
        wishes: list[tuple[Value, Range]] = []
        if op.outputs[0] in sources and (parts := parts_of_a_log_softmax(op, makers)):
            logits, total, logarithm = parts
            found.ranges[logits] = _for_a_softmax(statistics.get(logits), width)
            found.ranges[total] = Range(0, 2)  # as when two classes tie
            found.ranges[logarithm] = Range(0, math.log(2))
            found.readers.update((op, makers[logarithm], makers.get(op.inputs[0], op)))
        elif op.outputs[0] in sources and op.kind in (Kind.GT, Kind.GE):
            wishes += _for_a_threshold(op, statistics)
        elif op.outputs[0] in sources and (operand := softsign_operand(op, makers)):
            reach = 2.0 ** (width.bits / 2) - 1  # as near to its ends as a table comes
            wishes.append((operand, Range(-reach, reach)))
            found.readers.add(makers[makers[op.inputs[1]].inputs[0]])  # its `abs`
        elif op.outputs[0] in sources:
            wishes += [(value, _for_a_source(op, statistics.get(value), width)) for value in _variables(op)]
        for result in found.ranges.keys() & op.outputs:
            wishes += _for_operands(op, found.ranges[result], readers, width)
        for value, wanted in wishes:
            found.ranges[value] = wanted | found.ranges.get(value, wanted)
            found.readers.add(op)
    return found


def _variables(op: Op) -> list[Value]:
    """A tensor whose size depends on the data is opaque."""
    reals = (value for value in op.inputs if value.dtype.is_float or value.dtype is DType.OPAQUE)
    return [value for value in reals if not value.is_constant]


def _for_a_source(op: Op, seen: Statistics | None, width: DType) -> Range:
    if is_host_sigmoid(op) or is_log_sigmoid(op):
        return _for_a_softmax(None, width)
    if is_softmax(op):
        return _for_a_softmax(seen, width)
    saturation = saturation_of(op)
    assert saturation
    return saturation.operands_for(saturation.ends, width)


def _for_a_threshold(op: Op, statistics: Mapping[Value, Statistics]) -> Iterator[tuple[Value, Range]]:
    """If all that calibration saw lay on one side of it, the other side needs some levels too."""
    (threshold,) = (value.data.item() for value in op.inputs if value.is_constant)
    (value,) = _variables(op)
    if value not in statistics or abs(threshold) > -MASK_BELOW:
        return
    minus_low, high = statistics[value].peaks.max(1).tolist()
    if not -minus_low <= threshold <= high:
        margin = _BEYOND_A_THRESHOLD * max(minus_low, high, abs(threshold))
        yield value, Range(threshold - margin, threshold + margin)


def _for_a_softmax(seen: Statistics | None, width: DType) -> Range:
    """A class wins by rising above the others' usual level, or by their falling below its own."""
    lead = (width.bits + 1) * math.log(2)  # over a rival, which then has half a step of the probability
    if seen is None:
        return Range(-lead, lead)
    lows, highs = seen.typical_peaks[0] * [[-1], [1]]
    if seen.mean is not None:
        lows = highs = seen.mean
    return Range(float(lows.min()) - lead, float(np.logaddexp.reduce(highs)) + lead)


def _for_operands(
    op: Op, wanted: Range, readers: Mapping[Value, Sequence[Op | None]], width: DType
) -> Iterator[tuple[Value, Range]]:
    variables = _variables(op)
    if op.kind == Kind.CLAMP:
        yield op.inputs[0], Range(*np.clip(wanted, op.attrs["low"], op.attrs["high"]).tolist())
    elif only_selects(op) or op.kind in (Kind.MEAN, Kind.LEAKY_RELU):
        yield from ((value, wanted) for value in variables)
    elif op.kind == Kind.SUM:
        count = op.inputs[0].type.size / op.output.type.size
        yield op.inputs[0], Range(wanted.low / count, wanted.high / count)
    elif traits(op).is_sum and len(variables) == 2:
        # Either term may carry the class. One that others read too is a residual stream, and no logit.
        terms = [wanted, wanted if op.kind == Kind.ADD else Range(-wanted.high, -wanted.low)]
        yield from ((value, term) for value, term in zip(variables, terms, strict=True) if len(readers[value]) == 1)
    elif is_plain_arithmetic(op):
        _, weight, bias = op.inputs
        yield op.inputs[0], _before(wanted, weight.data.reshape(weight.shape[0], -1).sum(1), bias.data)
    elif op.kind != Kind.HOST and len(variables) == 1 and (linear := linear_terms(op)):
        yield variables[0], _before(wanted, *linear)
    elif saturation := saturation_of(op):
        yield variables[0], saturation.operands_for(wanted, width)


def _before(wanted: Range, gains: Array, shifts: Array) -> Range:
    """What x must cover for x * gains + shifts to cover `wanted`. A mask's shift is meant to be out of reach."""
    gains, shifts = np.broadcast_arrays(gains, shifts)
    counts = (abs(gains) > _LEAST_GAIN * abs(gains).max()) & (abs(shifts) < -MASK_BELOW)
    ends = (np.array(wanted)[:, None] - shifts[counts]) / gains[counts]
    return Range(float(ends.min(initial=0)), float(ends.max(initial=0)))
