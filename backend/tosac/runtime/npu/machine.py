"""All that one run of a command stream can read and change."""

from dataclasses import dataclass, field

from tosac.runtime.npu.memory import Area, NpuMemory
from tosac.runtime.npu.registers import Register, Registers, signed
from tosac.runtime.npu.stream import NpuVariant
from tosac_schemas.graph import Array


@dataclass
class Machine:
    npu: NpuVariant
    memory: NpuMemory
    registers: Registers = field(default_factory=Registers)
    # A U85 can pass a result straight to the next operations, and can keep its accumulators for the next one.
    chained: dict[int, Array] = field(default_factory=dict)
    accumulators: Array | None = None

    def address(self, register: int) -> int:
        """An offset or a stride."""
        return signed(self.registers[register], self.npu.address_bits)

    def buffer(self, region: Register, base: Register) -> Area:
        """Encoded weights or scales. The register after `base` has the length."""
        return Area(self.registers.field(region, 0, 3), self.address(base), (self.registers.field(base + 1, 0, 32),))

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """Height, width and depth, before any transpose."""
        registers = self.registers
        height, width = registers[Register.OFM_HEIGHT_M1] + 1, registers[Register.OFM_WIDTH_M1] + 1
        return height, width, registers[Register.OFM_DEPTH_M1] + 1

    @property
    def input_depth(self) -> int:
        return self.registers[Register.IFM_DEPTH_M1] + 1
