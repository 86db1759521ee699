"""Calling functions in a child process, because outside compilers and runtimes can crash, exit or hang.

A child stays for later calls, so its imports are paid for once. It runs this file, which imports nothing of tosac's.
"""

import contextlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

_ANSWERED = 200  # a fork's exit code, which no library's own exit() is likely to use
_idle: defaultdict[tuple[int, str, str], list["Child"]] = defaultdict(list)


class ChildFailed(Exception):
    def __init__(self, log: str, ended_by: int = 0) -> None:
        """`ended_by` is a signal. Without one, the log ends with the function's error."""
        self.log, self.timed_out = log, ended_by == signal.SIGALRM
        self.crash = f"crashed ({signal.strsignal(ended_by)})" if ended_by else ""

    def __str__(self) -> str:
        lines = [line for line in self.log.splitlines() if line.strip() and not line.startswith("INFO:")]
        return textwrap.shorten("; ".join(lines[-3:]), 500).rstrip(".") or "it gave no reason"


class Child:
    """Its process ends when its input closes, which is when this one does."""

    def __init__(self, search_path: str) -> None:
        self.holds: object = None  # for a caller to note what it has loaded there
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lasts as long as the child)
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | {"PYTHONPATH": search_path, "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )

    def call(
        self, function: str, *arguments: Any, timeout: float | None = None, folder: str = os.sep
    ) -> tuple[Any, str]:
        """What "module:function" returns and prints. With a `timeout` it runs in a fork of its own, in `folder`."""
        assert self.process.stdin and self.process.stdout
        self._log.truncate(self._log.seek(0))
        try:
            apart = None if timeout is None else (folder, timeout, dict(os.environ))
            pickle.dump((function, arguments, apart), self.process.stdin)
            self.process.stdin.flush()
            worked, answer = pickle.load(self.process.stdout)
        except BaseException as error:  # After Ctrl-C too, or the next caller would get this answer.
            has_ended = isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError)
            if not has_ended:
                os.killpg(self.process.pid, signal.SIGKILL)
            code = self.process.wait()
            raise ChildFailed(self._printed(), max(-code, 0)) if has_ended else error from None
        if not worked:
            raise ChildFailed(self._printed())
        return answer, self._printed()

    def _printed(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


@contextlib.contextmanager
def borrowed(purpose: str) -> Iterator[Child]:
    """A child that no other thread is using, and that finds the packages which this process would import."""
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path if entry)
    idle, child = _idle[os.getpid(), purpose, search_path], None
    with contextlib.suppress(IndexError):
        child = idle.pop()
    child = child if child and child.process.poll() is None else Child(search_path)
    try:
        yield child
    finally:
        idle.append(child)


def _serve() -> None:
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code prints, and that must not reach the pipe.
    while requests.peek(1):
        name, arguments, apart = pickle.load(requests)
        if apart is None:
            _answer(name, arguments, answers)
            continue
        with contextlib.suppress(Exception):  # The fork will report it.
            pkgutil.resolve_name(name)
        if not (fork := os.fork()):
            folder, timeout, environment = apart
            os.chdir(folder)
            os.environ.update(environment)
            signal.setitimer(signal.ITIMER_REAL, max(timeout, 1e-3))
            _answer(name, arguments, answers)
            os._exit(_ANSWERED)
        if (code := os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])) != _ANSWERED:
            os.kill(os.getpid(), max(-code, 0))  # The parent learns how the fork ended from how this process does.
            return


def _answer(name: str, arguments: Sequence[Any], answers: IO[bytes]) -> None:
    try:
        answer = True, pkgutil.resolve_name(name)(*arguments)
    except SystemExit as stop:
        answer = not stop.code, None
        print(stop.code if isinstance(stop.code, str) else "")
    except Exception as error:
        answer = False, None
        print(f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    pickle.dump(answer, answers)
    answers.flush()


if __name__ == "__main__":
    _serve()
