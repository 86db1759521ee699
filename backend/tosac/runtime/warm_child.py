"""Running a Python program in a process of its own, without paying for its imports each time.

A server imports the program once and forks for each run, so a crash or a hang costs only that run.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

_idle: defaultdict[tuple[int, str], list["subprocess.Popen[str]"]] = defaultdict(list)


def run_main(module: str, arguments: Sequence[str], folder: Path, timeout: float) -> int:
    """Calls `module.main(arguments)` in `folder`, and leaves its output in stdout.log and stderr.log there.

    Returns the exit code, or minus the signal that ended it. That is SIGALRM if time ran out.
    """
    # The child works in another folder, and must still find what this process would import.
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path if entry)
    idle = _idle[os.getpid(), search_path]
    try:
        server = idle.pop()
    except IndexError:
        server = _start(search_path)
    server = server if server.poll() is None else _start(search_path)
    assert server.stdin
    assert server.stdout
    reply = ""
    try:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([module, list(arguments), str(folder), timeout]), file=server.stdin, flush=True)
            reply = server.stdout.readline()
    finally:
        if not reply:  # Ctrl-C, or something killed the server
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
    if not reply:
        return -signal.SIGKILL
    idle.append(server)
    return int(reply)


def _start(search_path: str) -> "subprocess.Popen[str]":
    """The server ends when its input closes, which is when this process does."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        env=os.environ | {"PYTHONPATH": search_path, "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
        start_new_session=True,
    )


def _serve() -> None:
    for request in sys.stdin:
        module, arguments, folder, timeout = json.loads(request)
        with contextlib.suppress(Exception), contextlib.redirect_stdout(sys.stderr):  # the run will report it
            importlib.import_module(module)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            os._exit(_run(module, arguments, folder, timeout))


def _run(module: str, arguments: list[str], folder: str, timeout: float) -> int:
    try:
        os.chdir(folder)
        for descriptor, name in ((1, "stdout.log"), (2, "stderr.log")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        signal.setitimer(signal.ITIMER_REAL, max(timeout, 1e-3))
        return int(importlib.import_module(module).main(arguments) or 0)
    except SystemExit as stop:
        return int(bool(stop.code))
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


if __name__ == "__main__":
    _serve()
