"""A norm is as exact as the rounding of its input allows, on rows far quieter or emptier than calibration's."""

import pytest
import torch
from torch.nn import functional as F

from judging import LITERT, MICRO
from toolkit import U55, U85, Net, assert_whole, build, draw

NEUTRON = "neutron-imxrt700"


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def by_deviation(x):
    return (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6)


def by_moments(x):
    mean = x.mean(-1, True)
    return (x - mean) * ((x * x).mean(-1, True) - mean**2 + 1e-6).rsqrt()


def dense(count):
    return lambda: 100 * torch.randn(3, count)


def sparse(count, density=0.01):
    return lambda: 100 * torch.rand(3, count) * (torch.rand(3, count) < density)


def row_decibels(expected, actual):
    return 10 * (expected.square().sum(-1) / (expected - actual).square().sum(-1)).log10()


def check(function, rows, target, activations, gains, **options):
    if target in (LITERT, MICRO, NEUTRON):
        pytest.importorskip("ai_edge_litert" if target == LITERT else "tflite_micro")
    samples = draw(rows, count=2)
    model = Net(function).eval()
    compiled = build(model, samples, target, activations=activations, calibration_method="minmax", **options)
    step = samples[0][0].abs().max() / (32767 if activations == "int16" else 127)
    x = samples[0][0] * torch.tensor(gains)[:, None]
    allowed = row_decibels(model(x), model((x / step).round() * step)).clamp(max=44 if activations == "int16" else 30)
    device = compiled.on("npu" if compiled.report.cycles else "reference")
    assert (row_decibels(model(x), device(x)) > allowed - 3).all()
    return compiled


NORMS = {
    "layer": (layer_norm, dense(768)),
    "short_layer": (layer_norm, dense(40)),
    "long_rms": (lambda x: F.rms_norm(x, x.shape[-1:]), dense(5000)),
    "l2": (F.normalize, dense(512)),
    "epsilon_outside_the_root": (by_deviation, dense(256)),
    "clamped_squares": (lambda x: x * (x * x).sum(-1, True).clamp(min=1e-12).rsqrt(), dense(256)),
    "variance_by_moments": (by_moments, dense(256)),
    "large_epsilon": (lambda x: F.layer_norm(x, [64], eps=0.1), dense(64)),
}


@pytest.mark.parametrize("target", [U85, MICRO, LITERT])
@pytest.mark.parametrize("name", NORMS)
def test_quiet_rows_in_int16(name, target):
    assert_whole(check(*NORMS[name], target, "int16", [1, 4e-3, 5e-4]))


@pytest.mark.parametrize("target", [U55, U85])
def test_quiet_rows_on_the_command_stream(target):
    assert_whole(check(*NORMS["layer"], target, "int16", [1, 4e-3, 5e-4], npu_compiler=True))


@pytest.mark.parametrize("target", [U85, MICRO, LITERT])
@pytest.mark.parametrize(("activations", "gains"), [("int8", [1, 0.1, 0.03]), ("int16", [1, 0.01, 3e-4])])
def test_large_sparse_groups(activations, gains, target):
    assert_whole(check(layer_norm, sparse(70_000), target, activations, gains))


@pytest.mark.parametrize("target", [U85, MICRO])
def test_a_few_faint_values_in_a_large_group(target):
    assert_whole(check(layer_norm, sparse(600_000, 3e-5), target, "int8", [1, 0.1, 0.03]))


def test_a_group_that_tflite_cannot_divide_goes_to_the_cpu():
    assert check(layer_norm, sparse(65_537), MICRO, "int8", [1, 0.1, 0.03]).report.host_ops


def test_neutron_computes_no_part_of_a_spelled_out_norm_in_int8():
    check(lambda x: x * ((x * x).mean(-1, True) + 1e-6).rsqrt(), dense(64), NEUTRON, "int8", [1, 0.2, 0.05])


def test_an_epsilon_outside_the_root_still_counts_in_a_tiny_signal():
    check(by_deviation, lambda: torch.randn(3, 64) * 3e-6, U85, "int8", [1, 1, 1])


LENGTHS = {
    "rows": (lambda x: x.norm(dim=-1), (3, 768)),
    "whole": (lambda x: torch.stack([row.norm() for row in x]), (3, 12, 8)),
    "channels": (lambda x: x.norm(dim=1), (3, 24, 5)),
    "deviation": (lambda x: (x.var(1) + 1e-5).sqrt(), (3, 24, 5)),
    "clamped": (lambda x: x.square().mean(1).clamp(min=0.25).sqrt(), (3, 24, 5)),
    "three_axes": (lambda x: x.norm(dim=1), (3, 3, 40)),
    "two_tensors": (lambda x: (x[:, 0] ** 2 + (x[:, 1] / 2) ** 2 + 4).sqrt(), (3, 2, 40)),
}


@pytest.mark.parametrize("target", [U85, MICRO, LITERT])
@pytest.mark.parametrize(("activations", "gains"), [("int8", [1, 0.1, 0.04]), ("int16", [1, 4e-3, 1e-3])])
@pytest.mark.parametrize("name", LENGTHS)
def test_the_length_of_a_quiet_row(name, activations, gains, target):
    if target != U85:
        pytest.importorskip("ai_edge_litert" if target == LITERT else "tflite_micro")
    function, shape = LENGTHS[name]
    samples = draw(lambda: 100 * torch.randn(shape), count=2)
    compiled = build(Net(function).eval(), samples, target, activations=activations, calibration_method="minmax")
    x = torch.stack([row * gain for row, gain in zip(samples[0][0], gains, strict=True)])
    step = function(samples[0][0]).max() / (32767 if activations == "int16" else 127)
    assert_whole(compiled)
    torch.testing.assert_close(compiled.on("reference")(x), function(x), rtol=0.02, atol=3 * step.item())


@pytest.mark.parametrize("target", [MICRO, LITERT])
@pytest.mark.parametrize(("activations", "gains"), [("int8", [1, 0.2, 0.1]), ("int16", [1, 0.01, 2e-3])])
def test_a_quiet_row_over_its_peak(activations, gains, target):
    assert_whole(check(lambda x: x / x.abs().amax(-1, True), dense(64), target, activations, gains))
