"""What one cell of a table holds. A number is what `float` reads, and dates and times are text like any other."""

import math
import re
from pathlib import Path

from tosac_schemas.errors import TosacError

_NO_VALUE = ("na", "n/a", "null", "none")
# One number with thousands marks, a currency or a unit, as in 1,200.5, $3 or 9.8 m/s2.
_AMOUNT = re.compile(r"\W*\d+([.,'\u2019\s]\d{3})*([.,]\d*)?([eE][-+]?\d+)?(-|[^\d.,:/-]\D*\d?\D*)?")
_MAYBE_THOUSANDS = re.compile(r"\W?(?!0)\d{1,3}[.,]\d{3}")


def _as_float(cell: str) -> float | None:
    if "_" in cell:  # Python allows it between digits, but in a table 2024_01 is a name.
        return None
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-"))
    except ValueError:
        return None


def number_in(cell: str) -> float | None:
    """A finite one, with a decimal point or a decimal comma."""
    number = _as_float(cell)
    if number is None or not math.isfinite(number):
        return None
    return number


def is_number(cell: str) -> bool:
    return number_in(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether it stands for a number that is not there, as NaN, null and a spreadsheet's #DIV/0! do."""
    if (number := _as_float(cell)) is not None:
        return not math.isfinite(number)
    return cell.lower() in _NO_VALUE or (cell.startswith("#") and cell.isupper())


def is_text(cell: str) -> bool:
    """Whether it can be left out without losing a measurement."""
    return not _AMOUNT.fullmatch(cell)


class DecimalMarks:
    """Points and commas in a file's numbers. One of them must be the decimal mark throughout, and provably so."""

    def __init__(self, file: Path, separator: str) -> None:
        self._file = file
        self._first_uses: dict[str, str] = {}
        self._proven: set[str] = set()
        if separator != ";":  # Semicolons come from countries where a point may mark thousands.
            self._proven.add(".")

    def note(self, cell: str, line: int) -> None:
        for mark in ".,":
            if mark not in cell:
                continue
            if mark not in self._first_uses:
                self._first_uses[mark] = f"{cell} on line {line}"
            if mark not in self._proven and not _MAYBE_THOUSANDS.fullmatch(cell):
                self._proven.add(mark)

    def check(self) -> None:
        advice = "Save it with decimal points, commas between the columns and no thousands marks."
        if len(self._first_uses) > 1:
            raise TosacError(f"{self._file} has both {' and '.join(self._first_uses.values())}. {advice}")
        for mark, use in self._first_uses.items():
            if mark not in self._proven:
                raise TosacError(f"In {self._file}, {use} could have a decimal or a thousands mark. {advice}")
