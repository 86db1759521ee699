import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tosac.runtime import child as children
from tosac.runtime.child import ChildFailed, borrowed

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def test_a_child_is_kept_and_leaves_the_folder_of_each_call(tmp_path):
    with borrowed("test") as child:
        number = child.call("os:getpid")[0]
        assert child.call("os:getcwd", folder=str(tmp_path))[0] == str(tmp_path.resolve())
        assert child.call("os:getcwd")[0] not in (str(tmp_path.resolve()), str(Path.cwd()))
        assert child.call("builtins:print", "\u65e5\r") == (None, "\u65e5\n")
    with borrowed("test", most_calls=1) as child:
        assert child.call("os:getpid")[0] == number
    assert child.process.poll() is not None


@on_posix
def test_a_stopped_child_is_ended_even_while_its_input_is_full():
    start = time.monotonic()
    with pytest.raises(ChildFailed) as failure, borrowed("test") as child:
        child.process.send_signal(signal.SIGSTOP)
        child.call("builtins:len", bytes(1 << 22), timeout=0.2)
    assert failure.value.timed_out and time.monotonic() - start < 5 and child.process.poll() is not None


@on_posix
def test_a_host_that_reaps_its_children():
    earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(ChildFailed), borrowed("test") as child:
            assert child.call("operator:add", 1, 2, timeout=60)[0] == 3
            child.call("os:_exit", 3)
        with borrowed("test", most_calls=1) as child:
            assert child.call("operator:add", 1, 2, timeout=float("inf"))[0] == 3
    finally:
        signal.signal(signal.SIGCHLD, earlier)


def test_a_child_needs_nothing_that_windows_lacks(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys, subprocess\n"
        "sys.modules.update(fcntl=None, resource=None)\n"
        "for module, names in ((os, 'fork killpg'), (signal, 'alarm setitimer SIGALRM SIGKILL')):\n"
        "    for name in names.split(): vars(module).pop(name, None)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for module, name in ((os, "killpg"), (signal, "SIGALRM")):
        monkeypatch.delattr(module, name, raising=False)
    with pytest.raises(ChildFailed, match="no reason") as failure, borrowed("test") as child:
        assert child.call("builtins:eval", "hasattr(os, 'fork')", timeout=60)[0] is False
        child.call("time:sleep", 99, timeout=0.1)
    assert failure.value.crash == "did not finish in 0.1 s"


def test_a_crash_on_windows_is_told_from_an_exit():
    assert [children._crash(code) for code in (1, 0xC0000005)] == ["", "crashed (status 0xc0000005)"]


def test_a_child_that_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    with pytest.raises(ChildFailed) as failure, borrowed("never started"):
        pass
    assert "could not be started" in failure.value.crash
