"""Keeping some of the calibration samples, from across all of them, to measure the result on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tosac.ir.model import Model
from tosac.ir.primitives import Kind, traits
from tosac.ir.turns import Call
from tosac_schemas.graph import Graph, Op

_MACS_PER_ELEMENT = 64  # about what is multiplied in the time that it takes to pass over one element
_WORK_OF_A_CALL = 20_000  # what an operator of any size costs the simulator
_RUN = 8  # samples in a row, for a state to settle
_HELD_BACK = 4  # one call in this many


def work_of(op: Op) -> float:
    """In elements passed over."""
    terms = 0
    if traits(op).has_weights:
        terms = op.inputs[1].type.size // op.inputs[1].shape[0]
    elif traits(op).is_product:
        terms = op.inputs[0].shape[-1]
    return sum(value.type.size for value in op.outputs) * (1 + terms / _MACS_PER_ELEMENT)


def samples_for_a_check(graph: Graph) -> int:
    return _affordable(graph, work=3e7, least=3, most=32)


def samples_for_a_search(model: Model) -> int:
    """It goes by the model as it was imported, so that every placement is judged on the same samples."""
    ops = (op for node in model.nodes.values() for op in node.body.ops)
    return _affordable(Graph(model.inputs, tuple(ops), model.outputs), work=3e9, least=64, most=2048)


def _affordable(graph: Graph, work: float, least: int, most: int) -> int:
    each = sum(_WORK_OF_A_CALL + work_of(op) for op in graph.ops if op.kind != Kind.VIEW)
    each += sum(value.type.size for value in (*graph.inputs, *graph.outputs))
    return int(min(max(work / (each or 1), least), most))


class _Runs:
    """Keeps runs of calls, evenly spread, without knowing how many will come. The first is always kept."""

    def __init__(self, count: int, length: int) -> None:
        self._wanted = count // length
        self._length = length
        self._runs: list[list[Call]] = []
        self._stride = 1
        self._seen = 0

    def add(self, call: Call) -> None:
        run, place = divmod(self._seen, self._length)
        self._seen += 1
        if place == 0 and len(self._runs) == 2 * self._wanted:
            self._runs = self._runs[::2]
            self._stride *= 2
        if run % self._stride:
            return
        if place == 0:
            self._runs.append([])
        copied = tuple(tensor.clone() for tensor in call.sample)  # A loader may reuse its buffer.
        self._runs[-1].append(call._replace(sample=copied))

    def calls(self) -> list[Call]:
        chosen = np.linspace(0, len(self._runs) - 1, min(len(self._runs), self._wanted)).round()
        return [call for index in chosen for call in self._runs[int(index)]]


class CallSampler:
    def __init__(self, models: Mapping[str, Model], counts: Mapping[str, int]) -> None:
        """Where the order of the calls matters throughout, it keeps the first ones."""
        has_state = any(model.states for model in models.values())
        has_integers = any(value.dtype.is_integer for model in models.values() for value in model.inputs)
        if has_state and (has_integers or len(models) > 1):  # A position must not jump, nor a method miss its turn.
            total = sum(counts.values())
            self._by_method = dict.fromkeys(models, _Runs(total, length=total))
        elif has_state:
            self._by_method = {name: _Runs(count, length=min(_RUN, count // 3)) for name, count in counts.items()}
        else:
            self._by_method = {name: _Runs(count, length=1) for name, count in counts.items()}

    def passing(self, calls: Iterable[Call]) -> Iterator[Call]:
        for call in calls:
            self._by_method[call.method].add(call)
            yield call

    def calls(self) -> list[Call]:
        return [call for runs in dict.fromkeys(self._by_method.values()) for call in runs.calls()]


@dataclass(frozen=True)
class SearchCalls:
    """Those that a search measures on. Some are held back from its choices, and must confirm them."""

    calls: Sequence[Call]
    held_back: range

    @classmethod
    def of(cls, calls: Sequence[Call], has_state: bool) -> "SearchCalls":
        count = len(calls)
        if has_state:  # In a stream, neighbours are much alike.
            return cls(calls, range(count - count // _HELD_BACK, count))
        return cls(calls, range(_HELD_BACK - 1, count, _HELD_BACK))

    @property
    def seen_numbers(self) -> list[int]:
        return [number for number in range(len(self.calls)) if number not in self.held_back]

    @property
    def seen(self) -> list[Call]:
        return [self.calls[number] for number in self.seen_numbers]
