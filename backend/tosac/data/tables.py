"""Tables of numbers, from CSV files and data frames. What could be read in two ways is refused, not guessed."""

import array
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tosac.data.series import Series
from tosac_schemas.errors import TosacError

TABLE_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = "\t;|, "
_HEAD_LINES = 200  # from which the table's form is taken
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+\u2212]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_MISSING = re.compile(r"[-+]?(nan|inf(inity)?)|n/?a|null|none|#[A-Z/0]+[!?]?", re.IGNORECASE)
_LABEL = re.compile(
    r"-|(?![-+.(\d]).*[^\W\d].*|\d{1,4}([-./])\w{1,3}\1\d{1,4}\b.*|\d{1,2}:\d\d.*|\d{1,2}\.? [^\W\d]+.* \d{4}.*", re.S
)
_UNIT = re.compile(
    r"[(\[].*|[^\s(\[]*[/%\u00b0\u00b5\u03bc]\S*|-|[mu]?[gsV]|[mu][AT]|[hk]?Pa|m?bar|[mcN]m|Hz|dB|dps|deg|rad|sec|rpm|ppm"
)
_SUMMARY = re.compile(r"((grand|sub) ?)?totals?:?|(sum|mean|average):?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def form(self) -> tuple[int, ...]:
        """Where it has numbers."""
        return tuple(index for index, cell in enumerate(self.cells) if _NUMBER.fullmatch(cell))

    def at(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def read_table(file: Path) -> Series:
    from charset_normalizer import from_path

    lines = str(from_path(file).best() or "").lstrip("\ufeff").splitlines(keepends=True)
    try:
        # The separator that gives the most numbers, and of those the one that leaves the least else.
        heads = {each: list(itertools.islice(_rows(lines, each), _HEAD_LINES)) for each in _SEPARATORS}
        separator = max(heads, key=lambda each: _merit(heads[each]))
        if not any(row.form for row in heads[separator]):
            raise TosacError(f"{file} has no rows of plain numbers. Save it as CSV, without units or thousands marks.")
        return _table(file, heads[separator], lines, separator)
    except csv.Error as error:
        raise TosacError(f"{file} is not a CSV file: {error}. Check that each quote is closed.") from error


def _rows(lines: Sequence[str], separator: str) -> Iterator[_Row]:
    """Without empty rows, comments, and empty cells at their ends."""
    text = (line.lstrip(" ") if separator == " " else line for line in lines)
    reader = csv.reader(
        ("" if re.match(r"#\s", line) else line for line in text), "excel", delimiter=separator, skipinitialspace=True
    )
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield _Row(reader.line_num, cells)


def _merit(rows: Sequence[_Row]) -> tuple[int, int]:
    return sum(len(row.form) for row in rows), -sum(len(row.cells) for row in rows)


def _table(file: Path, head: Sequence[_Row], lines: Sequence[str], separator: str) -> Series:
    forms = Counter(row.form for row in head if row.form)
    columns = max(forms, key=lambda form: (forms[form], len(form)))
    start = next(index for index, row in enumerate(head) if _is_data(row, columns))
    if _is_numbering(head[start], head[start + 1 :]):
        start += 1
    header = _header(head[:start], columns) or _commented_header(lines[: head[start].line], head[start], separator)
    width = max(len(header.cells), *(len(row.cells) for row in head[start:] if row.form == columns))
    if len(columns) > 1 and header.cells and not header.at(0) and columns[0] == 0:
        columns, index = columns[1:], [0]  # which pandas and R write in a column without a name
    else:
        index = []
    others = [each for each in range(width) if each not in (*columns, *index)]
    marks, values = _Marks(file, separator), array.array("d")
    left_out = dict.fromkeys(filter(None, map(header.at, others)))

    def name(column: int) -> str:
        return header.at(column) or f"column {column + 1}"

    def fault(row: _Row, column: int, problem: str) -> TosacError:
        return TosacError(f"Line {row.line} of {file} has {row.at(column)[:40]!r} in {name(column)}{problem}")

    for row in itertools.islice(_rows(lines, separator), start, None):
        if row.cells == header.cells:  # as where two files were joined
            continue
        if len(row.cells) > width:
            raise TosacError(
                f"Line {row.line} of {file} has {len(row.cells)} cells, and the table {width} columns. "
                "Repair that line. With decimal commas, separate the columns by semicolons."
            )
        for column in columns:
            if not _NUMBER.fullmatch(cell := row.at(column)):
                raise fault(row, column, ", which is not a plain number. Repair or remove that line.")
            values.append(marks.number(cell, row.line))
        for column in filter(row.at, others):
            if _SUMMARY.fullmatch(row.at(column)):
                raise fault(row, column, ", so it seems to sum up the others. Remove that line.")
            if not _LABEL.fullmatch(row.at(column)):
                raise fault(row, column, ", a column that is neither all plain numbers nor all labels. Repair it.")
            left_out[name(column)] = None
    marks.check()
    names = tuple(map(name, columns)) if header.cells else ()
    return Series(np.frombuffer(values).reshape(-1, len(columns)), file.name, names, tuple(left_out))


def _header(above: Sequence[_Row], columns: Sequence[int]) -> _Row | None:
    """A title precedes the names, and a row of units may follow them."""
    full = [row for row in above if all(map(row.at, columns[1:] or columns))]
    names = [row for row in full[1:] if not _has_units([row.at(column) for column in columns])]
    return next(iter(names or full), None)


def _has_units(cells: Sequence[str]) -> bool:
    return len(set(cells)) < len(cells) or any(map(_UNIT.fullmatch, cells))


def _commented_header(above: Sequence[str], first: _Row, separator: str) -> _Row:
    """NumPy writes the names as a comment. The row is empty if there are none."""
    comments = [line[1:] for line in above if re.match(r"#\s", line)]
    for row in _rows(comments, separator):
        if len(row.cells) == len(first.cells) > 1 and not row.form and not _has_units(row.cells):
            return row
    return _Row(0, [])


def _is_data(row: _Row, columns: Sequence[int]) -> bool:
    """Damaged rows count, so that none can pass for a title. A line such as "Rate,100" does not."""
    if len(row.cells) <= columns[-1] and _LABEL.fullmatch(row.cells[0]) and 0 in columns:
        return False
    return any(_NUMBER.fullmatch(row.at(each)) for each in columns) or all(
        _MISSING.fullmatch(row.at(each)) for each in columns
    )


def _is_numbering(row: _Row, later: Sequence[_Row]) -> bool:
    """The header that pandas writes for columns without names. Above whole numbers it could be data."""
    numbers = row.cells if row.cells[0] else row.cells[1:]
    has_fractions = any(re.search("[.,]", cell) for each in later for cell in each.cells)
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))) and has_fractions


