"""The two compressed formats of weight streams."""

import array
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tosac.runtime.npu.errors import StreamError
from tosac.runtime.warm_child import run_main
from tosac_schemas.graph import Array

_FAST_HEADER_BYTES = 32
_PALETTE_SIZE, _PALETTE_BIT, _ENTRY_BITS = 16, 112, 9
_SECONDS, _BYTES_PER_SECOND = 60, 100_000  # about a hundredth of the decoder's speed


def decode_fast(stream: bytes) -> Array:
    """The U85's fast format: bytes with an offset, or indices into a palette."""
    header = int.from_bytes(stream[:_FAST_HEADER_BYTES], "little")
    body = np.frombuffer(stream[_FAST_HEADER_BYTES:], np.uint8)
    is_raw, has_small_palette = header & 1, header & 2
    if is_raw and not has_small_palette:
        offset = int.from_bytes(stream[13:14], "little", signed=True)
        return body.view(np.int8).astype(np.int16) - offset
    entries = [header >> _PALETTE_BIT + _ENTRY_BITS * i & (1 << _ENTRY_BITS) - 1 for i in range(_PALETTE_SIZE)]
    palette = np.array([-(entry >> 1) if entry & 1 else entry >> 1 for entry in entries], np.int16)
    bits = 2 if has_small_palette else 4
    return np.asarray(palette[body[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1].ravel())


def decode_standard(streams: Sequence[bytes]) -> list[Array]:
    """Vela's decoder ends its process when a stream is damaged, so it gets a process of its own."""
    if not streams:
        return []
    with tempfile.TemporaryDirectory(prefix="tosac-weights-") as temporary:
        folder, data = Path(temporary), b"".join(streams)
        (folder / "encoded").write_bytes(data)
        lengths = [str(len(stream)) for stream in streams]
        if run_main(__name__, lengths, folder, _SECONDS + len(data) / _BYTES_PER_SECOND):
            complaint = (folder / "stderr.log").read_text("utf-8", "replace").strip().rpartition("\n")[2]
            raise StreamError(f"its weights cannot be decoded{complaint and f' ({complaint})'}")
        counts = [int(line) for line in (folder / "stdout.log").read_text("utf-8").split()]
        return np.split(np.fromfile(folder / "decoded", np.int16), np.cumsum(counts[:-1], dtype=np.intp))


def main(lengths: Sequence[str]) -> None:
    """The child's side of `decode_standard`."""
    from ethosu import mlw_codec

    with Path("encoded").open("rb") as encoded, Path("decoded").open("wb") as decoded:
        for length in lengths:
            values = mlw_codec.decode(bytearray(encoded.read(int(length))))
            array.array("h", values).tofile(decoded)
            print(len(values))
