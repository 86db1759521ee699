"""Finding data that lies beyond the range which a port was calibrated for."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from tosac.ir.arrays import as_pairs
from tosac.ir.signature import InputSignature
from tosac.ir.structure import output_names
from tosac.quantize.noise import Noise
from tosac.runtime.ports import decode
from tosac.verify.verification import Clipping
from tosac_schemas.manifest import Manifest, Port

_HARMFUL_DB = 25.0  # Calibration itself clips a few outliers, which leaves more than this.


class _PortRange:
    def __init__(self, name: str, port: Port) -> None:
        self._name = name
        self._low, self._high = (decode(np.full(port.shape, end, port.dtype.numpy), port) for end in port.dtype.limits)
        self._noise = Noise()
        self._clipped = 0
        self._least = math.inf
        self._greatest = -math.inf

    def add(self, tensor: Tensor) -> None:
        values = as_pairs(tensor).float()
        if values.shape != self._low.shape:
            return
        values = values.nan_to_num(0, 0, 0)  # An infinity is a mask, and is meant to saturate.
        kept = values.clamp(self._low, self._high)
        self._noise.add(values, kept)
        self._clipped += int((kept != values).sum())
        self._least = min(self._least, float(values.min()))
        self._greatest = max(self._greatest, float(values.max()))

    def finding(self) -> Clipping | None:
        if not self._clipped or self._noise.db >= _HARMFUL_DB:
            return None
        calibrated = float(self._low.min()), float(self._high.max())
        return Clipping(self._name, self._clipped / self._noise.count, calibrated, (self._least, self._greatest))


class ClippingWatch:
    """Over those of the model's own inputs and outputs that are a partition's quantized ports."""

    def __init__(self, manifest: Manifest) -> None:
        program = manifest.program
        by_slot: dict[int, Port] = {}
        for step in program.steps:
            if step.partition is not None:
                partition = manifest.partitions[step.partition]
                by_slot |= zip((*step.inputs, *step.outputs), (*partition.inputs, *partition.outputs), strict=True)
        names = [tensor.name for tensor in InputSignature.from_json(program.signature).tensors]
        named_slots = [*enumerate(names), *zip(program.outputs, output_names(program.output_structure), strict=False)]
        self._ranges: dict[int, _PortRange] = {}  # by the position among the inputs and then the outputs
        for position, (slot, name) in enumerate(named_slots):
            if slot in by_slot and by_slot[slot].is_quantized:
                self._ranges[position] = _PortRange(name, by_slot[slot])

    def add(self, sample: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        tensors = (*sample, *expected)
        for position, port in self._ranges.items():
            port.add(tensors[position])

    def findings(self) -> Iterator[Clipping]:
        return filter(None, (port.finding() for port in self._ranges.values()))
