"""Observers whose ranges let a returned probability reach 0 and 1, as those of `tosac.compile` do."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from tosac.ir.grids import Range, grid_for, scale_of
from tosac.ir.primitives import Kind, only_copies
from tosac.pt2e.observers import Calibrator
from tosac.quantize.logits import MOST_COARSENING, Logits, find_logits
from tosac.quantize.observe import Statistics
from tosac.quantize.probabilities import LEAST_STEPS, find_probabilities
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, TensorType, Value

_POOLING_ADVICE = (
    "Use int16 activations, or tosac.compile with calibration=, or calibrate with a sample in which a class is certain."
)
_FLAT_PEAK = 1 / 16  # A softmax that never passed this is a heat map, which steps of 1/255 would round away.


def widen_observers(graph: Graph, observers: Mapping[Any, Any]) -> None:
    """`graph` is the model as it is written, so that each result has the name of its node."""
    by_name = {value.name: value for value in (*graph.inputs, *graph.producers()) if value.name}
    watched = defaultdict[Calibrator, list[Value]](list)
    for key, observer in observers.items():
        node = key if isinstance(key, Node) else key[0]
        if isinstance(observer, Calibrator) and node.name in by_name:
            watched[observer].append(by_name[node.name])
    widener = _Widener(graph, watched)
    for observer, values in watched.items() if widener.probabilities.sources else ():
        observer.widen = functools.partial(widener.widened, values)


class _Widener:
    def __init__(self, graph: Graph, watched: Mapping[Calibrator, Sequence[Value]]) -> None:
        self.probabilities = find_probabilities(graph)
        self._graph = graph
        self._logits: dict[DType, Logits] = {}  # found once calibration is over
        self._makers = graph.producers()
        self._readers = graph.readers()
        self._observers = {value: observer for observer, values in watched.items() for value in values}

    def widened(self, values: Sequence[Value], seen: Range, width: DType) -> Range:
        """For an observer that the `values` share."""
        covered = self._for_logits(values, seen, width)
        if width is DType.INT8 and seen.high < _FLAT_PEAK and any(map(self._is_a_softmax, values)):
            return covered
        widened = set(self.probabilities.ranges)
        if width is DType.INT8:
            widened.difference_update(self.probabilities.pooling)  # Those would need 16 bits.
            for value in values:
                self.probabilities.check_pooled(value, seen.high, _POOLING_ADVICE)
        bounds = {value: self.probabilities.ranges[value] for value in values if value in widened}
        for each in bounds.values():
            covered |= each
        step = scale_of(TensorType((), width, grid_for(covered, width)))
        for value, each in bounds.items():
            if value in self.probabilities.mixed and step * LEAST_STEPS > each.span:
                raise TosacError(
                    f"{value.name} holds probabilities and numbers up to {max(map(abs, covered)):.3g}, and one scale "
                    "would lose the probabilities. Return them as an output of their own, or use tosac.compile with "
                    "calibration=, which gives each channel a scale."
                )
        return covered

    def _for_logits(self, values: Sequence[Value], seen: Range, width: DType) -> Range:
        if width not in self._logits:
            statistics = {value: found for value in self._readers if (found := self._statistics(value))}
            self._logits[width] = find_logits(self._graph, self.probabilities.sources, statistics, width)
        logits = self._logits[width]
        covered = seen
        for value in logits.ranges.keys() & values:
            covered |= logits.ranges[value]
        readers = {op for value in values for op in self._readers[value] if not only_copies(op)}
        is_shared = not logits.readers.issuperset(readers)
        return seen if is_shared and covered.span > MOST_COARSENING[width] * seen.span else covered

    def _statistics(self, value: Value) -> Statistics | None:
        value = self._before_views(value, self._observers)
        return self._observers[value].widest_seen() if value in self._observers else None

    def _is_a_softmax(self, value: Value) -> bool:
        maker = self._makers.get(self._before_views(value, {}))
        return maker is not None and maker.kind == Kind.SOFTMAX

    def _before_views(self, value: Value, stops: Mapping[Value, Any]) -> Value:
        while value not in stops and (maker := self._makers.get(value)) and maker.kind == Kind.VIEW:
            value = maker.inputs[0]
        return value
