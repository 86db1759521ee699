"""A save destroys no edit, and no output replaces an input."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tosac
from toolkit import FLOAT, build, draw, settled
from tosac.cli import main

SAMPLES = draw((1, 8))


@pytest.fixture(scope="module")
def in_c():
    return build(settled(nn.Linear(8, 4)), SAMPLES, "tflite-micro", formats="c")


@pytest.fixture(scope="module")
def in_float():
    return build(settled(nn.Linear(8, 4)), SAMPLES, FLOAT)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def with_a_note(text):
    return json.dumps(json.loads(text) | {"notes": ["approved for release"]}).encode()


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("CMakeLists.txt", lambda text: text + b"add_executable(firmware main.c)\n"),
        ("model_data.h", lambda text: text.replace(b"model", b"modem")),
        ("partition0.tflite", lambda data: data[::-1]),
        ("manifest.json", with_a_note),
    ],
)
def test_an_edited_file_stops_the_save(in_c, in_float, tmp_path, name, edit):
    in_c.save(tmp_path)
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    before = contents(tmp_path)
    for later in (in_c, in_float):
        with pytest.raises(tosac.TosacError, match=f"{name} in .* may have been edited"):
            later.save(tmp_path)
        assert contents(tmp_path) == before


def test_changed_line_ends_and_missing_files_are_no_edits(in_c, tmp_path):
    in_c.save(tmp_path)
    saved = contents(tmp_path)
    for name in ("model_data.h", "manifest.json"):
        (tmp_path / name).write_bytes(saved[name].replace(b"\n", b"\r\n"))
    (tmp_path / "model_selftest.c").unlink()
    in_c.save(tmp_path)
    assert contents(tmp_path) == saved


@pytest.mark.parametrize("version", ["version1", "version2", "version3", "version3_methods"])
def test_a_bundle_of_an_earlier_release_is_replaced(in_c, tmp_path, version):
    shutil.copytree(Path(__file__).parent / "bundles" / version, tmp_path / "build")
    in_c.save(tmp_path / "build")
    assert tosac.load(tmp_path / "build").report.target == "tflite-micro"


def test_a_bundle_does_not_replace_the_file_that_it_was_compiled_from(in_c, tmp_path):
    in_c.save(tmp_path)
    before = contents(tmp_path)
    again = tosac.compile(tmp_path / "partition0.tflite", target="tosa-1.0+int")
    with pytest.raises(tosac.TosacError, match=r"partition0\.tflite is an input"):
        again.save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("data", "output"), [("d/x.npz", "d/x.npz"), ("d", "d/x.npz"), ("d/x.npz", "link.npz")])
def test_results_do_not_replace_the_data(in_c, tmp_path, monkeypatch, capsys, data, output):
    monkeypatch.chdir(tmp_path)
    in_c.save("build")
    Path("d").mkdir()
    np.savez("d/x.npz", torch.cat([x for (x,) in SAMPLES]).numpy())
    Path("link.npz").symlink_to("d/x.npz")
    before = contents(Path("d"))
    with pytest.raises(SystemExit, match="1"):
        main(["run", "build", "--data", data, "-o", output])
    assert "is an input" in capsys.readouterr().err
    assert contents(Path("d")) == before


def test_results_and_reports_do_not_replace_a_bundles_files(tmp_path, capsys):
    shutil.copytree(Path(__file__).parent / "bundles" / "version1", tmp_path / "build")
    before = contents(tmp_path / "build")
    with pytest.raises(SystemExit, match="1"):
        main(["run", f"{tmp_path}/build", "--data", f"{tmp_path}/x.npy", "-o", f"{tmp_path}/build/constants.npz"])
    assert "is an input" in capsys.readouterr().err
    with pytest.raises(tosac.TosacError, match="not a report of tosac"):
        tosac.load(tmp_path / "build").save_report(tmp_path / "build" / "manifest.json")
    assert contents(tmp_path / "build") == before
