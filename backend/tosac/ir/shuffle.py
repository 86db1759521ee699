"""The algebra of reshapes and transposes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tosac_schemas.graph import Shape
from tosac_schemas.shapes import around

Digit = tuple[int, int]  # the size of a run of a result's index, and its stride in the source


def inverse_of(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Shuffle(NamedTuple):
    """The element order of `x.reshape(split).permute(perm)`, with as few axes as can express it."""

    split: Shape
    perm: Shape

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(shape: Shape, perm: Shape | None = None) -> Shuffle:
        return _from_digits(_digits(shape, perm or range(len(shape))))

    @property
    def moves(self) -> bool:
        """False for a plain reshape."""
        return len(self.split) > 1

    @property
    def shuffled(self) -> Shape:
        return tuple(self.split[axis] for axis in self.perm)

    def inverse(self) -> Shuffle:
        return Shuffle(self.shuffled, inverse_of(self.perm))

    def groups(self, shape: Shape) -> list[list[Digit]] | None:
        """For each axis of a result of this shape, its digits. None if an axis would cut through one."""
        pending = _digits(self.split, self.perm)[::-1]
        groups: list[list[Digit]] = []
        for wanted in shape:
            groups.append([])
            while wanted > 1:
                size, stride = pending.pop()
                taken = min(size, wanted)
                if max(size, wanted) % taken:
                    return None
                groups[-1].append((taken, stride * size // taken))
                if taken < size:
                    pending.append((size // taken, stride))
                wanted //= taken
        return groups

    def then(self, other: Shuffle) -> Shuffle | None:
        """One shuffle that does both, if there is one."""
        return _compose(self, other)


def _digits(shape: Shape, perm: Sequence[int]) -> list[Digit]:
    return [(shape[axis], math.prod(shape[axis + 1 :])) for axis in perm]


def _from_digits(digits: Sequence[Digit]) -> Shuffle:
    merged: list[Digit] = []
    for size, stride in digits:
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    order = sorted(range(len(merged)), key=lambda index: -merged[index][1])
    return Shuffle(tuple(merged[index][0] for index in order), inverse_of(order))


@functools.lru_cache(maxsize=4096)
def _compose(first: Shuffle, second: Shuffle) -> Shuffle | None:
    groups = first.groups(second.split)
    return None if groups is None else _from_digits([digit for axis in second.perm for digit in groups[axis]])


def swaps(split: Shape, perm: Shape) -> Iterator[Shape]:
    """Any permutation as shapes of four axes, whose middle two are to be swapped in turn."""
    waiting, placed = list(range(len(split))), 1
    for axis in perm:
        if index := waiting.index(axis):
            yield placed, *around([split[other] for other in waiting], index)
        placed *= split[waiting.pop(index)]
