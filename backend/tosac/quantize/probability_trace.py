"""The bounds of probabilities, element by element, because one tensor may hold boxes and scores.

They go forwards from each sigmoid or softmax. Where they are 0 and 1 at an output, the elements are followed back. A
gate never gets that far: its product with another tensor has no bounds.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tosac.ir.evaluate import apply, results_of, scalar_function
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, traits
from tosac.quantize.probability_ops import (
    adds_up_classes,
    is_host_sigmoid,
    is_log_sigmoid,
    is_logarithm,
    is_softmax,
    keeps_order,
    only_selects,
)
from tosac.quantize.saturation import is_monotonic, is_real_function, saturation_of
from tosac.quantize.weighted_means import weighted_mean
from tosac_schemas.graph import DType, Op, Value

_LEAST_LOG_PROBABILITY = -math.log(512)  # half a step of an int8 probability
_NEAR_ONE = 2e-3  # An epsilon or a clamp may move a probability so far.
_CERTAINTIES = (1.0, 100.0, 255.0)  # as a fraction, a percentage or a byte


class _ElementBounds(NamedTuple):
    """Of each element, or NaN."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, value: Value, low: float, high: float) -> "_ElementBounds":
        return cls(torch.tensor(low).expand(value.shape), torch.tensor(high).expand(value.shape))

    @property
    def are_known(self) -> Tensor:
        return self.low.isfinite() & self.high.isfinite()

    @property
    def are_probabilities(self) -> Tensor:
        """A clamp or a weight may keep them from the very ends."""
        found = (self.high >= 0.5) & (self.high <= 1)
        for certainty in _CERTAINTIES:
            found |= (self.high - certainty).abs() <= 1e-3 * certainty
        found &= (self.low >= -1e-3 * self.high) & (self.low <= 0.1 * self.high)
        return found | self._are_logarithms

    @property
    def _are_logarithms(self) -> Tensor:
        """Of one probability, or of a product of two. A longer sum is a likelihood, which never nears either end."""
        factors = self.low / _LEAST_LOG_PROBABILITY
        is_whole = (factors - factors.round()).abs() <= 1e-3
        return is_whole & (factors > 0.5) & (factors < 2.5) & (self.high.abs() <= 1e-3)


