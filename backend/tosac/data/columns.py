"""Which of a table's columns are the model's channels."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from tosac.data.reading import Reading
from tosac.data.series import Series, listed
from tosac.data.time_columns import is_named_as_time, runs_backwards, seems_to_be_time, time_by_values
from tosac.ir.signature import InputTensor
from tosac_schemas.errors import TosacError

_LABEL = re.compile(r"(label|class|target|activity|gesture|category|subject|user|participant)s?(id)?")
# A sign stays, because V+ is not V-. A hyphen inside a name does not.
_PUNCTUATION = re.compile(r"""[\s_.,:#'"()\[\]{}^]|(?<=\w)-(?=\w)""")


def fit_table(table: Series, wanted: InputTensor, axes: list[int], place: str, reading: Reading) -> Series:
    """Without its columns of times and labels. `axes` are the sizes above 1 of a frame."""
    if table.is_prepared:
        return table
    others = _other_columns(table, place, reading.columns)
    kept = [column for column in range(table.channels) if column not in others]
    names = tuple(table.names[column] for column in kept if table.names)
    dropped = [_name(table, column) for column in others]
    is_one_channel = len(kept) == 1 and len(axes) <= 1
    if not is_one_channel and not (len(kept) in axes and len(axes) <= 2):
        raise TosacError(_misfit(table, len(kept), names, dropped, wanted, place))
    _check_names(names, place, reading)
    if table.left_out:
        reading.remark(f"These columns of {table.title} hold no numbers and were left out: {listed(table.left_out)}.")
    if dropped:
        reading.remark(f"These columns hold times or labels and were left out: {listed(dropped)}.")
    return replace(table, values=table.values[:, kept], names=names)


def _other_columns(table: Series, place: str, channel_names: Sequence[str]) -> list[int]:
    """Those that hold numbers, but no signal."""
    has_names = bool(table.names) and not _is_numbering(table.names)
    times = time_by_values(table.values, has_names)
    labels = set()
    for column, name in enumerate(table.names if has_names else ()):
        if is_named_as_time(name):
            times.add(column)
        elif _LABEL.fullmatch(_plain(name)):
            labels.add(column)
        elif any(_is_same(name, each) for each in channel_names):  # a known channel, which is on a ramp here
            times.discard(column)
        elif seems_to_be_time(name, table.values[:, column]):
            times.add(column)
    if times and all(runs_backwards(table.values[:, column]) for column in times):
        raise TosacError(
            f"In {place}, {_name(table, min(times))} counts down, so the rows seem to run backwards in time. "
            "Put the oldest row first. If that column is a channel, give the values as arrays."
        )
    return sorted(times | labels)


def _name(table: Series, column: int) -> str:
    return table.names[column] if table.names else f"column {column + 1}"


def _misfit(
    table: Series, count: int, names: Sequence[str], dropped: Sequence[str], wanted: InputTensor, place: str
) -> str:
    found = f"{count} column of numbers" if count == 1 else f"{count} columns of numbers"
    if names:
        found += f" ({listed(names)})"
    sentences = [f"{place} has {found}, which the input {wanted} has no axis for."]
    if dropped:
        sentences.append(f"These hold times or labels, and do not count: {listed(dropped)}.")
    if table.left_out:
        sentences.append(f"These hold no numbers: {listed(table.left_out)}.")
    sentences.append("Give one column for each of the model's channels, or give the values as arrays.")
    if not table.names:
        sentences.append("With decimal commas, separate the columns by semicolons.")
    return " ".join(sentences)


def _check_names(names: tuple[str, ...], place: str, reading: Reading) -> None:
    """A model takes its columns by position."""
    known = reading.columns
    if not names or not known or _is_numbering(names) != _is_numbering(known):
        if not known or (names and _is_numbering(known)):
            reading.columns = names
        return
    plain_names = list(map(_plain, names))
    plain_known = list(map(_plain, known))
    is_reordered = plain_names != plain_known and sorted(plain_names) == sorted(plain_known)
    if len(names) == len(known) and all(map(_is_same, names, known)) and not is_reordered:
        return
    if len(names) == len(known) and all(any(_is_same(name, each) for each in known) for name in names):
        raise TosacError(
            f"{place} has its columns in the order {', '.join(names)}, and an earlier table had the order "
            f"{', '.join(known)}. Put them all in the model's order."
        )
    raise TosacError(
        f"{place} has the columns {', '.join(names)}, and an earlier table had {', '.join(known)}. "
        "If they are the same channels, give them the same names, and save the files as UTF-8."
    )


def _is_numbering(names: Sequence[str]) -> bool:
    """As pandas names the columns that have no names."""
    return all(name.isdecimal() for name in names)


def _plain(name: str) -> str:
    return _PUNCTUATION.sub("", unicodedata.normalize("NFC", name)).lower()


def _is_same(first: str, second: str) -> bool:
    """Whatever their case, spacing and encoding."""
    if _plain(unicodedata.normalize("NFKC", first)) == _plain(unicodedata.normalize("NFKC", second)):
        return True
    first = _plain(first)
    second = _plain(second)
    return len(first) == len(second) and all(map(_could_be_one_byte, first, second))


def _could_be_one_byte(first: str, second: str) -> bool:
    """A file does not say which code page it has, so a sign such as the one for degrees may be read as another."""
    return first == second or 0x80 <= min(ord(first), ord(second)) <= 0xFF
