"""Ctrl-C, SIGTERM and a kill leave no process and no file behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tosac.cli.stopping import stopping_on_sigterm
from tosac.runtime.folder import write_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")
PATIENCE = 120  # seconds, after which a test gives up
# It holds the interpreter's lock as native code can, so no thread in its own process could end it.
ENDLESS_VELA = """
import ctypes, os, pathlib
def main(arguments):
    pathlib.Path(os.environ["TMPDIR"]).with_name("started").touch()
    ctypes.PyDLL(None).sleep(9999)
"""
MODEL = """
import torch
from tosac.targets.ethos_u import vela
vela._PROGRAM = "endless:main"
def build():
    x = torch.ones(1, 8)
    return torch.nn.Linear(8, 8).eval(), (x,), iter([x, x])
"""
FROM_PYTHON = """
import glob, signal, model, tosac
module, example, data = model.build()
try:
    tosac.compile(module, example, target="ethos-u55-128", calibration=data)
except KeyboardInterrupt:
    children = [open(file).read() for file in glob.glob("/proc/self/task/*/children")]
    print("left:", "".join(children), signal.getsignal(signal.SIGTERM).name)
"""
COMMAND = ["-m", "tosac.cli", "compile", "model.py:build", "-t", "ethos-u55-128", "-o", "build"]
IN_ONE_THREAD = """
from tosac.runtime.child import borrowed
from tosac.runtime.disk import temporary_folder
import os, time
with temporary_folder("test") as folder, borrowed("test") as child:
    if not os.fork():  # as a data loader's worker does, and this one outlives its parent
        os.read(0, 1)
        os._exit(0)
    child.call("endless:main", [], folder=folder)
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start(arguments, folder):
    for name, text in {"endless.py": ENDLESS_VELA, "model.py": MODEL}.items():
        (folder / name).write_text(text)
    (folder / "tmp").mkdir()
    packages = os.pathsep.join([str(folder), *sys.path])
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "tmp"), "PYTHONPATH": packages},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
    )


@pytest.mark.parametrize(
    ("arguments", "sent", "code"),
    [
        (["-c", FROM_PYTHON], signal.SIGINT, 0),
        (["-c", FROM_PYTHON], signal.SIGTERM, -signal.SIGTERM),
        (COMMAND, signal.SIGTERM, 143),
        (["-c", IN_ONE_THREAD], signal.SIGKILL, -signal.SIGKILL),
    ],
    ids=["ctrl-c", "sigterm", "sigterm to the command", "kill"],
)
def test_nothing_outlasts_a_signal(arguments, sent, code, tmp_path):
    with start(arguments, tmp_path) as job:
        try:
            wait_until(lambda: (tmp_path / "started").exists() or job.poll() is not None)
            lists = Path(f"/proc/{job.pid}/task").glob("*/children")
            children = [pid for file in lists for pid in file.read_text().split()]
            ours = [pid for pid in children if b"\0-P\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]
            assert len(ours) > 1 and list(tmp_path.glob("tmp/tosac-*"))
            job.send_signal(sent)
            assert job.wait(PATIENCE) == code
            if code < 0:
                wait_until(lambda: not any(map(is_running, ours)))
            assert not any(map(is_running, ours)) and not list(tmp_path.glob("tmp/tosac-*"))
            assert code or job.stdout.read().split() == [b"left:", b"SIG_DFL"]
        finally:
            job.kill()


def bundle(text):
    return {"manifest.json": json.dumps({"format_version": 1, "partitions": [], "files": ["a"]}).encode(), "a": text}


@pytest.mark.parametrize("has_an_earlier_one", [False, True])
def test_a_save_that_is_killed_halfway_is_undone(has_an_earlier_one, tmp_path):
    output = tmp_path / "outputs" / "bundle"
    if has_an_earlier_one:
        write_folder(output, bundle(b"earlier"))
    code = f"""
import os, pathlib, signal
from tosac.runtime import folder
def move(source, destination, move=folder.move):
    move(source, destination)
    if destination == pathlib.Path({str(output.resolve() / "a")!r}):
        os.kill(os.getpid(), signal.SIGTERM)
folder.move = move
folder.is_edited = lambda *_: False
folder.write_folder({str(output)!r}, {bundle(b"later")!r})
"""
    with start(["-c", code], tmp_path) as job:
        assert job.wait(PATIENCE) == -signal.SIGTERM
    if has_an_earlier_one:
        wait_until(lambda: not list(output.glob(".tosac-*")))
        assert {file.name: file.read_bytes() for file in output.iterdir()} == bundle(b"earlier")
    else:
        wait_until(lambda: not output.parent.exists())


@pytest.mark.parametrize("own", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_the_command_leaves_a_programs_own_handler_alone(own):
    earlier = signal.signal(signal.SIGTERM, own)
    try:
        with stopping_on_sigterm():
            assert (signal.getsignal(signal.SIGTERM) is own) == (own is not signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, earlier)
