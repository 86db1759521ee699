"""Calling functions in a child process, because outside compilers and runtimes can crash, exit or hang.

A child stays for later calls, so its imports are paid for once. It runs this file, which imports no library.
Only what every system has is used: a new interpreter, two pipes, and a timer in the parent.
"""

import atexit
import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tosac.runtime.janitor import dismiss_janitor, search_path
from tosac.runtime.workers import SIGKILL, waiting_for

_USUAL_SECONDS = 3600.0  # for one sample on an outside runtime
_LONGEST_SECONDS = 30 * 24 * 3600.0  # that the timers of every system can hold
_WINDOWS_EXCEPTIONS = 0xC0000000  # where the exit codes of a crash begin
_idle: defaultdict[tuple[int, str, str], list["Child"]] = defaultdict(list)


class ChildFailed(Exception):
    def __init__(
        self,
        log: str,
        crash: str = "",
        timed_out: bool = False,
        exit_code: int = 0,
        raised: type[BaseException] | None = None,
    ) -> None:
        """`crash` says how the process ended. Without it, the log ends with the function's error.

        `raised` is the nearest built-in class of that error.
        """
        self.log = log
        self.crash = crash
        self.timed_out = timed_out
        self.exit_code = exit_code
        self.raised = raised

    @property
    def crashed_by_itself(self) -> bool:
        """False if it was killed from outside, as for lack of memory."""
        return bool(_crash(self.exit_code)) and self.exit_code != -SIGKILL

    def __str__(self) -> str:
        lines = [line for line in self.log.splitlines() if line.strip() and not line.startswith("INFO:")]
        return textwrap.shorten("; ".join(lines[-3:]), 500).rstrip(".") or "it gave no reason"


class Child:
    """Its process ends when this one does: an idle one as its input closes, and a busy one by the janitor."""

    def __init__(self, packages: str) -> None:
        self.holds: object = None  # for a caller to note what it has loaded there
        self.calls = 0
        try:
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lasts as long as the child)
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                env=os.environ | {"PYTHONPATH": packages, "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"},
                cwd=tempfile.gettempdir(),  # Windows cannot delete a folder that some process is in
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                # Each system ignores the other's way to keep the terminal's Ctrl-C from the child.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise ChildFailed(str(error), f"could not be started ({error.strerror})") from error

    def call(
        self, function: str, *arguments: Any, timeout: float = _USUAL_SECONDS, folder: str = os.curdir
    ) -> tuple[Any, str]:
        """What "module:function" returns and prints, run in `folder`."""
        assert self.process.stdin and self.process.stdout
        self.calls += 1
        self._log.truncate(self._log.seek(0))
        seconds, expired = min(max(timeout, 0), _LONGEST_SECONDS), threading.Event()

        def expire() -> None:
            expired.set()
            self.process.kill()  # which ends the write or the read below

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        try:
            timer.start()
            with waiting_for(self.process):
                pickle.dump((function, arguments, folder), self.process.stdin)
                self.process.stdin.flush()
                worked, answer = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):  # On Windows, a broken pipe may be any OSError.
            code, log = self.process.wait(), self._printed()
            self.close()
            crash = f"did not finish in {timeout:g} s" if expired.is_set() else _crash(code)
            raise ChildFailed(log, crash, expired.is_set(), exit_code=code) from None
        except BaseException:  # After Ctrl-C too, or the next caller would get this answer.
            self.close()
            raise
        finally:
            timer.cancel()
        timer.join()
        log = self._printed()
        if expired.is_set():  # just as the answer came
            self.close()
        if not worked:
            raise ChildFailed(log, raised=answer)
        return answer, log

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in filter(None, (self.process.stdin, self.process.stdout, self._log)):
            with contextlib.suppress(OSError):
                stream.close()

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").replace("\r\n", "\n")


def _crash(code: int) -> str:
    """Nothing if it exited by itself. That is also all we learn where the host program reaps its children."""
    if code < 0:
        return f"crashed ({signal.strsignal(-code)})"
    return f"crashed (status {code:#x})" if code >= _WINDOWS_EXCEPTIONS else ""


@contextlib.contextmanager
def borrowed(purpose: str, most_calls: int = sys.maxsize) -> Iterator[Child]:
    """A child that no other thread is using, and that finds the packages which this process would import.

    It is replaced after `most_calls`, and after a failure, which may have left a library in any state.
    """
    packages = search_path()
    idle, child = _idle[os.getpid(), purpose, packages], None
    with contextlib.suppress(IndexError):
        child = idle.pop()
    if child and child.process.poll() is not None:
        child.close()
        child = None
    child = child or Child(packages)
    try:
        yield child
    except BaseException:
        child.close()
        raise
    if child.calls < most_calls:
        idle.append(child)
    else:
        child.close()


@atexit.register
def end_idle_children() -> None:
    for (parent, _, _), idle in _idle.copy().items():
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            while parent == os.getpid():
                idle.pop().close()
    dismiss_janitor()


def _serve() -> None:
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code prints, and that must not reach the pipe.
    while requests.peek(1):
        name, arguments, folder = pickle.load(requests)
        with contextlib.chdir(folder):
            answer = _answer(name, arguments)
        sys.stdout.flush()
        pickle.dump(answer, answers)
        answers.flush()


def _answer(name: str, arguments: Sequence[Any]) -> tuple[bool, Any]:
    """Whether the function worked, and its result or else the class of its error."""
    try:
        return True, pkgutil.resolve_name(name)(*arguments)
    except SystemExit as stop:
        print(stop.code if isinstance(stop.code, str) else "")
        return not stop.code, None
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        # The parent would have to import a library to unpickle one of its classes.
        return False, next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")


if __name__ == "__main__":
    _serve()
