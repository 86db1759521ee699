"""Going through calibration samples a second time, whatever they came from."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tosac.ir.model import Sample
from tosac.runtime.disk import in_temporary_files, temporary_folder
from tosac_schemas.errors import TosacError

_MOST_BYTES = 1 << 30


class _SavedSamples:
    """The first pass writes each sample to a file, as all of them together may not fit in memory."""

    def __init__(self, samples: Iterable[Sample], folder: str) -> None:
        self._fresh = iter(samples)
        self._folder = folder
        self._count = 0
        self._bytes = 0
        self._is_complete = True

    def __iter__(self) -> Iterator[Sample]:
        if not self._is_complete:
            raise TosacError(
                "The data must be read a second time, and there is more of it than the 1 GiB that is kept for that. "
                "Give fewer samples, or calibrate with a list, a Dataset or a folder in place of a generator."
            )
        for number in itertools.count():
            file = Path(self._folder, str(number))
            if number < self._count:
                yield torch.load(file, weights_only=True)
            elif (sample := next(self._fresh, None)) is None:
                return
            else:
                if self._bytes < _MOST_BYTES:
                    saved = io.BytesIO()  # PyTorch's own writer does not say why it fails
                    torch.save(tuple(tensor.clone() for tensor in sample), saved)  # a view would save its whole batch
                    with in_temporary_files():
                        file.write_bytes(saved.getbuffer())
                    self._count += 1
                    self._bytes += sum(tensor.nbytes for tensor in sample)
                else:
                    self._is_complete = False
                yield sample


@contextmanager
def recorded(samples: Iterable[Sample]) -> Iterator[Iterable[Sample]]:
    with temporary_folder("samples") as folder:
        yield _SavedSamples(samples, folder)
