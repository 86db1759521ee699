"""Keeping some of the calibration samples, from across all of them, to measure the result on."""

from collections.abc import Iterable, Iterator

import numpy as np

from tosac.ir.model import Model, Sample
from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph, Op

_MACS_PER_ELEMENT = 64  # about what is multiplied in the time that it takes to pass over one element
_WORK_OF_A_CALL = 20_000  # what an operator of any size costs the simulator
_RUN = 8  # samples in a row, for a state to settle
# The work that all the samples may take, and the least and the most of them.
_FOR_A_CHECK, _FOR_A_SEARCH = (3e7, 3, 32), (3e9, 64, 2048)


def work_of(op: Op) -> float:
    """In elements passed over."""
    terms = 0
    if traits(op).has_weights:
        terms = op.inputs[1].type.size // op.inputs[1].shape[0]
    elif traits(op).is_product:
        terms = op.inputs[0].shape[-1]
    return sum(value.type.size for value in op.outputs) * (1 + terms / _MACS_PER_ELEMENT)


def samples_to_keep(graph: Graph, for_a_search: bool) -> int:
    budget, least, most = _FOR_A_SEARCH if for_a_search else _FOR_A_CHECK
    work = sum(_WORK_OF_A_CALL + work_of(op) for op in graph.ops if op.kind != Kind.VIEW)
    work += sum(value.type.size for value in (*graph.inputs, *graph.outputs))
    return int(min(max(budget / (work or 1), least), most))


class Sampler:
    """Takes samples once, without knowing how many will come. The first is always kept."""

    def __init__(self, model: Model, graph: Graph, for_a_search: bool) -> None:
        self.count = samples_to_keep(graph, for_a_search)
        self._run = min(_RUN, self.count // 3) if model.states else 1
        if model.states and any(value.dtype.is_integer for value in graph.inputs):  # a position must not jump
            self._run = self.count
        self._runs: list[list[Sample]] = []
        self._stride = 1

    def passing(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for number, sample in enumerate(samples):
            run, place = divmod(number, self._run)
            if place == 0 and len(self._runs) == 2 * (self.count // self._run):
                self._runs, self._stride = self._runs[::2], 2 * self._stride
            if run % self._stride == 0:
                self._runs += [[]] if place == 0 else []
                self._runs[-1].append(tuple(tensor.clone() for tensor in sample))  # A loader may reuse its buffer.
            yield sample

    @property
    def samples(self) -> list[Sample]:
        chosen = np.linspace(0, len(self._runs) - 1, min(len(self._runs), self.count // self._run)).round()
        return [sample for index in chosen for sample in self._runs[int(index)]]
