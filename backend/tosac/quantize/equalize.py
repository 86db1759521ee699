"""Scaling outlier channels down, so that they do not set the scale for all the others.

Multiplying a channel by f where layers make it and by 1 / f where layers read it changes nothing, across any ReLU,
pool or residual sum. A normalization can undo the factor too, in the step that takes its input to 32 bits.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from tosac.ir.primitives import Kind, traits
from tosac.passes.groups import Groups
from tosac.passes.norms import MOST_GAIN, greatest_gain
from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Array, Graph, Op, Value

# Channels within this factor of the median are left alone: one that a few samples barely woke needs its headroom.
_ORDINARY = 3.0


def equalize(graph: Graph, statistics: Mapping[Value, Statistics], alike: Iterable[tuple[Value, Value]] = ()) -> Graph:
    """Updates `statistics` to match. Every tensor keeps its identity. Those `alike` get the same factors."""
    groups: Groups[Value] = Groups()
    for first, second in alike:
        groups.join(first, second)
    for op in filter(_commutes_with_scaling, graph.ops):
        for value in op.inputs:
            if not value.is_constant:
                groups.join(op.output, value)
    members: defaultdict[Value, list[Value]] = defaultdict(list)
    producers, readers = graph.producers(), graph.readers()
    for value in (*graph.inputs, *producers):
        members[groups.find(value)].append(value)

    factors: dict[Value, Array] = {}
    for values in members.values():
        makers = [op for op in map(producers.get, values) if not _commutes_with_scaling(op)]
        users = [op for value in values for op in readers[value] if not _commutes_with_scaling(op)]
        can_be_undone = all(traits(op).has_weights or (op and op.kind == Kind.NORMALIZE) for op in users)
        if can_be_undone and all(traits(op).has_weights for op in makers):
            seen = list({statistics[value]: None for value in values if value in statistics})
            is_mixed = any(op and traits(op).has_weights and op.inputs[1].shape[-1] > 1 for op in users)
            is_summed = any(op and op.kind == Kind.NORMALIZE for op in users)
            if users and (found := channel_factors(seen, is_mixed, is_summed)) is not None:
                factors |= dict.fromkeys(values, found)
                for each in seen:
                    each.scale(found)
    return replace(graph, ops=tuple(_rescaled(op, factors) for op in graph.ops))


def _commutes_with_scaling(op: Op | None) -> bool:
    return op is not None and op.outputs[0].dtype.is_float and op.outputs[0].rank > 0 and traits(op).passes_factors(op)


def channel_factors(seen: list[Statistics], is_mixed: bool, is_summed: bool) -> Array | None:
    """For tensors that a layer mixes the channels of, or that a norm sums. Each is one over a whole number."""
    peaks = np.concatenate([each.peaks for each in seen]).max(0)
    ordinary = _ORDINARY * np.median(peaks[peaks > 0]) if (peaks > 0).sum() > 1 else math.inf
    if max(each.count for each in seen) < 64 or peaks.max() < 2 * ordinary:  # too few rows cannot tell channels apart
        return None
    excess = np.maximum(peaks / ordinary, 1)
    if is_mixed:
        excess = np.sqrt(excess)  # such a layer pays in the precision of its other weights, so the two meet halfway
    most = greatest_gain(len(peaks)) if is_summed else MOST_GAIN
    return np.asarray(1 / np.minimum(np.rint(excess), most), np.float32) if most > 1 else None


def _rescaled(op: Op, factors: Mapping[Value, Array]) -> Op:
    entering, leaving = (factors.get(values[0]) if values else None for values in (op.inputs, op.outputs))
    if op.kind == Kind.NORMALIZE and entering is not None:
        return replace(op, attrs={**op.attrs, "gains": tuple(np.rint(1 / entering).astype(int).tolist())})
    if not traits(op).has_weights and leaving is not None:
        scaled = (Value(v.type, data=v.data * leaving) if v.is_constant else v for v in op.inputs)
        return replace(op, inputs=tuple(scaled))
    if not traits(op).has_weights or (entering is None and leaving is None):
        return op
    x, weight, bias = op.inputs
    groups, outputs = op.attrs.get("groups", 1), weight.shape[0]
    data = weight.data.reshape(groups, outputs // groups, -1, weight.shape[-1])
    if entering is not None:
        data = data / entering.reshape(groups, 1, 1, -1)
    if leaving is not None:
        data, bias = data * leaving.reshape(groups, -1, 1, 1), Value(bias.type, data=bias.data * leaving)
    return replace(op, inputs=(x, Value(weight.type, data=data.reshape(weight.shape)), bias))
