"""Finding the probabilities that a model returns. They span 0 to 1, whichever classes calibration saw.

Bounds go forwards from each sigmoid or softmax, element by element, because one tensor may hold boxes and scores.
Where they are 0 and 1 at an output, the elements are followed back. A gate never gets that far: its product with
another tensor has no bounds.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tosac.ir.evaluate import apply, is_scalar, results_of, scalar_function
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, Role, only_copies, traits
from tosac.passes.softmaxes import parts_of_a_log_softmax
from tosac.quantize.intervals import only_averages
from tosac.quantize.saturation import is_monotonic, is_real_function, saturation_of
from tosac.quantize.weighted_means import weighted_mean
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, Op, Value

LEAST_STEPS = 32  # from 0 to 1. With fewer, a score is lost.
_NEARLY_CERTAIN = 0.9
_LEAST_LOG_PROBABILITY = -math.log(512)  # half a step of an int8 probability
_CERTAINTIES = (1.0, 100.0, 255.0)  # as a fraction, a percentage or a byte
_ARITHMETIC = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.AFFINE, Kind.SUM, Kind.MEAN, Kind.PROD)
_HOST_SOFTMAXES = frozenset({"softmax", "_softmax", "_safe_softmax", "special_softmax"})
_HOST_SIGMOIDS = frozenset({"sigmoid", "hardsigmoid", "special_expit"})
_HOST_ARITHMETIC = frozenset({"add", "mul", "addcmul", "mean", "prod"})
_HOST_SELECTIONS = {
    *("topk", "sort", "msort", "kthvalue", "median", "nanmedian", "max", "amax", "min", "amin", "cummax", "cummin"),
    *("index", "index_select", "gather", "take", "take_along_dim", "masked_select", "where", "cat", "stack"),
    *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "view", "reshape", "flatten"),
    *("squeeze", "unsqueeze", "permute", "transpose", "t", "expand", "repeat", "clone", "contiguous", "to", "_to_copy"),
    *("numpy_T", "mT", "movedim", "unflatten", "flip", "concat", "concatenate", "alias", "detach", "_unsafe_view"),
}


@dataclass(frozen=True)
class Probabilities:
    """The tensors from a sigmoid or a softmax to an output."""

    ranges: Mapping[Value, Range] = field(default_factory=dict)  # what each must cover
    masks: Mapping[Value, Tensor] = field(default_factory=dict)  # the elements that need it
    mixed: Collection[Value] = ()  # those that hold other things too, such as boxes
    sources: Collection[
        Value
    ] = ()  # the results of the sigmoids, softmaxes and log-softmaxes themselves, and of thresholds
    pooling: Collection[Value] = ()  # the results of the steps of weighted means, whose terms are too small for int8
    pooled: Collection[Value] = ()  # of those, the means themselves and their copies

    def check_pooled(self, value: Value, greatest: float, advice: str) -> None:
        """For a tensor that has only int8, and so keeps a calibrated range that ends at `greatest`."""
        if value in self.pooled and greatest < _NEARLY_CERTAIN * self.ranges[value].high:
            raise TosacError(
                "The model returns a weighted mean of probabilities, as attention pooling does, and calibration never "
                f"saw it above {greatest:.2g}. In int8 its terms cannot both reach 1 and keep their small values, so "
                f"a class could go undetected. {advice}"
            )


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
        return found & (self.low >= -1e-3 * self.high) & (self.low <= 0.1 * self.high)


def find_probabilities(graph: Graph, tied: Sequence[tuple[Value, Value]] = ()) -> Probabilities:
    """`tied` has each state's input and output."""
    inner = _feeding_a_layer(graph)
    returned = Counter(graph.outputs) - Counter(leaving for _, leaving in tied)
    deciders = [op for op in graph.ops if _decides(op) and inner.isdisjoint(op.outputs)]
    ends = [*returned, *(value for op in deciders for value in op.inputs)]
    ops = _leading_to(graph, ends)

    # A state may smooth a probability over time. Then, if it starts from 0 to 1, it stays there.
    states = {entering: leaving for entering, leaving in tied if entering.dtype.is_float and entering not in inner}
    trace = _ProbabilityTrace(ops, states)
    if states:
        trace = _ProbabilityTrace(
            ops, [entering for entering, leaving in states.items() if trace.is_a_fraction(leaving)]
        )

    masks = trace.followed_back(ends)
    ranges = {value: trace.range_of(value, mask) for value, mask in masks.items()}
    mixed = {value for value, mask in masks.items() if not mask.all()}
    sources = trace.sources.intersection(masks)
    # The CPU's results may have a size that depends on the data, and then they have no bounds to follow.
    sources.update(op.outputs[0] for op in deciders if is_softmax(op) or is_host_sigmoid(op))
    makers = graph.producers()
    sources.update(op.output for op in ops if op.outputs[0] not in inner and parts_of_a_log_softmax(op, makers))
    sources.update(op.output for op in _returned_thresholds(graph, returned))
    pooling = {op.output for end, steps in trace.means.items() if end in masks for op in steps}
    pooled = {end for end, steps in trace.means.items() if end in masks and steps[0].kind == Kind.MUL}
    for op in ops:  # Its copies share its scale, and on some targets that of its terms.
        if only_copies(op) and pooling.issuperset(op.inputs):
            pooling.add(op.output)
        if only_copies(op) and pooled.issuperset(op.inputs) and op.output in masks:
            pooled.add(op.output)
    for logarithm, *copies in _returned_log_sigmoids(makers, returned):
        sources.add(logarithm)
        ranges |= dict.fromkeys((logarithm, *copies), Range(_LEAST_LOG_PROBABILITY, 0.0))
    return Probabilities(ranges, masks, mixed, sources, pooling, pooled)


