"""Masks: numbers that stand for minus infinity. They must not set a range, and they must still mask."""

import functools
import re
from collections.abc import Callable, Mapping

import numpy as np
import torch

from tosac.ir.evaluate import scalar_function
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, only_copies, traits
from tosac.passes.affine import MASK_BELOW
from tosac.passes.hidden_rows import tests_for_a_mask
from tosac_schemas.graph import DType, Graph, Op, Value

KNOWN_MASK_BELOW = -50.0  # where the graph itself shows that a tensor holds a mask, a shallow one is believed too
_CHOOSING = (Kind.SELECT, Kind.MAXIMUM, Kind.AMAX, Kind.MAX_POOL)
_MARGIN = {DType.INT8: 8.0, DType.INT16: 13.0}  # exp(-margin) rounds to nothing


def _is_a_softmax(op: Op | None) -> bool:
    if op and op.kind == Kind.HOST:
        return bool(re.search("softmax|attention", op.attrs["call"].name))
    return traits(op).takes_softmax


def _ranks(op: Op | None) -> bool:
    if op and op.kind == Kind.HOST:
        return bool(re.search("argmax|topk", op.attrs["call"].name))
    return op is not None and op.kind in (Kind.ARGMAX, Kind.ARGSORT)


def _ignores_depth(op: Op | None) -> bool:
    """Whether `op` gives the same for any first operand that is far enough below the others."""
    function = op and op.kind in (Kind.EXP, Kind.SIGMOID, Kind.MAP) and scalar_function(op)
    if not function:
        return _is_a_softmax(op) or _ranks(op)
    deep, deeper = function(np.array([MASK_BELOW, 1e6 * MASK_BELOW]))
    return bool(deep == deeper and MASK_BELOW < deep < np.inf)


def _passes_masks(op: Op) -> bool:
    return only_copies(op) or traits(op).is_sum or op.kind == Kind.AFFINE or _scales_channels(op)


def _may_pass_masks(op: Op) -> bool:
    return op.kind == Kind.HOST or _passes_masks(op)


def _scales_channels(op: Op) -> bool:
    """The layer that an `affine` along one axis becomes."""
    if op.kind != Kind.CONV or op.inputs[0].shape != op.output.shape or op.inputs[1].type.size != op.output.shape[3]:
        return False
    return bool((op.inputs[1].data > 0).all())


def may_hold_masks(graph: Graph) -> set[Value]:
    """What reaches a softmax element by element, with its copies and sums, and what nothing reads deeply."""
    readers = graph.readers()
    scores: set[Value] = set()
    read_deeply = set(graph.outputs)
    for op in reversed(graph.ops):
        is_summed_exponential = op.kind == Kind.EXP and Kind.SUM in (each and each.kind for each in readers[op.output])
        if _is_a_softmax(op) or is_summed_exponential:
            scores.update(op.inputs if op.kind == Kind.HOST else op.inputs[:1])
        elif not scores.isdisjoint(op.outputs) and (_may_pass_masks(op) or traits(op).elementwise):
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


def dropping_minus_infinity(graph: Graph) -> set[Value]:
    """The inputs that are only floored, compared or chosen from, so that their lowest level may stand in for it."""
    readers = graph.readers()

    @functools.cache
    def is_dropped(value: Value) -> bool:
        return all(op is not None and drops(op) for op in readers[value])

    def drops(op: Op) -> bool:
        if op.kind == Kind.HOST:
            return False
        if op.kind in _CHOOSING or not op.output.dtype.is_float:
            return True
        function = scalar_function(op)
        if function and np.isfinite(function(np.array([-np.inf]))).all():
            return True
        return (function is not None or traits(op).moves_data) and is_dropped(op.output)

    return {value for value in graph.inputs if value.dtype.is_float and is_dropped(value)}


def holding_masks(
    graph: Graph, maskable: set[Value], seen_masked: Callable[[Value], bool] = lambda _: False
) -> set[Value]:
    """Those that do hold one, also if every calibration sample happened to leave it switched off."""
    found = {value for value in maskable if value.dtype.is_float and (_is_a_mask(value) or seen_masked(value))}
    found |= _tested_sources(graph) & maskable
    flags: set[Value] = set()  # which are no mask yet
    for op in reversed(graph.ops):
        if op.kind == Kind.HOST:
            continue
        if (scalar_function(op) and _makes_a_mask(op)) or (traits(op).moves_data and op.output in flags):
            flags.update(value for value in op.inputs if not value.is_constant)
    found -= flags
    for op in graph.ops:
        if op.outputs[0] not in maskable or not op.outputs[0].dtype.is_float or _ignores_depth(op):
            continue
        if _makes_a_mask(op) or (_may_pass_masks(op) and not found.isdisjoint(op.inputs)):
            found.add(op.outputs[0])
    return found


def _tested_sources(graph: Graph) -> set[Value]:
    """The inputs that reach a test for minus infinity. The model expects one there, whatever the samples hold."""
    tested: set[Value] = set()
    for op in reversed(graph.ops):
        steps = op.attrs["body"].ops if op.kind == Kind.MAP else (op,)
        if any(map(tests_for_a_mask, steps)) or (_passes_masks(op) and op.output in tested):
            tested.update(op.inputs)
    return {value for value in graph.inputs if value in tested and value.dtype.is_float}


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

    @functools.cache
    def with_copies(value: Value) -> Range:
        """Calibration keeps no range for a tensor that is only copied."""
        covered = needed(value)
        for op in masked_readers(value):
            if only_copies(op):
                covered |= with_copies(op.output)
        return covered

    @functools.cache
    def room_below(value: Value) -> float:
        """Enough for every later tensor to reach its own lowest level."""
        room = 0.0
        for op in masked_readers(value):
            if traits(op).is_sum or _scales_channels(op):
                low, high = with_copies(op.output)
                if width is DType.INT16:  # whose range is symmetric
                    low = min(low, -high)
                gain = 1.0 if traits(op).is_sum else float(op.inputs[1].data.min())
                room = max(room, (max(high, 0) - low) / gain)
            elif op.kind == Kind.AFFINE:  # a temperature
                room = max(room, room_below(op.output) / (float(abs(op.inputs[1].data).min()) or 1.0))
            else:
                room = max(room, room_below(op.output))
        if not room or any(map(_ignores_depth, readers[value])):
            return max(room, _MARGIN[width])
        return room

    def masked_readers(value: Value) -> list[Op]:
        return [op for op in readers[value] if op and op.kind != Kind.HOST and op.output in masked]

    def needed(value: Value) -> Range:
        low, high = range_of(value)
        is_relative = any(_is_a_softmax(op) or _ranks(op) for op in readers[value])
        return Range((low if is_relative else min(low, 0)) - room_below(value), high)

    return needed(value)
