"""A query whose keys are all hidden gives what PyTorch gives: zeros under -inf, and the mean under -1e9."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

import tosac
from judging import LITERT, MICRO
from toolkit import FLOAT, U55, U85, Net, assert_whole, build, draw

HEADS, NEUTRON, LEAST = (1, 2, 8, 16), "neutron-imxrt700", torch.finfo(torch.float32).min
FUTURE, NOTHING = torch.ones(8, 8).triu(1).bool(), torch.zeros(8, 8).bool()
PADDING = NOTHING.index_fill(1, torch.tensor(0), True)
LAST = PADDING.flip(1)
HIDDEN = FUTURE | PADDING  # One token of padding on the left hides all of the first row.


def mask(hidden, fill=-math.inf):
    return torch.zeros(8, 8).masked_fill(hidden, fill)


def given(x):
    return x


# How the model makes its mask from its last input, that input in calibration, and that input afterwards.
CASES = {
    "shallow": (given, mask(FUTURE, -1e4), mask(HIDDEN, -1e4)),
    "shallow_from_flags": (lambda x: x * -1e4, NOTHING.float(), HIDDEN.float()),
    "two_shallow": (lambda x: x + mask(FUTURE, -1e4), mask(LAST, -1e4), mask(PADDING, -1e4)),
    "two_depths": (lambda x: x + mask(FUTURE, -1e5), mask(LAST, -1e4), mask(PADDING, -1e4)),
    "shallow_and_infinite": (lambda x: x + mask(FUTURE), mask(LAST, -1e4), mask(PADDING, -1e4)),
    "infinite_and_shallow": (lambda x: x + mask(FUTURE, -1e4), mask(LAST), mask(PADDING)),
    "two_from_flags": (lambda x: x[:1] * -1e4 + mask(FUTURE, -1e4), NOTHING.float(), PADDING.float()),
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


BY_HAND = {
    "constant": lambda scores, _: scores + mask(HIDDEN, -1e4),
    "slight_constant": lambda scores, _: scores + mask(HIDDEN, -100),
    "in_turn": lambda scores, x: scores + mask(FUTURE, -1e4) + x,
    "infinite_last": lambda scores, x: scores + x + mask(FUTURE),
    "both_at_run_time": lambda scores, x: scores + x + x.mT,
    "filled": lambda scores, x: scores.masked_fill(FUTURE, LEAST) + x,
    "filled_last": lambda scores, x: (scores + x).masked_fill(FUTURE, -math.inf),
    "filled_at_run_time": lambda scores, x: scores.where(x > -1, LEAST) + mask(FUTURE, -1e4),
}


@pytest.mark.parametrize(("target", "width"), [(U55, "int8"), (U85, "int16"), (MICRO, "int8")])
@pytest.mark.parametrize("name", BY_HAND)
def test_shallow_masks_in_attention_that_is_written_by_hand(name, target, width):
    if target in (MICRO, NEUTRON):
        pytest.importorskip("tflite_micro")
    model = Net(lambda q, k, v, x: BY_HAND[name](q @ k.mT / 4, x).softmax(-1) @ v).eval()
    samples = draw(HEADS, HEADS, lambda: torch.randn(HEADS) + 1, lambda: mask(LAST, -1e4)[:1])
    compiled = build(model, samples, target, activations=width)
    query, key, value, _ = samples[0]
    sample = (query, key, value.clamp(0, 2), mask(PADDING | PADDING.roll(1, 1), -1e4)[:1])
    torch.testing.assert_close(compiled.on("reference")(*sample), model(*sample), atol=0.2, rtol=0)


def test_a_target_without_comparisons_takes_one_shallow_mask_and_refuses_two():
    test_shallow_masks_in_attention_that_is_written_by_hand("constant", NEUTRON, "int8")
    with pytest.raises(tosac.TosacError, match="hidden twice"):
        test_shallow_masks_in_attention_that_is_written_by_hand("in_turn", NEUTRON, "int8")


UNEVEN = {
    "two_depths": lambda hidden: mask(FUTURE, -1e9) + mask(hidden, -1e4),
    "with_a_bias": lambda hidden: mask(FUTURE | hidden, -1e4) - torch.arange(8) / 2,
}


@pytest.mark.parametrize("name", UNEVEN)
def test_an_input_that_hides_a_row_unevenly_is_refused(name):
    model = Net(attend).eval()
    compiled = build(model, draw(HEADS, HEADS, HEADS, lambda: UNEVEN[name](LAST)), U55)
    assert_whole(compiled)
    unseen = draw(HEADS, HEADS, HEADS, lambda: UNEVEN[name](PADDING))
    with pytest.raises(tosac.TosacError, match=r"In this call, .* hides a whole row with unequal values"):
        compiled(*unseen[0])
    with pytest.raises(tosac.TosacError, match=r"sample 0 .* hides a whole row with unequal values"):
        compiled.verify(unseen)
    with pytest.raises(tosac.TosacError, match="hides a whole row with unequal values"):
        build(model, unseen, U55)


def test_log_likelihoods_are_not_taken_for_a_hidden_row():
    samples = draw(lambda: torch.randn(4, 8) * 300 - 3000)
    assert_whole(build(Net(lambda x: x.softmax(-1)), samples, U55))


def test_masks_that_are_too_close_to_rank_are_refused():
    model = Net(lambda q, k, v, x: attend(q, k, v, x + mask(FUTURE, -10020))).eval()
    with pytest.raises(tosac.TosacError, match="masks of -10000 and -10020"):
        build(model, draw(HEADS, HEADS, HEADS, lambda: mask(LAST, -1e4)), U55)


@pytest.mark.parametrize("target", [U85, MICRO, NEUTRON])
@pytest.mark.parametrize("name", ["two_shallow", "shallow_and_infinite"])
def test_two_masks_on_other_targets(name, target):
    check(name, target)


@pytest.mark.parametrize("target", [U55, U85])
def test_two_masks_on_the_command_stream(target):
    assert_whole(check("two_shallow", target, npu_compiler=True, check=True))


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