class ProbabilityTrace:
    def __init__(self, ops: Sequence[Op], states: Collection[Value], softsigns: Collection[Op]) -> None:
        """`softsigns` are the last steps of those that the CPU computes."""
        self.ops = ops
        self._softsigns = softsigns
        self.bounds = {state: _ElementBounds.of(state, 0.0, 1.0) for state in states}
        self.sources: set[Value] = set()
        self.means: dict[Value, Sequence[Op]] = {}  # the steps of each weighted mean of probabilities
        self._makers = {op.outputs[0]: op for op in ops}
        self._derived: set[Value] = set()  # from a source
        self._exclusive: set[Value] = set()  # parts of a softmax, which add up to one at most
        self._running_sums: set[Value] = set()  # of such parts
        for op in ops:
            self._pass(op)

    def is_a_fraction(self, value: Value) -> bool:
        if value not in self._derived:
            return False
        low, high = self.bounds[value]
        return bool(((low >= 0) & (high <= 1 + 1e-6)).all())

    def range_of(self, value: Value, mask: Tensor) -> Range:
        low, high = self.bounds[value]
        return Range(float(low[mask].min()), float(high[mask].max()))

    # Forwards.

    def _pass(self, op: Op) -> None:
        result = op.outputs[0]
        if ends := (Range(-1.0, 1.0) if op in self._softsigns else _ends_as_a_source(op)):
            self.bounds[result] = _ElementBounds.of(result, *ends)
            self.sources.add(result)
            self._derived.add(result)
        elif op.kind == Kind.CAST and op.inputs[0].dtype is DType.BOOL:
            self.bounds[result] = _ElementBounds.of(result, 0.0, 1.0)
        elif (mean := weighted_mean(op, self._makers, self._exclusive)) and all(map(self.is_a_fraction, mean.factors)):
            self._pass_a_mean(mean.ops)
        elif self._adds_up_a_softmax(op):
            self._running_sums.add(result)
            self.bounds[result] = _ElementBounds.of(result, 0.0, 1.0)
            self._derived.add(result)
        elif (logarithms := self._as_logarithms(op)) is not None:
            self.bounds[result] = logarithms
            self._derived.add(result)
        elif self._has_bounds(op):
            self.bounds |= self._results(op)
            if not self._derived.isdisjoint(op.inputs):
                self._derived.update(self.bounds.keys() & op.outputs)
        if is_softmax(op) or _picks_from(op, self._exclusive):
            self._exclusive.add(result)
        if _picks_from(op, self._running_sums):
            self._running_sums.add(result)

    def _as_logarithms(self, op: Op) -> _ElementBounds | None:
        """Of probabilities. An epsilon, or the lack of one, does not say how small a probability still matters."""
        operands = self._derived.intersection(op.inputs)
        if not operands or not is_logarithm(op):
            return None
        bounds = self.bounds[operands.pop()]
        reaches_one = bounds.are_probabilities & ((bounds.high - 1).abs() <= _NEAR_ONE)
        if not reaches_one.any():
            return None
        low = torch.where(reaches_one, _LEAST_LOG_PROBABILITY, torch.nan)
        high = torch.where(reaches_one, 0.0, torch.nan)
        return _ElementBounds(low, high)

    def _adds_up_a_softmax(self, op: Op) -> bool:
        """A long `cumsum` works in blocks, and then adds to each block one total of the earlier ones."""
        if op.kind == Kind.ADD:
            return self._running_sums.issuperset(op.inputs) and op.inputs[0].shape != op.inputs[1].shape
        reads_parts = any(value in self._exclusive or value in self._running_sums for value in op.inputs)
        return reads_parts and adds_up_classes(op)

    def _pass_a_mean(self, steps: Sequence[Op]) -> None:
        for op in steps[:-1]:
            if op.kind == Kind.SUM:  # It may run across a softmax's rows, and not along them.
                self.bounds[op.output] = _ElementBounds.of(op.output, 0.0, op.inputs[0].type.size / op.output.type.size)
        result = steps[-1].output
        self.bounds[result] = _ElementBounds.of(result, 0.0, 1.0)
        self._derived.add(result)
        self.means[result] = steps

    def _has_bounds(self, op: Op) -> bool:
        known = [self.bounds[value] for value in op.inputs if value in self.bounds]
        known = [each for each in known if each.are_known.any()]
        if not known or any(value.dtype is DType.OPAQUE for value in (*op.inputs, *op.outputs)):
            return False
        function = scalar_function(op)
        if function is None or keeps_order(op):
            return keeps_order(op)
        low, high = (end[known[0].are_known] for end in known[0])
        results = function(np.linspace(float(low.min()), float(high.max()), 257))
        return is_real_function(op) and bool(np.isfinite(results).all()) and is_monotonic(results)

    def _results(self, op: Op) -> dict[Value, _ElementBounds]:
        if op.kind == Kind.SELECT and any(value.is_constant for value in op.inputs[1:]):
            # A filler, such as -1 or minus infinity, stands where there is no score.
            (scores,) = (value for value in op.inputs[1:] if not value.is_constant)
            return {op.output: _ElementBounds(*(end.expand(op.output.shape) for end in self.bounds[scores]))}
        choices = {value: self._extremes(value) for value in op.inputs}
        corners = zip(*choices.values(), strict=True)
        if traits(op).elementwise:
            corners = itertools.product(*choices.values())  # type: ignore[assignment]
        runs = []
        for corner in corners:
            tensors = dict(zip(choices, corner, strict=True))
            runs.append(apply(op, [tensors[value] for value in op.inputs]))
        found = {}
        for value, results in zip(op.outputs, zip(*runs, strict=True), strict=True):
            if value.dtype.is_float:
                found[value] = _ElementBounds(*torch.stack(results).aminmax(dim=0))
        if op.kind == Kind.SUM and op.inputs[0] in self._exclusive and len(op.attrs["axes"]) == 1:
            found[op.output] = _ElementBounds.of(op.output, 0.0, 1.0)
        return found

    def _extremes(self, value: Value) -> Sequence[Tensor]:
        if value in self.bounds:
            return self.bounds[value]
        if value.is_constant:
            return [torch.from_numpy(value.data)] * 2
        if value.dtype.is_float:
            return _ElementBounds.of(value, torch.nan, torch.nan)
        if value.dtype is DType.BOOL:
            return [torch.full(value.shape, truth) for truth in (False, True)]
        return [torch.zeros(value.shape, dtype=torch.int32)] * 2  # an index, and the first row is as good as any

    # Backwards.

    def followed_back(self, ends: Sequence[Value]) -> dict[Value, Tensor]:
        masks = {value: self.bounds[value].are_probabilities for value in ends if value in self._derived}
        masks = {value: mask for value, mask in masks.items() if mask.any()}
        for op in reversed(self.ops):
            for result in masks.keys() & op.outputs:
                for value, mask in self._needed(op, result, masks[result]):
                    if mask.any():
                        masks[value] = mask | masks.get(value, False)
        return masks

    def _needed(self, op: Op, result: Value, mask: Tensor) -> Iterator[tuple[Value, Tensor]]:
        """The operands' elements that those in `mask` are made from."""
        moved = _moved_back(op, mask) if op.kind in (Kind.VIEW, Kind.SLICE, Kind.CONCAT) else None
        for index, value in enumerate(op.inputs):
            if value not in self.bounds or is_softmax(op):
                continue
            bounds = self.bounds[value]
            if moved:
                yield value, moved[index] & bounds.are_known
            elif result in self.sources:
                yield value, bounds.are_probabilities
            elif value.shape == result.shape and not only_selects(op):
                yield value, mask & bounds.are_known
            elif bounds.are_probabilities.any():
                yield value, bounds.are_probabilities
            else:
                yield value, bounds.are_known


def _picks_from(op: Op, tensors: set[Value]) -> bool:
    """As a slice, a sort or a top-k does."""
    variables = [value for value in op.inputs if value.dtype.is_float and not value.is_constant]
    return bool(variables) and tensors.issuperset(variables) and only_selects(op) and op.kind != Kind.CLAMP


def _ends_as_a_source(op: Op) -> Range | None:
    if is_softmax(op) or is_host_sigmoid(op):
        return Range(0.0, 1.0)
    if is_log_sigmoid(op):
        return Range(_LEAST_LOG_PROBABILITY, 0.0)
    saturation = saturation_of(op)
    return saturation.ends if saturation else None


def _moved_back(op: Op, mask: Tensor) -> list[Tensor]:
    """For each operand of an operator that moves data, the elements that end up in `mask`."""
    sizes = [value.type.size for value in op.inputs]
    places = torch.arange(sum(sizes)).split(sizes)
    (moved,) = results_of(op, [each.reshape(value.shape) for each, value in zip(places, op.inputs, strict=True)])
    taken = torch.zeros(sum(sizes), dtype=torch.bool)
    taken[moved[mask]] = True
    return [each.reshape(value.shape) for each, value in zip(taken.split(sizes), op.inputs, strict=True)]
