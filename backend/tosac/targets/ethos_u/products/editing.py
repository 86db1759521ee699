"""Pointing the convolutions of Vela's command stream away from their stand-ins, at the weights that the NPU packs."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tosac.runtime.npu import StreamError
from tosac.runtime.npu.dma import transfer
from tosac.runtime.npu.hazards import edited
from tosac.runtime.npu.machine import Machine
from tosac.runtime.npu.memory import ARENA, CONSTANTS, FAST_SCRATCH, NpuMemory
from tosac.runtime.npu.registers import Register, Registers
from tosac.runtime.npu.stream import (
    Operation,
    Wait,
    as_bytes,
    read_commands,
    read_container,
    read_instructions,
    setting,
)
from tosac.runtime.npu.weights import Encoded, WeightStore
from tosac.targets.ethos_u.products.layout import CHANNELS, KERNELS, Cores, Layout, read_mark
from tosac.targets.ethos_u.sections import ALIGNMENT, is_plain_copy
from tosac_schemas.errors import Unsupported, WrongResult, require
from tosac_serializer.ethos_u import VelaRaw

_IFM_REGION, _IFM_STRIDE_X, _IFM_STRIDE_Y = 0x10F, Register.IFM_BASE0 + 4, Register.IFM_BASE0 + 5
_WEIGHT_BASES = (Register.WEIGHT_BASE, Register.WEIGHT1_BASE)  # The register after each has the length.


class Edited(NamedTuple):
    command_stream: bytes
    fetched_bytes: Mapping[int, int]  # of packed weights, by region, which Vela's estimate knows nothing of


class _Site(NamedTuple):
    """An operation with stand-in weights. Vela may cut a convolution into several, with some columns each."""

    layout: Layout
    columns: range
    region: int
    address: int  # of its input
    passes: int  # over its weights

    def groups_of(self, core: int) -> range:
        count, group = self.layout.cores
        first = self.columns.start // (count * group)
        return range(first, first - (-len(self.columns[core::count]) // group))


def reading_packed_weights(raw: VelaRaw, convolutions: Sequence[Layout]) -> Edited:
    """Raises `Unsupported` if Vela has not compiled them in the form that the packing is for."""
    sites = _sites(raw)
    found, wanted = Counter[Layout](), Counter[Layout]()
    fetched = Counter[int]()
    for site in sites.values():
        found[site.layout] += len(site.columns)
        fetched[site.region] += site.passes * len(site.columns) * site.layout.terms
    for layout in convolutions:
        wanted[layout] += layout.columns
    require(found == wanted, "Vela has changed the shape of a convolution")
    words = list(_edited(read_container(raw.command_stream)[1], sites))
    try:
        return Edited(edited(raw.command_stream, as_bytes(words)), fetched)
    except WrongResult:
        raise Unsupported("the edited command stream would have a hazard") from None


def _sites(raw: VelaRaw) -> dict[int, _Site]:
    """By the operation's number."""
    npu, commands = read_container(raw.command_stream)
    machine = Machine(npu, NpuMemory(raw.weights, {ARENA: raw.scratch_bytes, FAST_SCRATCH: raw.fast_scratch_bytes}))
    suspects: dict[int, tuple[Encoded, Machine]] = {}
    for number, command in enumerate(read_commands(commands, npu)):
        machine.registers.update(command.settings)
        if command.operation is Operation.DMA and is_plain_copy(machine.registers):
            transfer(machine)
        elif command.operation is Operation.CONVOLUTION and machine.input_depth == CHANNELS:
            with contextlib.suppress(StreamError):  # Then it is none of ours, and the count shows if one is missing.
                encoded = Encoded.of(machine, depthwise=False)
                if encoded.order.kernel.taps in KERNELS:
                    suspects[number] = encoded, Machine(npu, machine.memory, Registers(machine.registers))
    store = WeightStore()
    store.decode(encoded for encoded, _ in suspects.values())
    sites = {}
    for number, (encoded, state) in suspects.items():
        if mark := read_mark(store.weights_of(encoded).values[0]):
            sites[number] = _site(state, encoded, *mark)
    return sites


def _site(machine: Machine, encoded: Encoded, first: int, columns: int) -> _Site:
    registers, order = machine.registers, encoded.order
    height, rows, count = machine.output_shape
    layout = Layout(Cores.of(machine.npu.macs), order.kernel.taps, rows, columns)
    region, address = registers.field(_IFM_REGION, 0, 3), machine.address(Register.IFM_BASE0)
    turn = layout.cores.number * layout.cores.group
    has_whole_groups = first % turn == 0 and (order.output_block % turn == 0 or order.output_block >= count)
    require(has_whole_groups and not order.part_kernel, "Vela has chosen another order for the weights")
    is_in_bricks = registers.field(Register.IFM_PRECISION, 6, 2)
    has_our_strides = registers[_IFM_STRIDE_X] == CHANNELS and registers[_IFM_STRIDE_Y] == rows * layout.line
    is_in_place = height == 1 and region != CONSTANTS and address % ALIGNMENT == 0
    require(is_in_place and has_our_strides and not is_in_bricks, "Vela has rearranged a convolution's input")
    passes = -(-rows // (registers[Register.OFM_BLOCK_WIDTH_M1] + 1))
    return _Site(layout, range(first, first + count), region, address, passes)


def _edited(commands: bytes, sites: Mapping[int, _Site]) -> Iterator[int]:
    """Vela sets a register only when its value changes, so those that are borrowed get theirs back."""
    meant, number = Registers(), 0
    for instruction in read_instructions(commands):
        if not instruction.is_operation:
            meant[instruction.code] = instruction.value
            yield from instruction.words
            continue
        (word,) = instruction.words
        if number in sites:
            yield from _with_packed_weights(word, sites[number], meant)
        else:
            yield word
        number += 1


def _with_packed_weights(operation: int, site: _Site, meant: Registers) -> Iterator[int]:
    """Vela does not know that it reads them, so nothing else may run beside it."""
    layout = site.layout
    weights: dict[int, int] = {Register.WEIGHT_REGION: site.region}
    copies = []
    for core, base in enumerate(_WEIGHT_BASES[: layout.cores.number]):
        groups = site.groups_of(core)
        if not groups:
            continue
        opening, start, stop, end = (
            site.address + layout.start_of(core, group) for group in (0, groups.start, groups.stop, layout.groups)
        )
        weights |= {base: start, base + 1: stop - start + ALIGNMENT}
        # Where only some of the groups are read, the end is put over the next one's opening, and later taken back.
        copies += [(source, place) for source, place in ((opening, start), (end, stop)) if source != place]
    borrowed = set(weights)
    yield from (Wait.KERNEL, Wait.DMA)
    for source, destination in copies:
        copy: dict[int, int] = {
            Register.DMA_SOURCE_REGION: site.region,
            Register.DMA_DESTINATION_REGION: site.region,
            Register.DMA_SOURCE: source,
            Register.DMA_DESTINATION: destination,
            Register.DMA_LENGTH: ALIGNMENT,
        }
        borrowed.update(copy)
        yield from (*_settings(copy), Operation.DMA, Wait.DMA)
    yield from (*_settings(weights), operation, Wait.KERNEL)
    yield from _settings({register: meant[register] for register in sorted(borrowed) if register in meant})


def _settings(values: Mapping[int, int]) -> Iterator[int]:
    for register, value in values.items():
        yield from setting(register, value)
