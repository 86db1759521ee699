"""A query whose keys are all hidden gives what PyTorch gives: zeros under -inf, and the mean under -1e9."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from judging import LITERT, MICRO
from toolkit import FLOAT, U55, U85, Net, assert_whole, build, draw

HEADS, NEUTRON, LEAST = (1, 2, 8, 16), "neutron-imxrt700", torch.finfo(torch.float32).min
FUTURE, NOTHING = torch.ones(8, 8).triu(1).bool(), torch.zeros(8, 8).bool()
PADDING = NOTHING.index_fill(1, torch.tensor(0), True)
HIDDEN = FUTURE | PADDING  # One token of padding on the left hides all of the first row.


def mask(hidden, fill=-math.inf):
    return torch.zeros(8, 8).masked_fill(hidden, fill)


def given(x):
    return x


# How the model makes its mask from its last input, that input in calibration, and that input afterwards.
CASES = {
    "shallow": (given, mask(FUTURE, -1e4), mask(HIDDEN, -1e4)),
    "shallow_from_flags": (lambda x: x * -1e4, NOTHING.float(), HIDDEN.float()),
    "unseen": (given, mask(FUTURE), mask(HIDDEN)),
    "seen": (given, mask(HIDDEN), mask(HIDDEN)),
    "only_a_bias_seen": (given, FUTURE * -5.0, mask(HIDDEN)),
    "finite": (given, mask(FUTURE, -1e9), mask(HIDDEN, -1e9)),
    "summed": (lambda x: x + mask(FUTURE) + torch.arange(8) / 4, mask(NOTHING), mask(PADDING)),
    "filled": (mask, FUTURE, HIDDEN),
    "scaled": (lambda x: x * -1e9, NOTHING.float(), HIDDEN.float()),
    "constant": (lambda _: mask(HIDDEN), mask(NOTHING), mask(NOTHING)),
    "constant_of_two_depths": (lambda _: mask(FUTURE) + mask(PADDING, LEAST), mask(NOTHING), mask(NOTHING)),
    "shallow_constant": (lambda _: mask(HIDDEN, -1e4), mask(NOTHING), mask(NOTHING)),
}


def check(name, target, decomposed=False, **options):
    if target in (LITERT, MICRO, NEUTRON):
        pytest.importorskip("ai_edge_litert" if target == LITERT else "tflite_micro")
    make, seen, later = CASES[name]
    model = Net(lambda q, k, v, x: attend(q, k, v, make(x))).eval()
    samples = draw(HEADS, HEADS, lambda: torch.randn(HEADS) + 1, seen.clone)
    program = torch.export.export(model, samples[0])
    compiled = build(program.run_decompositions() if decomposed else program, samples, target, **options)
    query, key, value, _ = samples[0]
    sample = (query, key, value.clamp(0, 2), later)  # so that no result leaves the calibrated range
    torch.testing.assert_close(compiled.on("reference")(*sample), model(*sample), atol=0.2, rtol=0)
    return compiled


@pytest.mark.parametrize("target", [U55, FLOAT])
@pytest.mark.parametrize("name", CASES)
def test_a_hidden_row(name, target):
    assert_whole(check(name, target))


@pytest.mark.parametrize("target", [U85, MICRO])
@pytest.mark.parametrize("name", ["unseen", "finite", "summed"])
def test_a_hidden_row_in_int16(name, target):
    assert_whole(check(name, target, activations="int16"))


@pytest.mark.parametrize("target", [U85, NEUTRON])
def test_a_hidden_row_in_a_decomposed_program(target):
    check("summed", target, decomposed=True)


def test_a_mask_keeps_its_infinities_for_an_attention_on_the_cpu():
    check("summed", NEUTRON)


@pytest.mark.parametrize("target", [U55, U85, MICRO])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_hidden_row_whose_nan_the_model_replaces(is_boolean, target):
    def by_hand(q, k, v, x):
        scores = q @ k.mT / 4
        return (scores.masked_fill(x, -math.inf) if is_boolean else scores + x).softmax(-1).nan_to_num(0) @ v

    if target == MICRO:
        pytest.importorskip("tflite_micro")
    seen, later = (FUTURE, HIDDEN) if is_boolean else (mask(FUTURE), mask(HIDDEN))
    samples = draw(HEADS, HEADS, lambda: torch.rand(HEADS) + 1, seen.clone)
    compiled = build(Net(by_hand).eval(), samples, target)
    sample = (*samples[0][:3], later)
    torch.testing.assert_close(compiled.on("reference")(*sample), by_hand(*sample), atol=0.2, rtol=0)
