"""The little of the FlatBuffers wire format that TOSA and TFLite need.

The `flatbuffers` package checks no bounds when it reads, and writes one field at a time, several times slower.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

from tosac_schemas.errors import TosacError

MAX_BYTES = 2**31 - 1
_WORD, _TWO_WORDS = struct.Struct("<I"), struct.Struct("<2I")


class Writer:
    """Builds a file from its end, children first. An object is known by its distance from that end."""

    def __init__(self) -> None:
        self._chunks: list[bytes | memoryview] = []
        self._size = 0
        self._layouts: dict[str, tuple[int, struct.Struct, list[int]]] = {}

    def _push(self, chunk: bytes | memoryview) -> int:
        self._size += len(chunk)
        if self._size > MAX_BYTES:
            raise TosacError("the file would exceed 2 GiB, the limit of its format; quantize the model or split it")
        self._chunks.append(chunk)
        return self._size

    def vector(self, data: bytes | memoryview, item_size: int = 1, alignment: int = 8) -> int:
        if padding := -(self._size + len(data)) % alignment:
            self._push(bytes(padding))
        self._push(data)
        return self._push(_WORD.pack(len(data) // item_size))

    def string(self, text: str) -> int:
        data = text.encode()
        return self._push(_WORD.pack(len(data)) + data + b"\0" * (4 - len(data) % 4))

    def ints(self, values: Sequence[int]) -> int:
        return self._push(struct.pack(f"<I{len(values)}i", len(values), *values))

    def objects(self, targets: Sequence[int]) -> int:
        first = self._size + 4 * len(targets)
        if len(targets) == 1:  # the outputs of nearly every operator
            return self._push(_TWO_WORDS.pack(1, first - targets[0]))
        return self.ints([first - 4 * i - target for i, target in enumerate(targets)])

    def table(self, layout: str, *fields: int) -> int:
        """`layout` has a letter a field: `s` for a scalar of up to 4 bytes, `o` for an object, `-` for one left out."""
        if layout not in self._layouts:
            present, places = layout.replace("-", ""), itertools.count(4, 4)
            offsets = [0 if letter == "-" else next(places) for letter in layout]
            header = struct.pack(f"<{2 + len(layout)}H", 4 + 2 * len(layout), 4 + 4 * len(present), *offsets)
            pointers = [i for i, letter in enumerate(present) if letter == "o"]
            packer = struct.Struct(f"<{1 + len(present)}i")
            self._layouts[layout] = self._push(header + b"\0" * (len(header) % 4)), packer, pointers
        vtable, packer, pointers = self._layouts[layout]
        start, words = self._size + packer.size, list(fields)
        for i in pointers:
            words[i] = start - 4 - 4 * i - words[i]
        return self._push(packer.pack(vtable - start, *words))

    def finish(self, root: int, identifier: str, alignment: int = 8) -> bytes:
        self._push(bytes(-(self._size + 8) % alignment))
        self._push(_WORD.pack(self._size + 8 - root) + identifier.encode())
        return b"".join(reversed(self._chunks))


class Reader:
    """Reads untrusted bytes. Many offsets may point at one large vector, so the total read is limited too."""

    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self._budget = 16 * len(data)
        self._strings: dict[int, str] = {}

    def root(self, identifier: str) -> Table:
        if self._data[4:8] != identifier.encode():
            raise TosacError(f"not a {identifier} file: its identifier is missing")
        return Table(self, self.follow(0))

    def take(self, position: int, size: int) -> memoryview:
        self._budget -= size
        if position < 0 or position + size > len(self._data) or self._budget < 0:
            raise TosacError("the file is damaged or cut short")
        return self._data[position : position + size]

    def number(self, position: int, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(position, size), "little", signed=signed)

    def follow(self, position: int) -> int:
        return position + self.number(position, 4)

    def string(self, position: int) -> str:
        if position not in self._strings:
            self._strings[position] = str(self.take(position + 4, self.number(position, 4)), errors="replace")
        return self._strings[position]


class Table:
    """Fields go by their number in the schema. An absent one reads as zero or empty."""

    def __init__(self, reader: Reader, position: int) -> None:
        self._reader, self._position = reader, position
        self._vtable = position - reader.number(position, 4, signed=True)
        self._fields = reader.number(self._vtable, 2) // 2 - 2

    def _find(self, field: int) -> int:
        offset = self._reader.number(self._vtable + 4 + 2 * field, 2) if field < self._fields else 0
        return offset and self._position + offset

    def items(self, field: int, item_size: int) -> tuple[int, memoryview]:
        """Where a vector's items start in the file, and their bytes."""
        if not (position := self._find(field)):
            return 0, memoryview(b"")
        start = self._reader.follow(position)
        return start + 4, self._reader.take(start + 4, item_size * self._reader.number(start, 4))

    def _targets(self, field: int) -> list[int]:
        start, data = self.items(field, 4)
        return [start + 4 * i + offset for i, (offset,) in enumerate(_WORD.iter_unpack(data))]

    def scalar(self, field: int, size: int = 4) -> int:
        position = self._find(field)
        return position and self._reader.number(position, size, signed=True)

    def has(self, field: int) -> bool:
        return bool(self._find(field))

    def value(self, field: int, form: str, default: float) -> float:
        position = self._find(field)
        return struct.unpack(f"<{form}", self._reader.take(position, struct.calcsize(form)))[0] if position else default

    def data(self, field: int) -> memoryview:
        return self.items(field, 1)[1]

    def ints(self, field: int) -> tuple[int, ...]:
        data = self.items(field, 4)[1]
        return struct.unpack(f"<{len(data) // 4}i", data)

    def string(self, field: int) -> str:
        position = self._find(field)
        return self._reader.string(self._reader.follow(position)) if position else ""

    def strings(self, field: int) -> list[str]:
        return [self._reader.string(target) for target in self._targets(field)]

    def table(self, field: int) -> Table:
        if not (position := self._find(field)):
            raise TosacError("the file is damaged: a required table is missing")
        return Table(self._reader, self._reader.follow(position))

    def tables(self, field: int) -> list[Table]:
        return [Table(self._reader, target) for target in self._targets(field)]
