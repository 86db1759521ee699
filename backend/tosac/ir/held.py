"""How the CPU holds the tensors that no NPU has a type for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tosac.ir.builder import Builder
from tosac.ir.expr import Expr, concat
from tosac.ir.host import HostCall


@dataclass(frozen=True)
class Complex:
    real: Expr
    imaginary: Expr

    def map(self, function: Callable[[Expr], Expr]) -> "Complex":
        return Complex(function(self.real), function(self.imaginary))

    def as_real(self) -> Expr:
        """As `torch.view_as_real`."""
        return concat([part.reshape(*part.shape, 1) for part in (self.real, self.imaginary)], -1)

    @classmethod
    def of_pairs(cls, pairs: Expr) -> "Complex":
        return cls(*(part.reshape(*pairs.shape[:-1]) for part in pairs.split(-1, 2)))


@dataclass(frozen=True)
class Rows:
    """A tensor whose first axis has a length that depends on the data. What lies past `count` means nothing."""

    padded: Expr
    count: Expr
    dtype: torch.dtype

    def mask(self) -> Expr:
        """Of the rows that count."""
        return self.count.constant(range(self.padded.shape[0])) < self.count

    def filled(self, value: float) -> Expr:
        return self.mask().along(0, self.padded.rank).where(self.padded, self.padded.constant(value))


Held = Expr | Complex | Rows
# Builds a host call from mid operators, or raises `Unsupported`. None stands for a result that it cannot give.
CpuImporter = Callable[[Builder, HostCall, Sequence[Held]], Sequence[Held | None]]
