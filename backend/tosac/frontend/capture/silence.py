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


@contextmanager
def _hooked() -> Iterator[None]:
    make_record, stream = logging.getLogRecordFactory(), sys.stderr

    def record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        made = make_record(*arguments, **keywords)
        made.levelno = -1 if _is_silent() else made.levelno  # below the level of any handler
        return made

    warnings.simplefilter("ignore", _FromASilentThread)
    ignoring, stand_in = warnings.filters[0], stream and _Stderr(stream)
    logging.setLogRecordFactory(record)
    sys.stderr = stand_in
    try:
        yield
    finally:  # What another thread has set meanwhile stays.
        if sys.stderr is stand_in:
            sys.stderr = stream
        if logging.getLogRecordFactory() is record:
            logging.setLogRecordFactory(make_record)
        with suppress(ValueError):
            warnings.filters.remove(ignoring)  # type: ignore[attr-defined]


@contextmanager
def silenced() -> Iterator[None]:
    with _LOCK:
        if not _silent:
            _hooks.enter_context(_hooked())
        _silent.append(threading.get_ident())
    try:
        yield
    finally:
        with _LOCK:
            _silent.remove(threading.get_ident())
            if not _silent:
                _hooks.close()
