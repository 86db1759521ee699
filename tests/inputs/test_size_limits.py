"""Past a limit, the refusal names it, and needs next to no memory."""

import subprocess
import sys
import textwrap
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import tosac
from toolkit import FLOAT, INTEGER

GIB = 1 << 30


def hollow(path, size):
    """A sparse file."""
    with path.open("wb") as file:
        file.truncate(size)
    return path


def test_models_and_samples_under_a_cap_on_memory():
    script = """
        import resource, pathlib, torch, tosac
        from torch import nn

        def layers(count, width):
            model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(count)))
            for layer in model:
                layer.weight = nn.Parameter(torch.zeros(1).expand(width, width))
            return model, torch.ones(1, width)

        class Outer(nn.Module):
            def forward(self, x):
                return (x * torch.ones(60000, 60000)).sum(0)

        tosac.compile(*layers(1, 4), target="tosa-1.0+fp", check=False)
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
        wide = torch.zeros(1).expand(1, 2**29)
        for model, x in (layers(1, 24000), layers(9, 16384), (nn.ReLU(), wide), (Outer(), torch.ones(60000))):
            try:
                tosac.compile(model, x, target="tosa-1.0+fp")
            except tosac.TosacError as error:
                print(error)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=True)
    constant, model, sample, tensor = done.stdout.splitlines()
    assert constant.startswith("0.weight takes 2.1 GiB, and the limit is 2 GiB")
    assert model.startswith("The model takes 9.0 GiB, and the limit is 8 GiB")
    assert sample.startswith("One sample of the model's inputs takes 2.0 GiB")
    assert "[60000, 60000], and the limit for one tensor is 2,147,483,647 values" in tensor


@pytest.mark.parametrize("name, limit", [("model.pt2", 8), ("model.onnx", 2), ("model.tflite", 2)])
def test_model_files(tmp_path, name, limit):
    with pytest.raises(tosac.TosacError, match=f"{name} takes 9.0 GiB, and the limit is {limit} GiB"):
        tosac.compile(hollow(tmp_path / name, 9 * GIB), target=FLOAT)


def test_external_data(tmp_path):
    onnx = pytest.importorskip("onnx")
    weight = onnx.numpy_helper.from_array(np.ones(4, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], [weight]))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    hollow(tmp_path / "data", 9 * GIB)
    with pytest.raises(tosac.TosacError, match=r"external data of .* takes 9\.0 GiB"):
        tosac.compile(tmp_path / "model.onnx", target=FLOAT)


def packed_arrays(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", b"")
        archive.filelist[0].file_size = 9 * GIB
    return path


def packed_recording(path):
    """Its header tells of 2^32 samples."""
    soundfile.write(path, np.zeros(16, np.int16), 16000)
    data = bytearray(path.read_bytes())
    data[21:26] = (data[21] & 0xF0 | 1, 0, 0, 0, 0)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    "name, make",
    [
        ("data.npz", packed_arrays),
        ("data.flac", packed_recording),
        ("data.csv", lambda path: hollow(path, 9 * GIB)),
        ("data.pt", lambda path: hollow(path, 9 * GIB)),
    ],
)
def test_data_files(tmp_path, name, make):
    with pytest.raises(tosac.TosacError, match=f"{name} takes .* and the limit is 8 GiB"):
        tosac.compile(nn.Tanh(), torch.ones(1, 4), target=INTEGER, calibration=make(tmp_path / name))


def test_images(tmp_path):
    Image.new("1", (14000, 14000)).save(tmp_path / "wall.png")
    with pytest.raises(tosac.TosacError, match="more than 178,956,970 pixels"):
        tosac.compile(nn.Tanh(), torch.ones(1, 3, 8, 8), target=INTEGER, calibration=tmp_path)
