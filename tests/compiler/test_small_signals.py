"""Quiet signals, narrow ranges and exact values that a plain quantization would lose."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tosac
from toolkit import KEEP_ON_THE_HOST, U55, U85, Net, OnTheHost, assert_whole, build, decibels, draw, settled
from tosac.quantize.fidelity import worst_db


def test_a_division_is_not_folded_into_weights_that_it_would_round_to_zero():
    std = torch.tensor([1.0, 1.0, 300.0, 300.0])
    model, samples = settled(Net(lambda fc, x: fc(x / std), nn.Linear(4, 16))), draw(lambda: torch.randn(8, 4) * std)
    assert decibels(model, build(model, samples, U55, activations="int16"), samples) > 35


@pytest.mark.parametrize("function", [torch.sqrt, lambda x: torch.log(x + 1e-6)])
def test_a_steep_function_is_right_near_zero(function):
    model, wide = settled(function), [(torch.logspace(-4, 0, 256)[None],)]
    compiled = build(model, wide, U55, activations="int16", calibration_method="minmax")
    quiet = [((torch.arange(256) % 32 + 4)[None] * compiled.report.partitions[0].inputs[0].scale,)]
    assert decibels(model, compiled, quiet) > 40 and not compiled.verify(quiet).faults


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize(
    "magnitude",
    [
        lambda z: (z[:, :128] ** 2 + z[:, 128:] ** 2).sqrt(),
        lambda z: z.view(32, 8).square().sum(-1).sqrt(),
    ],
)
def test_a_magnitude_keeps_a_quiet_signal(magnitude, target):
    model = settled(magnitude)
    compiled = build(model, draw((1, 256), count=16), target, activations="int16", npu_compiler=True, check=True)
    assert_whole(compiled)
    assert decibels(model, compiled, draw(lambda: torch.randn(1, 256) / 100, seed=1)) > 35


MAGNITUDES = {
    "parts": lambda z: (z[:, :128] ** 2 + z[:, 128:] ** 2).sqrt(),
    "epsilon": lambda z: (z[:, :128] * z[:, :128] + z[:, 128:].square() + 1e-9).sqrt(),
    "floor": lambda z: z.view(128, 2).square().sum(-1).clamp(min=1e-9).sqrt(),
    "power": lambda z: (z.view(32, 8).pow(2).mean(-1) / 2) ** 0.5,
    "sliced squares": lambda z: torch.add(*z.square().chunk(2, 1)).sqrt(),
}


@pytest.mark.parametrize("name", MAGNITUDES)
def test_a_magnitude_keeps_a_quiet_signal_on_neutron(name):
    model = settled(Net(lambda fc, x: MAGNITUDES[name](fc(x)), nn.Linear(16, 256, bias=False)))
    compiled = build(model, draw((1, 16), count=16), "neutron-imxrt700", activations="int8")
    assert "FULLY_CONNECTED" in compiled.report.partitions[0].operators
    assert decibels(model, compiled, draw(lambda: torch.randn(1, 16) / 10, seed=1)) > 18


def test_a_root_that_is_kept_in_float_takes_its_squares_along():
    model = settled(Net(lambda root, z: root(z[:, :128] ** 2 + z[:, 128:] ** 2), OnTheHost(torch.sqrt)))
    compiled = build(model, draw((1, 256)), U55, activations="int8", overrides=KEEP_ON_THE_HOST)
    assert decibels(model, compiled, draw(lambda: torch.randn(1, 256) / 10, seed=1)) > 18


def test_a_root_of_other_terms_leaves_them_on_neutron():
    model = settled(lambda x, y: (x * x + y.abs()).sqrt())
    compiled = build(model, draw((1, 16), (1, 16)), "neutron-imxrt700", activations="int8")
    assert {"MUL", "ADD"} <= set(compiled.report.partitions[0].operators)


def test_a_clamp_has_its_own_range_beside_another_reader():
    model, samples = settled(lambda x: (x.clamp(max=-0.1), x + 1)), draw(lambda: 100 + torch.randn(2, 8))
    assert decibels(model, build(model, samples, U85), samples) > 30


@pytest.mark.parametrize(("activations", "width"), [("int16", 1e-5), ("int8", 1e-7)])
def test_a_narrow_clamp_overflows_nothing(activations, width):
    model, samples = settled(lambda x: (x + x.flip(1)).clamp(0, width)), draw((1, 4, 8, 8))
    assert decibels(model, build(model, samples, U85, activations=activations), samples) > 15


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_a_mask_leaves_large_scores_their_precision(fill):
    mask = torch.full((13, 13), fill).triu(1)
    model = settled(lambda q: F.scaled_dot_product_attention(q, q, q, attn_mask=mask))
    samples = draw(lambda: 5 * torch.randn(1, 4, 13, 16), count=3)
    assert decibels(model, build(model, samples, U85, activations="int16"), samples) > 60


@pytest.mark.parametrize("target", [U55, U85, "tflite-micro"])
def test_a_tensor_equals_its_own_maximum(target):
    model = settled(lambda x: (x == x.amax(-1, keepdim=True)).float())
    samples = draw(lambda: torch.stack([torch.randperm(8) * 0.37 for _ in range(4)]))
    assert decibels(model, build(model, samples, target), samples) > 40


@pytest.mark.parametrize("target", [U55, U85, "tflite-micro"])
def test_a_marker_is_still_found(target):
    model = settled(lambda x: (x != -1).float())
    samples = draw(lambda: torch.where(torch.rand(4, 8) < 0.3, -1, 2.7 * torch.rand(4, 8)))
    assert decibels(model, build(model, samples, target), samples) > 40


def test_an_epsilon_reaches_the_host_operator_that_it_guards():
    model = settled(lambda x, y: torch.fmod(x, y.relu() + 1e-4))
    samples = draw((4, 8), (4, 8))
    assert build(model, samples, U55)(*samples[0]).isfinite().all()


def test_a_divisor_of_one_survives_a_range_of_thousands():
    model = settled(lambda x: x * 2 / ((x * 2).abs() + 1))
    samples = draw(lambda: torch.randn(4, 64) * 1000)
    assert build(model, samples, "neutron-imxrt700")(torch.zeros(4, 64)).eq(0).all()


def test_an_override_keeps_a_module_in_float():
    model, samples = settled(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh())), draw((4, 8))
    compiled = build(model, samples, U55, overrides={"0": "float"})
    (hosted,) = compiled.report.host_ops
    assert hosted.module == "0" and "override" in hosted.reason and decibels(model, compiled, samples) > 30
    with pytest.raises(tosac.TosacError, match="forbidden"):
        build(model, samples, U55, overrides={"0": "float"}, fallback="error")


def test_a_buffer_that_is_reached_through_a_plain_object_is_state():
    class Cache:
        pass

    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 8))
            self.cache = Cache()
            self.cache.total = self.total

        def forward(self, x):
            return self.cache.total.add_(x) * 2

    samples = draw((1, 8))
    compiled = build(Total().eval(), samples, "tosa-1.0+fp")
    assert decibels(Total().eval(), compiled, samples) > 100


def test_rounding_into_the_range_of_probabilities_is_no_noise():
    actual = torch.tensor([[0.8, 0.3], [0.5, 0.001], [0.99, 0.78]])
    assert worst_db([[actual.masked_fill(actual < 0.01, -0.005)]], [[actual]]) > 40
