"""Drop one thread's warnings, logs and stderr. Python's own switches for these would silence every thread."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

_LOCK = threading.Lock()
_silent: list[int] = []  # threads, each as often as it has entered
_hooks = ExitStack()


def _is_silent() -> bool:
    return threading.get_ident() in _silent


class _ByThread(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_silent()


class _FromASilentThread(Warning, metaclass=_ByThread):
    """As a filter's category, it matches every warning of such a thread."""


class _Stderr:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if _is_silent() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


# Each hook is taken out only if it is still there: what another thread has set meanwhile stays.


@contextmanager
def _warnings_hooked() -> Iterator[None]:
    warnings.simplefilter("ignore", _FromASilentThread)
    ignoring = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(ignoring)  # type: ignore[attr-defined]


@contextmanager
def _logs_hooked() -> Iterator[None]:
    make_record = logging.getLogRecordFactory()

    def make_silent_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if _is_silent():
            record.levelno = -1  # below the level of any handler
        return record

    logging.setLogRecordFactory(make_silent_record)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is make_silent_record:
            logging.setLogRecordFactory(make_record)


@contextmanager
def _stderr_hooked() -> Iterator[None]:
    """When it fails on control flow, torch.export prints the whole graph, and it has no switch for that."""
    stream = sys.stderr
    stand_in = stream and _Stderr(stream)  # A program without a console has None there.
    sys.stderr = stand_in
    try:
        yield
    finally:
        if sys.stderr is stand_in:
            sys.stderr = stream


@contextmanager
def silenced() -> Iterator[None]:
    with _LOCK:
        if not _silent:
            _hooks.enter_context(_warnings_hooked())
            _hooks.enter_context(_logs_hooked())
            _hooks.enter_context(_stderr_hooked())
        _silent.append(threading.get_ident())
    try:
        yield
    finally:
        with _LOCK:
            _silent.remove(threading.get_ident())
            if not _silent:
                _hooks.close()
