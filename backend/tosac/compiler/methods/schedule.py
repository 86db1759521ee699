"""The order in which several methods' samples are run, so that each sees the state that it will meet in use."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from tosac.ir.model import Sample


class Call(NamedTuple):
    method: str
    sample: Sample
    starts_anew: bool  # The state is reset before it.


def interleaved(
    samples: Mapping[str, Iterable[Sample]], counts: Mapping[str, int], has_position: bool
) -> Iterator[Call]:
    """Each method's samples are spread evenly: 2 prompts and 6 steps are a prompt and 3 steps, twice.

    The first method opens a new stream if it is the rarer one, or if the state has a position, which would otherwise
    run off the end of its cache.
    """
    first = next(iter(samples))
    opens = len(samples) > 1 and (has_position or counts[first] < max(counts.values()))

    def timed(name: str) -> Iterator[tuple[Fraction, Call]]:
        for number, sample in enumerate(samples[name]):
            yield Fraction(number, counts[name]), Call(name, sample, opens and name == first)

    return (call for _, call in heapq.merge(*map(timed, samples), key=lambda pair: pair[0]))
