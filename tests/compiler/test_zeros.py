"""Where the model's output is zero because of padding, silence or a ReLU that stays off, ours is exactly zero."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from toolkit import U55, Net, build, decibels, draw, settled

SHAPE = (1, 16, 4, 4)


def loud():
    """With a mean, which the correction of each bias goes by."""
    return torch.rand(SHAPE) * 30


def layer(**options):
    return nn.Conv2d(16, 16, 1, bias=False, **options)


MODELS = {
    "padding": (Net(lambda conv, x: conv(x)[:, :, :1], layer(padding=1)), loud),
    "pad_and_pool": (Net(lambda conv, x: F.avg_pool2d(conv(F.pad(x, (0, 0, 2, 0))), 2)[:, :, :1], layer()), loud),
    "silence": (nn.Sequential(layer(), nn.ReLU(), layer(), nn.SiLU(), layer()), lambda: torch.zeros(SHAPE)),
    "residual": (Net(lambda a, b, x: b(x + a(x).tanh()), layer(), layer()), lambda: torch.zeros(SHAPE)),
    "off": (Net(lambda conv, x: conv((x - 10).relu()), layer()), lambda: torch.rand(SHAPE)),
    "transposed": (nn.ConvTranspose2d(16, 4, 2, 2, bias=False), lambda: torch.zeros(SHAPE)),
}


@pytest.mark.parametrize("target", [U55, "tflite-micro"])
@pytest.mark.parametrize("name", MODELS)
def test_zeros_stay_zeros(name, target):
    model, quiet = MODELS[name]
    model, (sample,) = settled(model), draw(quiet, count=1)
    compiled = build(model, draw(loud), target, activations="int16")
    assert not model(*sample).any() and not compiled.on("reference")(*sample).any()


def test_a_layer_whose_zeros_go_nowhere_is_still_corrected_for_drift():
    model = settled(Net(lambda a, b, x: a(x) + b(x), layer(), nn.Conv2d(16, 16, 1)))
    samples = draw(lambda: torch.randn(SHAPE) + 30)
    assert decibels(model, build(model, samples, U55, activations="int16"), samples) > 65
