"""A rough model of a convolution's cycles, good enough to rank its equivalent forms. Vela has the last word."""

import math
from dataclasses import dataclass

from tosac_schemas.graph import Shape

_START = 100  # cycles to set up any operator


@dataclass(frozen=True)
class Npu:
    family: str
    macs: int
    weights_in_sram: bool
    # To save SRAM Vela streams rows from one layer to the next, which a reshape or a concatenation interrupts.
    must_stream: bool = False

    @property
    def is_u85(self) -> bool:
        return self.family == "u85"

    @property
    def weight_bytes_per_cycle(self) -> float:
        return 8.0 if self.weights_in_sram else {"u55": 1.0}.get(self.family, 3.75)

    @property
    def cycles_per_result(self) -> float:
        return max(64 / self.macs, 1 / 16)

    def multiplying(self, pixels: int, outputs: int, kernel: Shape, inputs: int) -> float:
        """Results come 8 channels at a time, from either 4 taps of 8 channels or 1 tap of 32."""
        heights, widths = ([min(taps - start, 8) for start in range(0, taps, 8)] for taps in kernel)
        pieces = [height * width for height in heights for width in widths]
        by_taps = sum(math.ceil(taps / 4) for taps in pieces) * math.ceil(inputs / 8)
        steps = min(by_taps, sum(pieces) * math.ceil(inputs / 32))
        return pixels * math.ceil(outputs / 8) * 8 * steps * 32 / self.macs

    def convolving(self, pixels: int, outputs: int, kernel: Shape, inputs: int, weight_bytes: int) -> float:
        """The multipliers, the output stage and the weight stream work side by side, and the slowest sets the pace."""
        writing = pixels * math.ceil(outputs / 8) * 8 * self.cycles_per_result
        reading = (weight_bytes + 10 * outputs) / self.weight_bytes_per_cycle
        return _START + max(self.multiplying(pixels, outputs, kernel, inputs), writing, reading)
