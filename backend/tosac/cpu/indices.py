"""Positions in a tensor, as sums of loop counters. Keeping them so spares the loops nearly every division."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Term(NamedTuple):
    text: str  # C for a number from 0 to `size` - 1
    size: int
    factor: int


@dataclass(frozen=True)
class Index:
    terms: tuple[Term, ...] = ()
    offset: int = 0

    @classmethod
    def below(cls, count: int, text: str) -> "Index":
        return cls((Term(text, count, 1),) if count > 1 else ())

    @property
    def greatest(self) -> int:
        return self.offset + sum((term.size - 1) * term.factor for term in self.terms)

    def __add__(self, other: "Index | int") -> "Index":
        other = other if isinstance(other, Index) else Index((), other)
        return Index((*self.terms, *other.terms), self.offset + other.offset)

    def __mul__(self, factor: int) -> "Index":
        terms = (term._replace(factor=term.factor * factor) for term in self.terms if factor)
        return Index(tuple(terms), self.offset * factor)

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        whole = (term._replace(factor=term.factor // divisor) for term in self.terms if term.factor % divisor == 0)
        quotient = Index(tuple(whole), self.offset // divisor)
        rest = Index(tuple(term for term in self.terms if term.factor % divisor), self.offset % divisor)
        if rest.greatest < divisor:
            return quotient, rest
        carry = Index.below(rest.greatest // divisor + 1, f"(({rest}) / {divisor})")
        return quotient + carry, Index.below(divisor, f"(({rest}) % {divisor})")

    def __str__(self) -> str:
        parts = [term.text if term.factor == 1 else f"{term.text} * {term.factor}" for term in self.terms]
        return " + ".join([*parts, str(self.offset)] if self.offset or not parts else parts)

    def digits(self, shape: Sequence[int]) -> list["Index"]:
        """The position along each axis."""
        found, rest = list[Index](), self
        for size in reversed(shape[1:]):
            rest, digit = divmod(rest, size)
            found.append(digit)
        return [rest, *reversed(found)] if shape else []

    def with_strides(self, shape: Sequence[int], strides: Sequence[int]) -> "Index":
        """Where this element of `shape` lies, if its axes have those strides."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if size > 1 and axes and axes[-1][1] == size * stride:
                axes[-1] = axes[-1][0] * size, stride
            elif size > 1:
                axes.append((size, stride))
        digits = self.digits([size for size, _ in axes])
        return sum((digit * stride for digit, (_, stride) in zip(digits, axes, strict=True)), Index())


def flat(digits: Sequence[Index], shape: Sequence[int]) -> Index:
    index = Index()
    for digit, size in zip(digits, shape, strict=True):
        index = index * size + digit
    return index


def strides_of(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return strides
