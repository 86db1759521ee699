"""tosac inside other programs, on full disks, and as far as Windows can be imitated here."""

import copy
import errno
import io
import json
import logging
import os
import pickle
import random
import subprocess
import sys
import threading
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tosac
from toolkit import FLOAT, INTEGER, KEEP_ON_THE_HOST, U55, Net, OnTheHost, build, draw, settled
from tosac.cli import main
from tosac.frontend.capture.isolation import quiet_tracing
from tosac.runtime import bundle, disk, folder

SAMPLES = draw((1, 8), count=2)
X = SAMPLES[0][0]


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 8))

    def forward(self, x):
        return {"\u65e5": self.total.add_(x) * 2}


@pytest.fixture(scope="module")
def pair():
    return [build(settled(nn.Linear(8, 4), seed), SAMPLES, FLOAT) for seed in (0, 1)]


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_keeps_earlier_outputs_and_reports(pair, tmp_path, monkeypatch, capsys):
    pair[0].save(tmp_path / "b")
    np.save(tmp_path / "x.npy", X)
    earlier = [tmp_path / "y.npz", tmp_path / "report.html"]
    for file in earlier:
        file.write_bytes(b"<title>tosac: earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(SystemExit, match="1"):
        main(["run", str(tmp_path / "b"), "--data", str(tmp_path / "x.npy"), "-o", str(earlier[0])])
    with pytest.raises(tosac.TosacError, match="No space"):
        pair[0].save_report(earlier[1])
    assert "No space" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 4
    assert {file.read_bytes() for file in earlier} == {b"<title>tosac: earlier"}


@pytest.mark.parametrize("target, data", [(U55, SAMPLES), (INTEGER, iter(SAMPLES))])
def test_a_full_temporary_folder(monkeypatch, target, data):
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(tosac.TosacError, match=r"temporary folder: No space.*TMPDIR"):
        tosac.compile(nn.Tanh().eval(), X, target=target, calibration=data)


def test_a_load_that_a_save_overtakes_gives_the_new_bundle(pair, tmp_path, monkeypatch):
    pair[0].save(tmp_path)
    pending = [pair[1]]

    def read_then_save(*arguments):
        data = folder.read_member(*arguments)
        while pending:
            pending.pop().save(tmp_path)
        return data

    monkeypatch.setattr(bundle, "read_member", read_then_save)
    assert tosac.load(tmp_path)(X).equal(pair[1](X))


def test_two_savers_and_a_loader(pair, tmp_path):
    pair[0].save(tmp_path)
    names, failures = sorted(tmp_path.iterdir()), []

    def keep_saving(compiled):
        try:
            for _ in range(15):
                compiled.save(tmp_path)
        except tosac.TosacError as error:
            failures.append(error)

    savers = [threading.Thread(target=keep_saving, args=[each]) for each in pair]
    for saver in savers:
        saver.start()
    while any(saver.is_alive() for saver in savers):
        result = tosac.load(tmp_path)(X)
        assert any(result.equal(each(X)) for each in pair)
    assert not failures and sorted(tmp_path.iterdir()) == names


def test_the_advice_for_a_damaged_manifest_works(pair, tmp_path):
    pair[0].save(tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(tosac.TosacError, match="into an empty folder"):
        tosac.load(tmp_path)


@pytest.mark.parametrize("refusals", [2, 99])
def test_replacing_a_file_that_windows_holds_open(pair, tmp_path, monkeypatch, refusals):
    pair[0].save(tmp_path)
    replace, left = Path.replace, iter(range(refusals))

    def as_on_windows(source, destination):
        if source == tmp_path / "partition0.tosa" and next(left, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied", str(source), None, str(destination))
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(disk, "_PAUSES", (0, 0, 0))
    if refusals == 2:
        pair[1].save(tmp_path)
    else:
        with pytest.raises(tosac.TosacError, match=r"partition0\.tosa may be open in another program"):
            pair[1].save(tmp_path)
    assert tosac.load(tmp_path)(X).equal(pair[refusals == 2](X))


@pytest.mark.parametrize("name", ["aux", "NUL.html", "com1/inner", "a:b"])
def test_names_that_windows_reserves(pair, tmp_path, monkeypatch, name):
    monkeypatch.setattr(disk, "_IS_WINDOWS", True)
    for save in (pair[0].save, pair[0].save_report):
        with pytest.raises(tosac.TosacError, match="Windows reserves"):
            save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_command_line_without_posix_modules_and_on_a_narrow_console(tmp_path):
    build(Summing().eval(), SAMPLES, FLOAT).save(tmp_path)
    code = (
        "import subprocess, sys; sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'termios', 'pwd', 'grp']));"
        "from tosac.cli import main; main(sys.argv[1:])"
    )
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", code, "inspect", tmp_path], capture_output=True, env=narrow)
    assert done.returncode == 0 and rb"\u65e5" in done.stdout, done.stderr


@pytest.mark.parametrize("path", [None, "a\0b", "x" * 300])
def test_what_cannot_be_a_path(pair, path):
    for use in (pair[0].save, pair[0].save_report, tosac.load, pair[0].verify):
        with pytest.raises(tosac.TosacError, match="path"):
            use(path)


@pytest.mark.parametrize("option", ["formats", "example_kwargs", "targets", "progress"])
def test_an_option_of_the_wrong_type(option):
    with pytest.raises(tosac.TosacError, match=f"{option}= takes"):
        tosac.compile_all(nn.Tanh().eval(), X, **{"targets": [FLOAT], option: 3})


def test_tracing_silences_only_its_own_thread(monkeypatch, caplog):
    def speak(who):
        warnings.warn(who, stacklevel=1)
        logging.getLogger("app").error(who)
        print(who, file=sys.stderr)

    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    other = threading.Thread(target=speak, args=["other"])
    with warnings.catch_warnings(record=True, action="always") as raised:
        filters, factory = list(warnings.filters), logging.getLogRecordFactory()
        with quiet_tracing():
            speak("tracer")
            other.start()
            other.join()
        assert (warnings.filters, logging.getLogRecordFactory(), sys.stderr) == (filters, factory, stderr)
    assert [str(each.message) for each in raised] == caplog.messages == stderr.getvalue().split() == ["other"]


def test_another_threads_random_numbers_do_not_repeat():
    inside, drawn = threading.Event(), threading.Event()

    def trace():
        with quiet_tracing():
            inside.set()
            drawn.wait(10)

    (tracer := threading.Thread(target=trace)).start()
    inside.wait(10)
    first = random.random(), np.random.rand(), float(torch.rand(()))
    drawn.set()
    tracer.join()
    assert not {random.random(), np.random.rand(), float(torch.rand(()))} & set(first)


def test_autocast_changes_nothing():
    model = settled(nn.Sequential(nn.Linear(8, 8), OnTheHost(lambda layer, x: layer(x), nn.Linear(8, 4))))
    expected = build(model, SAMPLES, INTEGER, overrides=KEEP_ON_THE_HOST)(X)
    with torch.autocast("cpu"):
        assert build(model, SAMPLES, INTEGER, overrides=KEEP_ON_THE_HOST)(X).equal(expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_carries_the_state_on_by_itself(clone):
    model = Summing().eval()
    compiled = tosac.compile_methods({"a": (model, X), "b": (model, X)}, target=FLOAT, check=False)
    compiled["a"](X)
    both, one = clone(compiled), clone(compiled["a"])
    for method, calls in ((both["a"], 2), (both["b"], 3), (one, 2), (compiled["b"], 2)):
        torch.testing.assert_close(method(X)["\u65e5"], 2 * calls * X)


def test_an_edited_host_call(tmp_path):
    build(Net(lambda x: (x * 2).lgamma()), SAMPLES, FLOAT).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["program"]["steps"][1]["call"]["args"][0]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tosac.TosacError, match=r"CPU operator aten\.lgamma"):
        tosac.load(tmp_path)(X)


def test_pytorch_running_out_of_memory():
    with pytest.raises(tosac.TosacError, match="Out of memory"):
        tosac.compile(nn.Tanh().eval(), X, target=INTEGER, calibration=(torch.empty(1 << 60) for _ in "a"))


def test_an_uneven_pool_of_a_long_axis_needs_little_memory():
    model, samples = Net(lambda x: F.adaptive_avg_pool1d(x, 1501)), draw((1, 2, 16000), count=1)
    tracemalloc.start()
    compiled, (_, peak) = build(model, samples, FLOAT), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 << 20 and not compiled.report.host_ops
    torch.testing.assert_close(compiled(*samples[0]), model(*samples[0]))
