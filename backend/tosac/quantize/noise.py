"""Signal to noise, summed over samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

EXACT_DB = 200.0  # stands for infinity, which JSON lacks


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    return min(max(10 * math.log10(max(signal / noise, 1e-20)), -EXACT_DB), EXACT_DB)


def energy(tensor: Tensor) -> float:
    """Of the finite elements. Masks hold infinities, which are neither signal nor noise."""
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64)) ** 2


@dataclass
class Noise:
    signal: float = 0.0
    noise: float = 0.0
    count: int = 0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Indices and truth values are right or wrong, so for them 20 dB means that one in a hundred differs."""
        self.count += expected.numel()
        if expected.shape != actual.shape:  # a size that depends on the data
            whole = max(energy(expected.double()), 1.0)
            self.signal, self.noise = self.signal + whole, self.noise + whole
        elif expected.dtype in (torch.int64, torch.bool):
            self.signal += expected.numel()
            self.noise += int((expected != actual).sum())
        else:
            if expected.is_complex():
                expected, actual = (torch.view_as_real(each.resolve_conj()) for each in (expected, actual))
            wanted, got = expected.float(), actual.float()
            self.signal += energy(wanted)
            self.noise += energy(got - wanted) if (got.isfinite() | ~wanted.isfinite()).all() else math.inf

    @property
    def db(self) -> float:
        return decibels(self.signal, self.noise)
