"""The driver's container, and the commands in it."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tosac.runtime.npu.errors import StreamError, expect, not_modelled
from tosac.runtime.npu.registers import U55_REGISTERS, U85_REGISTERS, WIDE

_PRODUCTS = ("ethos-u55", "ethos-u65", "ethos-u85")
_MACS = {"ethos-u55": (32, 64, 128, 256), "ethos-u65": (256, 512), "ethos-u85": (128, 256, 512, 1024, 2048)}
_CONFIGURATION, _COMMANDS, _PADDING = 1, 2, 5
_COP2_HEADER, _COP2_ENTRY = struct.Struct("<20xII12xI"), 24
_STOP = 0
_WITHOUT_EFFECT = {0x01, 0x13}  # an interrupt, and the performance counters' mask


@dataclass(frozen=True)
class NpuVariant:
    product: str
    macs: int
    internal_kib: int

    @classmethod
    def from_config(cls, config: int) -> "NpuVariant":
        """`config` is the value of the NPU's CONFIG register."""
        product, macs = config >> 28, 1 << (config & 15)
        if product >= len(_PRODUCTS) or macs not in _MACS[_PRODUCTS[product]]:
            raise StreamError(f"it is for an unknown NPU (configuration {config:#x})")
        return cls(_PRODUCTS[product], macs, config >> 8 & 255)

    @property
    def is_u85(self) -> bool:
        return self.product == "ethos-u85"

    @property
    def cores(self) -> int:
        """How many weight streams an operation can have."""
        return min(max(self.macs // 256, 1), 4)

    @property
    def address_bits(self) -> int:
        return 32 if self.product == "ethos-u55" else 40


class Operation(IntEnum):
    CONVOLUTION = 0x02
    DEPTHWISE = 0x03
    POOL = 0x05
    ELEMENTWISE = 0x06
    RESIZE = 0x07
    DMA = 0x10


_OPERATIONS = frozenset(Operation)


class Wait(IntEnum):
    """The parameter is how many may stay outstanding."""

    DMA = 0x11
    KERNEL = 0x12


class Command(NamedTuple):
    """An operation, with the registers that were set and the waits that passed since the one before."""

    operation: Operation
    mode: int
    settings: dict[int, int]
    waits: list[tuple[Wait, int]]


def read_container(data: bytes) -> tuple[NpuVariant, bytes]:
    """The NPU that a stream was made for, and its commands."""
    if data.startswith(b"COP2") and len(data) >= _COP2_HEADER.size:
        entry_bytes, metadata_bytes, config = _COP2_HEADER.unpack_from(data)
        return NpuVariant.from_config(config), data[_COP2_ENTRY + 4 + metadata_bytes : _COP2_ENTRY + entry_bytes]
    expect(data.startswith(b"COP1"), "it lacks its header")
    npu, position = None, 4
    while position + 4 <= len(data):
        action, length_high, length_low = struct.unpack_from("<BBH", data, position)
        position += 4
        if action == _CONFIGURATION:
            npu = NpuVariant.from_config(int.from_bytes(data[position : position + 4], "little"))
            position += 8
        elif action == _COMMANDS and npu:
            end = position + 4 * (length_high << 16 | length_low)
            if end <= len(data):
                return npu, data[position:end]
            break
        elif action != _PADDING:
            raise StreamError(f"its header has the unexpected action {action}")
    raise StreamError("it is cut short")


def with_commands(data: bytes, commands: bytes) -> bytes:
    """The same container around other commands."""
    expect(data.startswith(b"COP1"), "its container is not the usual one")
    start, words = len(data) - len(read_container(data)[1]), len(commands) // 4
    expect(data[start - 4] == _COMMANDS, "something follows its commands")
    return data[: start - 4] + struct.pack("<BBH", _COMMANDS, words >> 16, words & 0xFFFF) + commands


class Instruction(NamedTuple):
    """One word of a stream, or two if it sets a wide register."""

    code: int
    value: int
    words: tuple[int, ...]

    @property
    def is_operation(self) -> bool:
        return self.code in _OPERATIONS


def read_instructions(commands: bytes) -> Iterator[Instruction]:
    words = iter(struct.unpack_from(f"<{len(commands) // 4}I", commands))
    for word in words:
        code, parameter = word & 0xFFFF, word >> 16
        if code & WIDE:
            payload = next(words, 0)
            yield Instruction(code, parameter << 32 | payload, (word, payload))
        else:
            yield Instruction(code, parameter, (word,))


def setting(register: int, value: int) -> tuple[int, ...]:
    """The words that set a register."""
    if register & WIDE:
        return value >> 32 << 16 | register, value & 0xFFFFFFFF
    return (value << 16 | register,)


def as_bytes(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def read_commands(data: bytes, npu: NpuVariant) -> Iterator[Command]:
    registers = U85_REGISTERS if npu.is_u85 else U55_REGISTERS
    operations = {each.value: each for each in Operation if npu.is_u85 or each is not Operation.RESIZE}
    settings: dict[int, int] = {}
    waits: list[tuple[Wait, int]] = []
    for code, parameter, _ in read_instructions(data):
        if code in registers:
            settings[code] = parameter
        elif code in operations:
            yield Command(operations[code], parameter, settings, waits)
            settings, waits = {}, []
        elif code in (Wait.DMA, Wait.KERNEL):
            waits.append((Wait(code), parameter))
        elif code == _STOP:
            return
        elif code not in _WITHOUT_EFFECT:
            raise not_modelled(f"the command {code:#06x}")
    raise StreamError("it ends without a stop command")
