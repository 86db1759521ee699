"""A scale for each channel of a port, where one scale would lose the result and nowhere else."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tosac
from toolkit import U55, U85, Net, assert_whole, build, decibels, draw, settled

RELEASED = Path(__file__).parents[1] / "bundles" / "version2"
MEAN, STD = torch.tensor([101_000, 20, 0, -40, 9.8]), torch.tensor([800, 1, 0.01, 50, 0.2])


def readings(*shape):
    return lambda: torch.randn(*shape, 5) * STD + MEAN


def standardizing(layer):
    return Net(lambda layer, x: layer((x - MEAN) / STD), layer)


def behind_a_norm():
    model = settled(nn.Sequential(nn.BatchNorm1d(5), nn.Conv1d(5, 4, 3, padding=1)))
    model[0].running_mean, model[0].running_var = MEAN.clone(), STD**2
    return model


def detection(boxes, scores, x):
    return torch.cat([boxes(x).flatten(2).sigmoid() * 400, scores(x).flatten(2).sigmoid()], 1)


def read_in_parts(layer, x):
    return layer((x[:, 1:] - MEAN[1:]) / STD[1:]) + (x[:, :1] - MEAN[0]) / 800


DETECTOR = Net(detection, nn.Conv2d(8, 4, 1), nn.Conv2d(8, 3, 1))
INPUTS = {
    "rows": (settled(standardizing(nn.Linear(5, 3))), readings(1)),
    "windows": (behind_a_norm(), lambda: readings(1, 12)().mT.contiguous()),
    "slices": (settled(Net(read_in_parts, nn.Linear(4, 3))), readings(2)),
}


@pytest.mark.parametrize("target", [U55, U85, "tflite-micro", "neutron-imxrt700"])
@pytest.mark.parametrize("name", INPUTS)
def test_raw_readings_keep_their_result(name, target):
    model, one = INPUTS[name]
    samples = draw(one, count=60)
    compiled = build(model, samples[:50], target, npu_compiler=target != "neutron-imxrt700", check=True)
    assert_whole(compiled)
    (port,) = compiled.report.partitions[0].inputs
    assert port.scale is None and len(port.scales) == len(port.zero_points) == port.shape[port.axis] == 5
    assert decibels(model, compiled, samples[50:]) > 25 and compiled.verify(samples[50:]).passed
    assert not compiled.report.warnings and "has a scale for each channel" in str(compiled.report)


@pytest.mark.parametrize("target", [U55, "tflite-micro"])
@pytest.mark.parametrize("transposed", [False, True])
def test_boxes_and_scores_share_an_output(target, transposed):
    model = settled(Net(lambda inner, x: inner(x).mT if transposed else inner(x), DETECTOR))
    samples = draw((1, 8, 4, 4), count=12)
    compiled = build(model, samples[:8], target, npu_compiler=True, check=True)
    (partition,) = compiled.report.partitions
    assert partition.inputs[0].scale and partition.outputs[0].scales and not compiled.report.warnings
    error = (model(*samples[-1]) - compiled(*samples[-1])).abs().amax((0, 1 if transposed else 2))
    assert error[:4].max() < 8 and error[4:].max() < 0.02


def test_a_wider_port_has_its_channels_too():
    model, samples = INPUTS["rows"][0], draw(readings(1), count=60)
    compiled = build(model, samples[:50], U85, min_sqnr_db=42)
    assert compiled.report.partitions[0].inputs[0].dtype == "int16" and decibels(model, compiled, samples[50:]) > 40


@pytest.mark.parametrize(
    ("model", "one"),
    [
        (nn.Linear(5, 3), lambda: torch.randn(1, 5) * STD),  # the small channels hardly count
        (Net(lambda x: x.sort().values.tanh()), readings(1)),  # the host reads it
        (Net(lambda fc, x: fc(x) - 200, nn.Linear(5, 30)), (1, 5)),
        (Net(lambda fc, x: (9 * fc(x)).softmax(1), nn.Linear(5, 30)), (1, 5)),
    ],
)
def test_other_ports_stay_as_they_were(model, one):
    compiled = build(settled(model), draw(one, count=40), U55)
    assert all(port.scale for each in compiled.report.partitions for port in (*each.inputs, *each.outputs))


def test_the_second_format_still_opens():
    with np.load(RELEASED.with_suffix(".npz")) as recorded:
        for runtime in ("default", "reference", "npu"):
            for x, y in zip(recorded["inputs"], recorded["outputs"], strict=True):
                np.testing.assert_allclose(tosac.load(RELEASED).on(runtime)(x), y, rtol=1e-6)
    assert tosac.load(RELEASED).report.to_json()["format_version"] == 2


@pytest.mark.parametrize("change", [{"axis": 9}, {"axis": None}, {"scales": [1.0]}, {"scale": 1.0, "zero_point": 0}])
def test_channels_that_do_not_fit_their_port_are_refused(change, tmp_path):
    tosac.load(RELEASED).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["partitions"][0]["inputs"][0] |= change
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(tosac.TosacError, match="damaged"):
        tosac.load(tmp_path)