def _returned_log_sigmoids(makers: Mapping[Value, Op], returned: Collection[Value]) -> Iterator[list[Value]]:
    """The result of each, and the tensors from there to an output."""
    for output in returned:
        path = [output]
        while (op := makers.get(path[0])) and op.kind != Kind.HOST and only_selects(op) and len(op.inputs) == 1:
            path.insert(0, op.inputs[0])
        if op and is_log_sigmoid(op):
            yield path


def is_log_sigmoid(op: Op) -> bool:
    if op.kind == Kind.HOST:
        return _host_name(op).startswith("log_sigmoid")
    function = scalar_function(op)
    if function is None or not is_real_function(op):
        return False
    logits = np.linspace(-8.0, 8.0, 17)
    expected = -np.logaddexp(0, -logits)
    # The layer before it may have taken over a negation.
    return any(np.allclose(function(sign * logits), expected, atol=1e-3) for sign in (1, -1))


def _adds_up_classes(layer: Op) -> bool:
    """Whether each result is the sum of some of a row's values, as in a `cumsum`."""
    if not traits(layer).has_weights or not all(value.is_constant for value in layer.inputs[1:]):
        return False
    x, weight, bias = layer.inputs
    if weight.type.size != weight.shape[0] * x.shape[-1] or bias.data.any():
        return False
    return bool(weight.data.max() == 1 and np.isin(weight.data, (0, 1)).all())


def _returned_thresholds(graph: Graph, returned: Collection[Value]) -> Iterator[Op]:
    """Such as `logits > 0`, where its truth values are the model's answer."""
    answers = set(returned)
    for op in reversed(graph.ops):
        if op.kind == Kind.HOST or op.output not in answers:
            continue
        if op.kind in (Kind.GT, Kind.GE) and op.inputs[0].dtype.is_float and any(map(is_scalar, op.inputs)):
            yield op
        elif traits(op).moves_data or not op.inputs[0].dtype.is_float:
            answers.update(op.inputs)


def is_softmax(op: Op) -> bool:
    return op.kind == Kind.SOFTMAX or _host_name(op) in _HOST_SOFTMAXES


def is_host_sigmoid(op: Op) -> bool:
    return _host_name(op) in _HOST_SIGMOIDS


