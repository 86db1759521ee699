"""Comparing a partition's command streams with its TOSA graph, bit for bit."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tosac.runtime.npu import FunctionalModel, StreamError
from tosac.runtime.runners import Runner, stored_streams
from tosac.runtime.simulator import Unpredictable
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType, TensorType
from tosac_schemas.manifest import Partition

Trial = tuple[Sequence[Array], Sequence[Array]]  # inputs, and the outputs that they must give


class Comparison(NamedTuple):
    symptom: str | None  # what is wrong, as a clause about the stream
    outputs: Sequence[Array]  # the stream's, or the expected ones if it gave none


class Streams:
    """Those of the payload and of the `.vela.tflite`, which are usually one and the same."""

    def __init__(self, files: Mapping[str, bytes], fast_scratch_bytes: int) -> None:
        self._files, self._fast_scratch_bytes = files, fast_scratch_bytes
        self._models: list[FunctionalModel] = []

    @classmethod
    def of(cls, partition: Partition, files: Mapping[str, bytes]) -> "Streams":
        by_kind = {kind: files[name] for kind, name in partition.files.items()}
        return cls(by_kind, partition.estimate.fast_scratch_bytes if partition.estimate else 0)

    def compare(self, trial: Trial) -> Comparison:
        inputs, expected = trial
        try:
            streams = () if self._models else stored_streams(self._files, self._fast_scratch_bytes)
            self._models += [FunctionalModel(raw) for raw in streams]
            runs = [model(inputs) for model in self._models]
        except TosacError as error:
            reason = error.reason if isinstance(error, StreamError) else str(error).rstrip(".")
            return Comparison(f"cannot run ({reason})", expected)
        for run in runs:
            if [(x.size, x.itemsize) for x in run] != [(x.size, x.itemsize) for x in expected]:
                return Comparison("has other outputs than the graph", expected)
            pairs = [(got.reshape(right.shape), right) for got, right in zip(run, expected, strict=True)]
            if steps := max(int(np.abs(got.astype(np.int64) - right.view(got.dtype)).max()) for got, right in pairs):
                symptom = f"is up to {steps} step{'s' * (steps > 1)} from the right result"
                return Comparison(symptom, [got.astype(right.dtype) for got, right in pairs])
        return Comparison(None, expected)


def trials(types: Sequence[TensorType], simulate: Runner, real: Trial | None) -> Iterator[Trial]:
    """The real sample, or a likeness of one, and then one that covers each input's whole range."""
    rng = np.random.default_rng(0)
    likely = real[0] if real else [_likely(type, rng) for type in types]
    with contextlib.suppress(Unpredictable):
        yield real or (likely, simulate(likely))
    # An integer that is not quantized may be an index, and then most of its range is forbidden.
    for keeps_plain in (False, True):
        inputs = [
            x if type.dtype.bits > 16 or (keeps_plain and not type.quant) else _whole_range(type, rng)
            for type, x in zip(types, likely, strict=True)
        ]
        with contextlib.suppress(Unpredictable):
            yield inputs, simulate(inputs)
            return


def _likely(type: TensorType, rng: np.random.Generator) -> Array:
    if type.quant is None:
        return np.zeros(type.shape, type.dtype.numpy)
    values = rng.normal(type.quant.zero_point, 2**type.dtype.bits / 8, type.shape)
    return np.asarray(np.clip(values, *type.dtype.limits), type.dtype.numpy)


def _whole_range(type: TensorType, rng: np.random.Generator) -> Array:
    """Evenly spaced and shuffled, so that even a small tensor holds both extremes."""
    least, greatest = (0, 1) if type.dtype is DType.BOOL else type.dtype.limits
    levels = np.rint(np.linspace(least, greatest, type.size))
    return rng.permutation(levels).astype(type.dtype.numpy).reshape(type.shape)
