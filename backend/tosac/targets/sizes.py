"""Sizes of memory, as people write them."""

import re

from tosac_schemas.errors import TosacError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def parse_size(size: str | int) -> int:
    """Bytes in "256K", "1.5M", "512KiB" or a plain number. K, KB and KiB all mean 1024, as on a data sheet."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmg])i?)?b?", str(size).strip().lower())
    count = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if count < 1:
        raise TosacError(f"{size!r} is not a size. Give a positive number of bytes, or a size such as 256K or 1.5M.")
    return count
