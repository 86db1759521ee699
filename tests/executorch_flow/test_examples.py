import runpy
from pathlib import Path

import pytest

pytest.importorskip("executorch")

import torch

import tosac
from executorch_flow.flow import Pte

ROOT = Path(__file__).parents[2]


def test_switching_from_arms_partitioner(tmp_path):
    assert runpy.run_path(ROOT / "examples/executorch_switch.py")["main"](tmp_path / "model.pte") < 0.05
    pte = Pte((tmp_path / "model.pte").read_bytes())
    assert (pte.backends, len(pte.operators)) == (["EthosUBackend"], 2)


def test_training_for_two_targets(tmp_path):
    pytest.importorskip("sklearn")
    pytest.importorskip("tflite_micro")
    scores = runpy.run_path(ROOT / "examples/qat_digits.py")["main"](tmp_path)
    assert min(scores.values()) > 0.95
    tosa, tflite = (tosac.load(tmp_path / target) for target in ("ethos-u55-128", "tflite-micro"))
    (first,), (second,) = tosa.report.partitions, tflite.report.partitions
    assert "tosa" in first.files and "tflite" in second.files
    grids = [[(port.scale, port.zero_point) for port in each.inputs + each.outputs] for each in (first, second)]
    assert grids[0] == grids[1]
    x = torch.rand(1, 1, 8, 8)
    assert (tosa(x) - tflite(x)).abs().max() <= 2.01 * first.outputs[0].scale


def test_the_suite_script(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["executorch_suite.py", "--every", "12", "add", "relu"])
    assert runpy.run_path(ROOT / "scripts/executorch_suite.py")["main"]() == 0
    count, _, delegated, outcome = capsys.readouterr().out.split()
    assert (count, outcome) == (delegated, "delegated")
