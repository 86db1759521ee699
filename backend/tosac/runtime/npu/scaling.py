"""Multiplying by a fixed-point number, in each of the NPUs' ways to round."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tosac.runtime.npu.errors import expect_known
from tosac.runtime.npu.machine import Machine
from tosac.runtime.npu.registers import Register
from tosac_schemas.graph import Array


class NpuRounding(Enum):
    DOUBLE = auto()
    HALF_UP = auto()
    HALF_AWAY = auto()
    TOWARD_ZERO = auto()
    DOWN = auto()


_U55_ROUNDINGS = {0: NpuRounding.DOUBLE, 1: NpuRounding.TOWARD_ZERO, 2: NpuRounding.HALF_UP}
_U85_ROUNDINGS = {0: NpuRounding.DOUBLE, 1: NpuRounding.HALF_UP, 3: NpuRounding.HALF_AWAY, 4: NpuRounding.TOWARD_ZERO}
_U85_ROUNDINGS[5] = NpuRounding.DOWN


class NpuScale(NamedTuple):
    """Double rounding rounds first at bit `31 - headroom`, as if the values had been shifted left by `headroom`."""

    multiplier: int | Array
    shift: int | Array
    rounding: NpuRounding
    headroom: int = 0

    def __call__(self, values: Array) -> Array:
        shift = np.asarray(self.shift, np.int64)
        if not shift.any() and np.all(self.multiplier == 1):
            return values
        largest = max(int(values.max()), -int(values.min())) * int(np.max(self.multiplier))
        if largest >= 2**62 or shift.max() > 62:
            values, shift = values.astype(object), shift.astype(object)
        products = values * self.multiplier
        half = (1 << shift) >> 1
        match self.rounding:
            case NpuRounding.DOUBLE if np.any(twice := shift > 31 - self.headroom):
                nudge = twice * (2**30 >> self.headroom)
                products = products + np.where(values < 0, half - nudge, half + nudge)
            case NpuRounding.DOUBLE | NpuRounding.HALF_UP:
                products = products + half
            case NpuRounding.HALF_AWAY:
                products = products + (half - ((values < 0) & (shift > 0)))
            case NpuRounding.TOWARD_ZERO:
                products = products + (values < 0) * ((1 << shift) - 1)
        scaled = products >> shift
        return np.asarray(scaled.clip(-(2**62), 2**62) if scaled.dtype == object else scaled, np.int64)


def u55_rounding(machine: Machine, precision: Register) -> NpuRounding:
    return _rounding(_U55_ROUNDINGS, machine.registers.field(precision, 14, 2))


def scale_in(machine: Machine, register: Register) -> NpuScale:
    registers = machine.registers
    shift = registers.field(register, 32, 6)
    if not machine.npu.is_u85:
        precision = Register.OFM_PRECISION if register is Register.OFM_SCALE else Register.IFM_PRECISION
        return NpuScale(registers.field(register, 0, 32), shift, u55_rounding(machine, precision))
    rounding = _rounding(_U85_ROUNDINGS, registers.field(register, 45, 3))
    return NpuScale(registers.field(register, 0, 31), shift, rounding, registers.field(register, 38, 5))


def _rounding(roundings: dict[int, NpuRounding], code: int) -> NpuRounding:
    expect_known(code in roundings, f"the rounding mode {code}")
    return roundings[code]
