"""Going through calibration samples a second time, whatever they came from."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from tosac.ir.model import Sample

_MOST_BYTES = 1 << 30  # a second pass sees only the samples that fit


class _Recording:
    """The first pass writes each sample to a file, as all of them together may not fit in memory."""

    def __init__(self, samples: Iterable[Sample], folder: str) -> None:
        self._fresh, self._folder, self._count, self._bytes = iter(samples), folder, 0, 0

    def __iter__(self) -> Iterator[Sample]:
        for number in itertools.count():
            file = f"{self._folder}/{number}"
            if number < self._count:
                yield torch.load(file, weights_only=True)
            elif (sample := next(self._fresh, None)) is None:
                return
            else:
                if self._bytes < _MOST_BYTES:
                    torch.save(tuple(tensor.clone() for tensor in sample), file)  # a view would save its whole batch
                    self._count, self._bytes = self._count + 1, self._bytes + sum(tensor.nbytes for tensor in sample)
                yield sample


@contextmanager
def recorded(samples: Iterable[Sample]) -> Iterator[Iterable[Sample]]:
    with tempfile.TemporaryDirectory(prefix="tosac-samples-") as folder:
        yield _Recording(samples, folder)
