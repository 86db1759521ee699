"""Moving the addresses in command streams, so that several share one block of constants, one arena or their states."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tosac.runtime.npu import StreamError
from tosac.runtime.npu.hazards import edited
from tosac.runtime.npu.memory import ARENA, CONSTANTS
from tosac.runtime.npu.registers import Register, Registers
from tosac.runtime.npu.stream import Operation, Wait, as_bytes, read_container, read_instructions, setting
from tosac.targets.ethos_u.sections import ALIGNMENT, is_plain_copy, section_starts
from tosac_schemas.errors import TosacError
from tosac_serializer.ethos_u import VelaPort, VelaRaw

_WORTH_SHARING = 128  # Sharing a section can take up to 56 bytes of commands.
_IFM_REGION, _IFM2_REGION, _OFM_REGION = 0x10F, 0x18F, 0x11F
_COPY = (Register.DMA_SOURCE, Register.DMA_DESTINATION, Register.DMA_LENGTH)


def over_one_block(raws: Sequence[VelaRaw]) -> list[VelaRaw]:
    """The first stream stays as it is."""
    block, known, streams = bytearray(), dict[bytes, int](), list[bytes]()
    try:
        for raw in raws:
            starts, places = section_starts(raw), list[int]()
            sections = [raw.weights[first:end] for first, end in itertools.pairwise([*starts, len(raw.weights)])]
            for section in sections:
                places.append(known.get(section, len(block)))
                block += b"" if section in known else section + bytes(-len(section) % ALIGNMENT)
            known |= {each: place for each, place in zip(sections, places, strict=True) if len(each) >= _WORTH_SHARING}
            streams.append(_Mover(starts, places).moved(raw.command_stream) if starts != places else raw.command_stream)
    except StreamError as error:
        raise TosacError(
            f"The methods cannot share their weights, as tosac cannot follow a command stream: {error.reason}. "
            "Leave out any Vela flags, or compile each method by itself."
        ) from None
    weights = bytes(block)
    return [replace(raw, command_stream=stream, weights=weights) for raw, stream in zip(raws, streams, strict=True)]


def in_one_arena(raws: Sequence[VelaRaw], scratch_starts: Sequence[int]) -> list[VelaRaw]:
    """With the same constants, scratch and fast scratch for all. Each stream works from its own start in that scratch.

    Only streams whose constants are equal throughout share them.
    """
    block = bytearray()
    places: dict[bytes, int] = {}
    for raw in raws:
        if raw.weights not in places:
            places[raw.weights] = len(block)
            block += raw.weights + bytes(-len(raw.weights) % ALIGNMENT)
    weights = bytes(block)
    scratch_bytes = max(start + raw.scratch_bytes for raw, start in zip(raws, scratch_starts, strict=True))
    fast_scratch_bytes = max(raw.fast_scratch_bytes for raw in raws)
    moved = []
    for raw, start in zip(raws, scratch_starts, strict=True):
        stream = raw.command_stream
        if places[raw.weights] or start:
            stream = _Mover([0], [places[raw.weights]], start).moved(stream)
        inputs = _shifted(raw.inputs, start)
        outputs = _shifted(raw.outputs, start)
        moved.append(VelaRaw(stream, weights, scratch_bytes, fast_scratch_bytes, inputs, outputs))
    return moved


def with_shifted_operands(
    stream: bytes, shifts: Sequence[Mapping[int, int]], dropped: Collection[int], fenced: Collection[int]
) -> bytes:
    """`shifts` has, for each operation, how far each address that it uses moves, by register.

    Everything before a `fenced` operation ends first. A `dropped` one is only such a fence, since the waits and the
    block dependency after it counted on it.
    """
    npu, commands = read_container(stream)
    addresses = _addresses(npu.is_u85)
    meant = Registers()
    written: dict[int, int] = {}
    held_back: dict[int, int] = {}  # what Vela has set since the last operation
    result: list[int] = []
    numbers = itertools.count()
    for instruction in read_instructions(commands):
        code, value, words = instruction
        if code in addresses:
            meant[code] = held_back[code] = value
        elif instruction.is_operation:
            number = next(numbers)
            moved = {register: meant[register] + shift for register, shift in shifts[number].items()}
            result += _settings(held_back | moved, written)
            held_back.clear()
            if number in fenced or number in dropped:
                result += Wait.KERNEL, Wait.DMA
            if number not in dropped:
                result += words
        else:
            result += words
    return edited(stream, as_bytes(result))


def _settings(wanted: Mapping[int, int], written: dict[int, int]) -> Iterator[int]:
    """The commands for those wide registers that do not hold their values yet. It notes them in `written`."""
    for register, value in sorted(wanted.items()):
        if written.get(register) != value:
            written[register] = value
            yield from setting(register, value)


def _shifted(ports: Sequence[VelaPort], distance: int) -> tuple[VelaPort, ...]:
    return tuple(replace(port, offset=port.offset + distance) for port in ports)


def _addresses(is_u85: bool) -> dict[int, int]:
    """Each register that holds an address, with the one that names its region."""
    weights = (Register.WEIGHT_BASE, Register.WEIGHT1_BASE, Register.WEIGHT2_BASE, Register.WEIGHT3_BASE)
    by_region: dict[int, Sequence[int]] = {
        _IFM_REGION: range(Register.IFM_BASE0, Register.IFM_BASE0 + 4),
        _IFM2_REGION: range(Register.IFM2_BASE0, Register.IFM2_BASE0 + 4),
        _OFM_REGION: range(Register.OFM_BASE0, Register.OFM_BASE0 + 4),
        Register.WEIGHT_REGION: weights if is_u85 else weights[:2],
        Register.SCALE_REGION: [Register.SCALE_BASE] if is_u85 else [Register.SCALE_BASE, Register.SCALE1_BASE],
        Register.DMA_SOURCE_REGION: [Register.DMA_SOURCE],
        Register.DMA_DESTINATION_REGION: [Register.DMA_DESTINATION],
        Register.DMA_INDEX_REGION: [Register.DMA_INDEX],
    }
    return {address: region for region, addresses in by_region.items() for address in addresses}


class _Mover:
    """Vela sets a register only when its value changes, so the moved ones are set anew before each operation."""

    def __init__(self, starts: Sequence[int], places: Sequence[int], scratch_start: int = 0) -> None:
        """The section of the constants at each of `starts` moves to its place, and the scratch to `scratch_start`."""
        self._starts, self._places = starts, places
        self._scratch_start = scratch_start
        self._meant, self._written = Registers(), dict[int, int]()

    def moved(self, stream: bytes) -> bytes:
        npu, commands = read_container(stream)
        regions = _addresses(npu.is_u85)
        result: list[int] = []
        for instruction in read_instructions(commands):
            code, value, words = instruction
            if code == Operation.DMA and is_plain_copy(self._meant):
                for piece in self._pieces():
                    result += [*_settings(dict(zip(_COPY, piece, strict=True)), self._written), *words]
            elif instruction.is_operation:
                result += [*_settings(self._operands(regions, is_a_copy=code == Operation.DMA), self._written), *words]
            else:
                self._meant[code] = value
                result += () if code in regions or code in _COPY else words
        return edited(stream, as_bytes(result))

    def _place_of(self, address: int) -> int:
        section = bisect.bisect_right(self._starts, address) - 1
        return self._places[section] + address - self._starts[section]

    def _moved_address(self, register: int, region_register: int) -> int:
        address = self._meant[register]
        region = self._meant.field(region_register, 0, 9)
        if region == CONSTANTS:
            return self._place_of(address)
        if region == ARENA:
            return address + self._scratch_start
        return address

    def _operands(self, regions: dict[int, int], is_a_copy: bool) -> dict[int, int]:
        of_copies = {*_COPY, Register.DMA_INDEX}
        wanted = {}
        for register in self._meant.keys() & (of_copies if is_a_copy else regions.keys() - of_copies):
            if register in regions:
                wanted[register] = self._moved_address(register, regions[register])
            else:
                wanted[register] = self._meant[register]
        return wanted

    def _pieces(self) -> list[tuple[int, int, int]]:
        """Of a copy whose source no longer lies in one run. More copies make each wait cover more, never less."""
        source = self._meant[Register.DMA_SOURCE]
        destination = self._moved_address(Register.DMA_DESTINATION, Register.DMA_DESTINATION_REGION)
        length = self._meant[Register.DMA_LENGTH]
        inner = self._starts[
            bisect.bisect_right(self._starts, source) : bisect.bisect_left(self._starts, source + length)
        ]
        breaks = [start for start in inner if self._place_of(start) != self._place_of(start - 1) + 1]
        runs = itertools.pairwise([source, *breaks, source + length])
        return [(self._place_of(first), destination + first - source, end - first) for first, end in runs]
