"""Through PT2E too, a probability that the model returns can reach 1, though calibration held no class."""

import pytest

pytest.importorskip("torchao")

import torch
from torch import nn
from torch.nn import functional as F

import tosac
from pt2e.helpers import U55, Wired, quantize
from tosac.pt2e import Quantizer

ABSENT = [(torch.tensor([[0.01 * step, 0.1, 1.0]]),) for step in range(6)]
PRESENT = torch.tensor([[1.0, 0.1, 1.0]])


def with_logits(head):
    layer = nn.Linear(3, 2)
    layer.weight.data = torch.tensor([[14.0, 0, 0], [0, 1, 0]])
    layer.bias.data = torch.tensor([-8.0, 0])
    return Wired(lambda layer, x: head(layer(x)), layer)


HEADS = {
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
    "softmax": lambda z: z.softmax(1)[:, :1],
    "cumsum": lambda z: z.softmax(1).cumsum(1)[:, :1],
    "product": lambda z: z[:, :1].sigmoid() * (z[:, :1] + 1).sigmoid(),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_class_is_found_though_calibration_held_none(name):
    model = with_logits(HEADS[name])
    compiled = tosac.compile(quantize(model, ABSENT), target=U55, npu_compiler=False, check=False)
    assert compiled.on("reference")(PRESENT)[0, 0] > 0.98


def test_attention_pooling_reaches_one_in_int16_and_is_refused_in_int8():
    def pooled(z):
        frames = torch.cat([z[:, :1], z[:, :1] - 1], 1)
        return (frames.sigmoid() * frames.softmax(1)).sum(1, True)

    model = with_logits(pooled)
    with pytest.raises(tosac.TosacError, match="weighted mean of probabilities"):
        quantize(model, ABSENT)
    program = quantize(model, ABSENT, Quantizer(U55, activations="int16"))
    compiled = tosac.compile(program, target=U55, npu_compiler=False, check=False)
    assert compiled.on("reference")(PRESENT)[0, 0] > 0.98


def test_scores_that_one_scale_would_lose_are_refused():
    model = with_logits(lambda z: torch.cat([z * 100, z.sigmoid()], 1))
    with pytest.raises(tosac.TosacError, match="one scale would lose the probabilities"):
        quantize(model, ABSENT)
