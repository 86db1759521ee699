"""Waiting for other processes, in such a way that none of them outlasts whoever waits."""

import contextlib
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor

from tosac.runtime.janitor import if_killed

SIGKILL = 9  # Windows has no name for it, and ends a process on any such number.


class _Crew:
    """The processes that the threads of one pool are waiting for."""

    def __init__(self) -> None:
        self.processes: set[subprocess.Popen[bytes]] = set()
        self.is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True
        for process in self.processes.copy():
            process.kill()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise CancelledError


_thread = threading.local()


@contextlib.contextmanager
def workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose work ends at once on an exception. Ctrl-C reaches only the main thread, which would wait for it."""
    crew = _Crew()
    with ThreadPoolExecutor(count, initializer=setattr, initargs=(_thread, "crew", crew)) as pool:
        try:
            yield pool
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            crew.stop()
            raise


@contextlib.contextmanager
def waiting_for(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Within the block, it is killed if this process ends, or if this thread's pool does."""
    crew = getattr(_thread, "crew", None) or _Crew()
    crew.processes.add(process)
    try:
        crew.raise_if_stopped()
        with if_killed("os:kill", process.pid, SIGKILL):
            yield
    finally:
        crew.processes.discard(process)
    crew.raise_if_stopped()  # It may have been killed just as it answered.
