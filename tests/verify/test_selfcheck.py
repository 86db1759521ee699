import re
import warnings

import pytest
import torch
from torch import nn

import tosac
from tosac.runtime.simulator import Simulator, Unpredictable

INT, INT16 = "tosa-1.0+int", "tosa-1.0+int+int16"


def build(model, samples, target=INT, **options):
    return tosac.compile(model, samples[0], target=target, calibration=samples, **options)


def test_a_good_compile_gives_its_figure_and_no_warning(net, images, tmp_path):
    with warnings.catch_warnings(action="error", category=tosac.TosacWarning):
        compiled = build(net, images)
    compiled.save(tmp_path)
    assert tosac.load(tmp_path).report.sqnr_db == {"output": compiled.verify(images[:3]).outputs[0].sqnr_db}
    assert build(net, images, check=False).report.sqnr_db == {}


def test_a_poor_result_names_the_worst_layer_at_the_callers_line(outlier, rows):
    with pytest.warns(
        tosac.TosacWarning, match=r"output is only .* worst layer is squeeze \(linear, .*py:\d+\)"
    ) as seen:
        compiled = build(outlier, rows)
    assert compiled.report.warnings == (str(seen[-1].message),) and seen[-1].filename == __file__


def test_a_float_compile_is_checked_on_its_example_if_it_has_one(net, images):
    program = torch.export.export(net, (images[0],))
    assert tosac.compile(program, target="tosa-1.0+fp").report.sqnr_db["output"] > 100
    program.example_inputs = None
    assert tosac.compile(program, target="tosa-1.0+fp").report.sqnr_db == {}


def test_unlike_ranges_in_one_scale(rows):
    class Detector(nn.Module):
        def forward(self, x):
            return torch.cat([x * 300, x.sigmoid()], 1)

    with pytest.warns(tosac.TosacWarning, match="cat .* very unlike range"):
        build(Detector().eval(), rows)
    assert not build(Detector().eval(), rows, INT16, activations="int16").report.warnings


@pytest.mark.parametrize("error", [Unpredictable("ADD has an unpredictable result"), MemoryError("no room")])
def test_a_check_that_cannot_finish_is_a_warning(net, images, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(Simulator, "trace", fail)
    with pytest.warns(tosac.TosacWarning, match=str(error)):
        assert build(net, images).report.partitions


def test_min_sqnr_widens_only_what_it_must(outlier, rows):
    compiled = build(outlier, rows, INT16, min_sqnr_db=25)
    assert compiled.verify([torch.randn(16, 32) for _ in range(4)], min_sqnr_db=25).passed
    assert compiled.report.partitions[0].inputs[0].dtype == "int8"
    assert "with int16 activations in" in str(compiled.report) and not compiled.report.warnings


def test_min_sqnr_states_its_cost_in_cycles(outlier, rows):
    plain = build(outlier, rows, "ethos-u85-256", check=False).report
    widened = build(outlier, rows, "ethos-u85-256", min_sqnr_db=25).report
    assert f"from {plain.cycles:,} to {widened.cycles:,}" in str(widened)


def test_min_sqnr_leaves_a_good_model_alone(net, images):
    widened = build(net, images, INT16, min_sqnr_db=20).report
    assert widened.partitions == build(net, images, INT16).report.partitions and "no layer widened" in str(widened)


@pytest.mark.parametrize(("target", "why", "least"), [(INT16, "wherever they help", 30), (INT, "no layer can be", 0)])
def test_min_sqnr_out_of_reach_gives_the_best_figure(outlier, rows, target, why, least):
    with pytest.raises(tosac.TosacError, match=why) as raised:
        build(outlier, rows, target, min_sqnr_db=90)
    assert least < float(re.search(r"the best is ([\d.]+) dB", str(raised.value))[1]) < 90


def test_min_sqnr_needs_calibration(net, images):
    with pytest.raises(tosac.TosacError, match="needs calibration"):
        tosac.compile(net, images[0], target="tosa-1.0+fp", min_sqnr_db=20)
