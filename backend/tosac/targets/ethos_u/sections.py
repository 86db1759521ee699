"""Cutting a command stream's constants into sections that may lie anywhere.

No operand crosses a cut. A plain copy by the DMA may, since it can be made in pieces: Vela fetches a layer's scales and
weights in one copy, and only the weights are the same in two methods.
"""

import bisect
import itertools

from tosac.runtime.npu import FunctionalModel
from tosac.runtime.npu.dma import is_indexed
from tosac.runtime.npu.machine import Machine
from tosac.runtime.npu.memory import CONSTANTS, Area
from tosac.runtime.npu.registers import Register, Registers
from tosac.runtime.npu.stream import Command, Operation
from tosac.runtime.npu.weight_order import WeightOrder
from tosac.runtime.npu.weights import weight_areas
from tosac_serializer.ethos_u import VelaRaw

ALIGNMENT = 16
Extent = tuple[int, int]


def is_plain_copy(registers: Registers) -> bool:
    """Of one run of bytes, from the constants to ordinary memory."""
    source, destination = Register.DMA_SOURCE_REGION, Register.DMA_DESTINATION_REGION
    return registers[source] == CONSTANTS and not registers.field(destination, 8, 8)


def section_starts(raw: VelaRaw) -> list[int]:
    """In order, from 0. Raises `StreamError`."""
    touched, operands, cuts = list[Area](), list[Extent](), {0}
    copies: list[tuple[Area, Area]] = []
    for command, machine in FunctionalModel(raw).steps(touched.append):
        constants = [area for area in touched if area.region == CONSTANTS]
        if command.operation is Operation.DMA and is_plain_copy(machine.registers):
            copies.append((touched[0], touched[1]))
            cuts.update(constants[0].extent)
        elif command.operation is Operation.DMA:
            operands += _gathered_from(machine) + _spanning(constants)
        else:
            operands += [area.extent for area in constants if len(area.shape) == 1]
            operands += _spanning([area for area in constants if len(area.shape) > 1])  # They hang on one address.
            cuts.update(end for area in _weights(command, machine) for end in _before_copying(area, copies))
        touched.clear()
    cuts.update(first - first % ALIGNMENT for first, _ in operands)
    cuts.difference_update(_within(sorted(cuts), operands))
    return sorted(cut for cut in cuts if cut % ALIGNMENT == 0 and cut < max(len(raw.weights), 1))


def _spanning(areas: list[Area]) -> list[Extent]:
    ends = [end for area in areas for end in area.extent]
    return [(min(ends), max(ends))] if ends else []


def _gathered_from(machine: Machine) -> list[Extent]:
    """All that any index can reach, where the run has read only some rows."""
    registers = machine.registers
    if not is_indexed(machine) or registers.field(Register.DMA_SOURCE_REGION, 0, 3) != CONSTANTS:
        return []
    planes = registers[Register.DMA_SIZE1] if registers.field(Register.DMA_SOURCE_REGION, 9, 2) == 2 else 1
    gathers = registers.field(Register.DMA_SOURCE_REGION, 11)
    rows = registers.field(Register.DMA_INDEX_MAX, 0, 32) + 1 if gathers else registers[Register.DMA_SIZE0]
    strides = machine.address(Register.DMA_SOURCE_STRIDE0 + 1), machine.address(Register.DMA_SOURCE_STRIDE0), 1
    shape = planes, rows, machine.address(Register.DMA_LENGTH)
    return [Area(CONSTANTS, machine.address(Register.DMA_SOURCE), shape, strides).extent]


def _weights(command: Command, machine: Machine) -> list[Area]:
    is_depthwise = command.operation is Operation.DEPTHWISE
    has_weights = is_depthwise or (command.operation is Operation.CONVOLUTION and not command.mode & 1)
    return weight_areas(machine, WeightOrder.of(machine, is_depthwise)) if has_weights else []


def _before_copying(area: Area, copies: list[tuple[Area, Area]]) -> tuple[int, ...]:
    """Where in the constants it begins and ends."""
    if area.region == CONSTANTS:
        return area.extent
    for source, destination in reversed(copies):
        first, end = destination.extent
        if destination.region == area.region and first <= area.offset < end:
            return tuple(place - first + source.offset for place in area.extent)
    return ()


def _within(cuts: list[int], extents: list[Extent]) -> set[int]:
    spans = (cuts[bisect.bisect_right(cuts, first) : bisect.bisect_left(cuts, end)] for first, end in set(extents))
    return set(itertools.chain.from_iterable(spans))