def only_selects(op: Op) -> bool:
    """Whether each float result is one of the operands' values, or lies between them."""
    return traits(op).role is not Role.COMPUTES or _host_name(op) in _HOST_SELECTIONS


def is_plain_arithmetic(layer: Op) -> bool:
    """Whether it only stands in for a pool, a resize, or a factor for each channel."""
    if not traits(layer).has_weights or not all(value.is_constant for value in layer.inputs[1:]):
        return False
    _, weight, bias = layer.inputs
    if weight.shape[-1] > 1:
        return only_averages(weight, bias)
    rows = weight.data.reshape(weight.shape[0], -1)
    return bool(((rows >= 0).all(1) | (rows <= 0).all(1)).all())


def _host_name(op: Op) -> str:
    return str(op.attrs["call"].name.split(".")[1]) if op.kind == Kind.HOST else ""


def _is_a_layer(op: Op) -> bool:
    return traits(op).is_product or (traits(op).has_weights and not is_plain_arithmetic(op))


def _feeding_a_layer(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for op in reversed(graph.ops):
        if not found.isdisjoint(op.outputs) or _is_a_layer(op):
            found.update(op.inputs)
    return found


def _decides(op: Op) -> bool:
    """Whether it may turn scores into the model's answer, as a threshold or a suppression does."""
    return op.kind == Kind.HOST or not op.output.dtype.is_float


def _leading_to(graph: Graph, ends: Sequence[Value]) -> list[Op]:
    """The operators that bounds may start at or pass, on their way to `ends`."""
    wanted = set(ends)
    found = []
    for op in reversed(graph.ops):
        if wanted.isdisjoint(op.outputs) or not op.outputs[0].dtype.is_float:
            continue
        if _keeps_order(op) or is_real_function(op) or op.kind == Kind.DIV or _adds_up_classes(op):
            wanted.update(op.inputs)
        found.append(op)
    return found[::-1]


def _keeps_order(op: Op) -> bool:
    """Whether the extremes of its results come from those of its operands."""
    return op.kind in _ARITHMETIC or _host_name(op) in _HOST_ARITHMETIC or only_selects(op) or is_plain_arithmetic(op)


class _ProbabilityTrace:
    def __init__(self, ops: Sequence[Op], states: Collection[Value]) -> None:
        self.ops = ops
        self.bounds = {state: _ElementBounds.of(state, 0.0, 1.0) for state in states}
        self.sources: set[Value] = set()
        self.means: dict[Value, Sequence[Op]] = {}  # the steps of each weighted mean of probabilities
        self._makers = {op.outputs[0]: op for op in ops}
        self._derived: set[Value] = set()  # from a source
        self._exclusive: set[Value] = set()  # parts of a softmax, which add up to one at most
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
        if ends := _ends_as_a_source(op):
            self.bounds[result] = _ElementBounds.of(result, *ends)
            self.sources.add(result)
            self._derived.add(result)
        elif op.kind == Kind.CAST and op.inputs[0].dtype is DType.BOOL:
            self.bounds[result] = _ElementBounds.of(result, 0.0, 1.0)
        elif (mean := weighted_mean(op, self._makers, self._exclusive)) and all(map(self.is_a_fraction, mean.factors)):
            self._pass_a_mean(mean.ops)
        elif not self._exclusive.isdisjoint(op.inputs) and _adds_up_classes(op):
            self.bounds[result] = _ElementBounds.of(result, 0.0, 1.0)
            self._derived.add(result)
        elif self._has_bounds(op):
            self.bounds |= self._results(op)
            if not self._derived.isdisjoint(op.inputs):
                self._derived.update(self.bounds.keys() & op.outputs)
        if is_softmax(op) or (op.kind in (Kind.VIEW, Kind.SLICE, Kind.REVERSE) and op.inputs[0] in self._exclusive):
            self._exclusive.add(result)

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
        if function is None or _keeps_order(op):
            return _keeps_order(op)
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


def _ends_as_a_source(op: Op) -> Range | None:
    if is_softmax(op) or is_host_sigmoid(op):
        return Range(0.0, 1.0)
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
