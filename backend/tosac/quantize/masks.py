"""Masks: numbers that stand for minus infinity. They must not set a range, and they must still mask."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import torch

from tosac.ir.evaluate import scalar_function
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, only_copies, traits
from tosac.passes.affine import MASK_BELOW
from tosac_schemas.graph import DType, Graph, Op, Value

KNOWN_MASK_BELOW = -50.0  # where the graph itself shows that a tensor holds a mask, a shallow one is believed too
_MARGIN = {DType.INT8: 8.0, DType.INT16: 13.0}  # exp(-margin) rounds to nothing


def _is_a_softmax(op: Op | None) -> bool:
    if op and op.kind == Kind.HOST:
        return bool(re.search("softmax|attention", op.attrs["call"].name))
    return traits(op).takes_softmax


def _ranks(op: Op | None) -> bool:
    if op and op.kind == Kind.HOST:
        return bool(re.search("argmax|topk", op.attrs["call"].name))
    return op is not None and op.kind == Kind.ARGMAX


def _ignores_depth(op: Op | None) -> bool:
    """Whether `op` gives the same for any first operand that is far enough below the others."""
    function = op and op.kind in (Kind.EXP, Kind.SIGMOID, Kind.MAP) and scalar_function(op)
    if not function:
        return _is_a_softmax(op) or _ranks(op)
    deep, deeper = function(np.array([MASK_BELOW, 1e6 * MASK_BELOW]))
    return bool(deep == deeper and MASK_BELOW < deep < np.inf)


def _passes_masks(op: Op) -> bool:
    return only_copies(op) or traits(op).is_sum or op.kind == Kind.AFFINE


def may_hold_masks(graph: Graph) -> set[Value]:
    """What reaches a softmax element by element, with its copies and sums, and what nothing reads deeply."""
    readers = graph.readers()
    scores: set[Value] = set()
    read_deeply = set(graph.outputs)
    for op in reversed(graph.ops):
        is_summed_exponential = op.kind == Kind.EXP and Kind.SUM in (each and each.kind for each in readers[op.output])
        if _is_a_softmax(op) or is_summed_exponential:
            scores.update(op.inputs if op.kind == Kind.HOST else op.inputs[:1])
        elif not scores.isdisjoint(op.outputs) and (op.kind == Kind.HOST or only_copies(op) or traits(op).elementwise):
            scores.update(op.inputs)
        may_cancel = traits(op).is_sum and not any(value.is_constant for value in op.inputs)
        shallow = _ignores_depth(op) or (_passes_masks(op) and op.output not in read_deeply and not may_cancel)
        for value in op.inputs:
            if not shallow or (op.kind == Kind.ATTEND and value is op.inputs[1]):
                read_deeply.add(value)
    for op in graph.ops:
        if _passes_masks(op) and not scores.isdisjoint(op.inputs):
            scores.add(op.output)
    return scores | (readers.keys() - read_deeply)


def holding_masks(
    graph: Graph, maskable: set[Value], seen_masked: Callable[[Value], bool] = lambda _: False
) -> set[Value]:
    """Those that do hold one, also if every calibration sample happened to leave it switched off."""
    found = {value for value in maskable if value.dtype.is_float and (_is_a_mask(value) or seen_masked(value))}
    for op in graph.ops:
        if op.outputs[0] not in maskable or not op.outputs[0].dtype.is_float or _ignores_depth(op):
            continue
        if _makes_a_mask(op) or (_passes_masks(op) and not found.isdisjoint(op.inputs)):
            found.add(op.outputs[0])
    return found


def _is_a_mask(value: Value) -> bool:
    return value.is_constant and bool(value.data.any() and (value.data[value.data != 0] < KNOWN_MASK_BELOW).all())


def _makes_a_mask(op: Op) -> bool:
    if op.kind == Kind.HOST:
        numbers = (each for each in op.attrs["call"].args if isinstance(each, int | float | torch.Tensor))
        return any(bool((torch.as_tensor(each) < MASK_BELOW).any()) for each in numbers)
    function = scalar_function(op) if op.kind != Kind.REQUANTIZE else None
    if function and all(value.dtype.is_float for value in op.inputs):
        low, high = sorted(function(np.array([0.0, 1.0])).tolist())
        return bool(low < KNOWN_MASK_BELOW * 10 and high == 0)
    return op.kind == Kind.PAD and op.attrs["value"] < MASK_BELOW


def with_room_for_mask(
    value: Value,
    width: DType,
    readers: Mapping[Value, list[Op | None]],
    masked: set[Value],
    range_of: Callable[[Value], Range],
) -> Range:
    """Far enough below a tensor's other values for its mask to sink any score that it is added to."""
    (low, high), gain, depth, is_added = range_of(value), 1.0, 0.0, False
    while not any(map(_ignores_depth, readers[value])):
        later = next((op for op in readers[value] if op and op.kind != Kind.HOST and op.output in masked), None)
        if later is None:
            break
        if later.kind == Kind.AFFINE:  # a temperature
            gain *= float(abs(later.inputs[1].data).min()) or 1.0
        value, is_added = later.output, is_added or traits(later).is_sum
        depth = max(depth, is_added * range_of(value).span / gain)
    is_relative = any(_is_a_softmax(op) or _ranks(op) for op in readers[value])
    return Range((low if is_relative else min(low, 0)) - depth - _MARGIN[width] / gain, high)
