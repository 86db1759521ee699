"""The order in which several methods' samples are run, so that each sees the state that it will meet in use."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from tosac.ir.model import Sample
from tosac_schemas.errors import in_method


class Call(NamedTuple):
    method: str
    sample: Sample
    starts_anew: bool  # The state is reset before it.


class Schedule:
    """Each method's samples are spread evenly: 2 prompts and 6 steps are a prompt and 3 steps, twice.

    The first method opens a new stream if it is the rarer one, or if a state holds integers. That may be a position,
    which would otherwise run off the end of its cache.
    """

    def __init__(self, samples: Mapping[str, Iterable[Sample]], state_dtypes: Iterable[str]) -> None:
        """`samples` are read here to count them, and again in each pass over the schedule."""
        self._samples, self._counts = samples, dict[str, int]()
        for name, each in samples.items():
            with in_method(name):
                self._counts[name] = sum(1 for _ in each)
        self._has_position = any(name.startswith(("int", "uint")) for name in state_dtypes)

    def __iter__(self) -> Iterator[Call]:
        return (call for _, call in heapq.merge(*map(self._timed, self._samples), key=lambda pair: pair[0]))

    def _timed(self, name: str) -> Iterator[tuple[Fraction, Call]]:
        count, may_open = self._counts[name], len(self._samples) > 1 and name == next(iter(self._samples))
        opens = may_open and (self._has_position or count < max(self._counts.values()))
        for number, sample in enumerate(self._samples[name]):
            yield Fraction(number, count), Call(name, sample, opens)
