import sys

import pytest
import torch
from torch import nn

import tosac
from toolkit import FLOAT, INTEGER, U85, Net, build, draw
from tosac.targets import vgf

SAMPLES = draw((1, 8), count=2)


def test_each_partition_gets_a_file_with_its_own_weights(tmp_path):
    pytest.importorskip("model_converter")
    first, second = nn.Linear(8, 8), nn.Linear(8, 4)
    model = Net(lambda a, b, x: b(a(x).sort().values), first, second).eval()
    build(model, SAMPLES, FLOAT, formats="vgf").save(tmp_path)
    for partition, layer in zip(tosac.load(tmp_path).report.partitions, (first, second), strict=True):
        data = (tmp_path / partition.files["vgf"]).read_bytes()
        assert data.startswith(b"VGF1") and layer.weight.detach().numpy().tobytes() in data


def test_a_refusal_has_the_converters_words():
    pytest.importorskip("model_converter")
    with pytest.raises(
        tosac.TosacError, match=r"converter failed with exit code -?\d+: (?!it gave no reason).*a\.tosa"
    ):
        vgf.vgf_of(b"not a flatbuffer", "a.tosa")


def test_a_converter_that_takes_too_long_is_stopped(monkeypatch):
    pytest.importorskip("model_converter")
    monkeypatch.setattr(vgf, "_SECONDS", 0)
    with pytest.raises(tosac.TosacError, match=r"did not finish.*a\.tosa"):
        vgf.vgf_of(b"", "a.tosa")


@pytest.mark.parametrize("target, reason", [(INTEGER, r'pip install "tosac\[vgf\]"'), (U85, "has no vgf format")])
def test_a_missing_extra_or_another_target_is_refused_before_any_work(monkeypatch, target, reason):
    monkeypatch.setitem(sys.modules, "model_converter", None)
    with pytest.raises(tosac.TosacError, match=reason):
        tosac.compile(nn.Tanh(), torch.ones(1), target=target, calibration="absent", formats=["vgf"])