class _Marks:
    """Points and commas in numbers. One of them must be the decimal mark throughout, and provably so."""

    def __init__(self, file: Path, separator: str) -> None:
        self._file, self._first = file, dict[str, str]()
        self._is_proven = {".": separator != ";", ",": False}

    def number(self, cell: str, line: int) -> float:
        if mark := "." * ("." in cell) or "," * ("," in cell):
            if mark not in self._first:
                self._first[mark] = f"{cell} on line {line}"
            self._is_proven[mark] = self._is_proven[mark] or not _MAYBE_THOUSANDS.fullmatch(cell)
        return float(cell.replace(",", ".").replace("\u2212", "-"))

    def check(self) -> None:
        advice = "Save it with decimal points, commas between the columns and no thousands marks."
        if len(self._first) > 1:
            raise TosacError(f"{self._file} has both {' and '.join(self._first.values())}. {advice}")
        for mark, example in self._first.items():
            if not self._is_proven[mark]:
                raise TosacError(f"In {self._file}, {example} could have a decimal or a thousands mark. {advice}")


def is_data_frame(data: Any) -> bool:
    """Of pandas or Polars, neither of which tosac needs. One column counts if it holds numbers, and not paths."""
    if not hasattr(data, "to_numpy"):
        return False
    return hasattr(data, "columns") or data.to_numpy().dtype.kind in "biuf"


def from_data_frame(frame: Any) -> Series:
    if len(set(names := list(getattr(frame, "columns", ())))) < len(names):
        raise TosacError("The data frame has two columns of one name. Rename one, or pass frame.to_numpy().")
    columns = {str(name): frame[name].to_numpy() for name in names} if names else {"": frame.to_numpy()}
    numbers = {name: column for name, column in columns.items() if column.dtype.kind in "biuf" and column.ndim == 1}
    if not numbers:
        raise TosacError("The data frame has no column of numbers. Convert its columns, or pass a column of paths.")
    values = np.stack(list(numbers.values()), axis=1, dtype=np.float64)
    for row, column in np.argwhere(~np.isfinite(values))[:1]:
        raise TosacError(
            f"Row {row} of the data frame has no finite number in {list(numbers)[column] or 'it'}. Repair or remove it."
        )
    left_out = tuple(name for name in columns if name not in numbers)
    return Series(values, "the data frame", tuple(filter(None, numbers)), left_out)
