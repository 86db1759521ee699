"""Cleaning up after this process, if it is killed before it can do that itself.

SIGTERM ends Python with no `finally`, and a library may not take over a program's signals. So a small process waits on
a pipe, which closes however this one ends, and then does the chores that were still open.
"""

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Chore = tuple[str, tuple[Any, ...]]  # a "module:function", and its arguments


def search_path() -> str:
    """A PYTHONPATH on which another interpreter finds the packages that this one would import."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path if entry)


class _Janitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chores: dict[object, Chore] = {}
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, key: object, chore: Chore) -> None:
        with self._lock:
            self._chores[key] = chore
            self._send()

    def drop(self, key: object) -> None:
        with self._lock:
            if self._chores.pop(key, None):
                self._send()

    def dismiss(self) -> None:
        with self._lock:
            if self._process and not self._chores:
                self._process.kill()
                self._process.wait()
                self._let_go()

    def start_afresh(self) -> None:
        """In a fork, whose copy of the pipe would keep the janitor waiting after the parent's end."""
        self._lock = threading.Lock()
        self._chores = {}
        self._let_go()

    def _let_go(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.poll()
        self._process = None

    def _send(self) -> None:
        with contextlib.suppress(OSError):  # The work itself needs no janitor.
            if self._process is None or self._process.poll() is not None:
                self._let_go()
                self._process = _start()
            assert self._process.stdin
            self._process.stdin.write(pickle.dumps(list(self._chores.values())))


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        bufsize=0,
        env=os.environ | {"PYTHONPATH": search_path()},
        cwd=Path(sys.executable).parent,  # Windows cannot delete a folder that some process is in
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # It must outlive a signal to the whole group. Each system ignores the other's way to see to that.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


_janitor = _Janitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_janitor.start_afresh)


@contextlib.contextmanager
def if_killed(function: str, *arguments: Any) -> Iterator[None]:
    """If this process ends within the block, another calls "module:function". Inner blocks come first."""
    key = object()
    try:
        _janitor.add(key, (function, arguments))
        yield
    finally:
        _janitor.drop(key)


def dismiss_janitor() -> None:
    """Unless another thread still needs it."""
    _janitor.dismiss()


def _serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    chores: list[Chore] = []
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            chores = pickle.load(sys.stdin.buffer)
    for function, arguments in reversed(chores):
        with contextlib.suppress(Exception):  # One that fails must not keep the others undone.
            pkgutil.resolve_name(function)(*arguments)


if __name__ == "__main__":
    _serve()
