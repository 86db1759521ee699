"""tosac reads each .tflite file that it writes back to the function that the file's runtime computes."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import tosac
from catalogue import EVERYWHERE
from toolkit import KEEP_ON_THE_HOST, Net, OnTheHost, build, draw, settled
from tosac.runtime.litert import Interpreter
from tosac_serializer.tflite import read_tflite

pytest.importorskip("tflite_micro")

MODES = {
    "float": ("tflite", {}),
    "int8": ("tflite", {}),
    "int16": ("tflite", {"activations": "int16"}),
    "micro": ("tflite-micro", {}),
    "micro-int16": ("tflite-micro", {"activations": "int16"}),
    "neutron": ("neutron-imxrt700", {}),
}


def written(model, samples, mode, **more):
    target, options = MODES[mode]
    if mode == "float":
        return tosac.compile(model, samples[0], target=target, check=False, **more)
    return build(model, samples, target, **options, **more)


def stored_input(value, generator):
    if value.type.quant:
        least, greatest = value.dtype.limits
        return generator.normal(value.type.quant.zero_point, greatest / 5, value.shape).clip(least, greatest)
    return generator.uniform(0.3, 2, value.shape)


def worst_error(data, mode, folder):
    """The root mean square, as a share of the output's own. Kernels round in their own ways, so one step is free."""
    (path := folder / "written.tflite").write_bytes(data)
    graph, generator = read_tflite(data), np.random.default_rng(0)
    arrays = [np.asarray(stored_input(value, generator)).astype(value.dtype.numpy) for value in graph.inputs]
    expected = Interpreter(data, "litert" if MODES[mode][0] == "tflite" else "micro")(arrays)
    target = "tosa-1.0+fp" if mode == "float" else "tosa-1.0+int+fp+int16"
    actual = tree_leaves(tosac.compile(path, tuple(arrays), target=target, check=False)(*arrays))
    errors = [0.0]
    for value, ours, theirs in zip(graph.outputs, actual, expected, strict=True):
        assert (ours.numpy().dtype, tuple(ours.shape)) == (theirs.dtype, theirs.shape)
        quant = value.type.quant
        difference = np.abs(ours.numpy().astype(float) - theirs) - (1 if quant else 0)
        size = np.linalg.norm(theirs.astype(float) - (quant.zero_point if quant else 0))
        errors.append(np.linalg.norm(difference.clip(0)) / max(size, 1e-9))
    return np.max(errors)


SAMPLE = [
    ("activations", "micro"),
    ("gelu_tanh", "int16"),
    ("extremes", "float"),
    ("trilinear", "micro-int16"),
    ("step_function", "int8"),
    ("bytes", "micro"),
    ("labels_as_floats", "int8"),
    ("rms_norm_then_linear", "micro"),
    ("transposed_dilated", "neutron"),
]


@pytest.mark.parametrize(("name", "mode"), SAMPLE)
def test_a_partition(name, mode, tmp_path):
    model, *inputs = EVERYWHERE[name]
    written(settled(model), draw(*inputs), mode).save(tmp_path)
    assert worst_error((tmp_path / "partition0.tflite").read_bytes(), mode, tmp_path) < 0.02


@pytest.mark.parametrize("mode", ["int8", "micro"])
def test_a_split_models_one_file(mode, tmp_path):
    def forward(first, host, second, x):
        return second(host(first(x)))

    between = OnTheHost(lambda y: torch.where(y > 0.3, y, y.sin()).flip(0))
    model = settled(Net(forward, torch.nn.Linear(8, 8), between, torch.nn.Linear(8, 4)))
    written(model, draw((4, 8)), mode, overrides=KEEP_ON_THE_HOST, formats="tflite").save(tmp_path)
    assert worst_error((tmp_path / "model.tflite").read_bytes(), mode, tmp_path) < 0.02
