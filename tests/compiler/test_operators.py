"""Every model of the catalogue is delegated whole, and is right on the reference model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from catalogue import EVERYWHERE, ROWS, WITH_LOOKUPS
from toolkit import FLOAT, INTEGER, U55, U85, Net, assert_whole, build, decibels, draw, operators, settled

MODELS = EVERYWHERE | WITH_LOOKUPS


def prepared(name):
    model, *inputs = MODELS[name]
    return settled(model), draw(*inputs)


@pytest.mark.parametrize("name", MODELS)
def test_float_and_int8(name):
    model, samples = prepared(name)
    program = torch.export.export(model, tuple(x.clone() for x in samples[0]))
    for target, floor in ((FLOAT, 90), (INTEGER, 22)):
        compiled = build(program, samples, target)
        assert_whole(compiled)
        assert decibels(model, compiled, samples[:3]) > floor


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", MODELS)
def test_vela_takes_what_is_delegated(name, target):
    model, samples = prepared(name)
    compiled = build(model, samples, target, npu_compiler=True)
    if target == U85 or name in EVERYWHERE:
        assert_whole(compiled)
        assert compiled.report.cycles > 0
    assert decibels(model, compiled, samples[:3]) > 22


@pytest.mark.parametrize("name", MODELS)
def test_int16_is_finer(name):
    model, samples = prepared(name)
    compiled = build(model, samples, U85, activations="int16", npu_compiler=True)
    in_int8 = decibels(model, build(model, samples, U85), samples[:3])
    assert decibels(model, compiled, samples[:3]) >= min(max(in_int8 + 6, 34), 70)


@pytest.mark.parametrize(
    ("dtype", "target", "floor"), [(torch.float16, FLOAT, 45), (torch.bfloat16, f"{FLOAT}+bf16", 28)]
)
@pytest.mark.parametrize("name", ["conv_remainder", "transformer", "avg_pool_3d", "bilinear_4x", "activations"])
def test_half_precision(name, dtype, target, floor):
    model, samples = prepared(name)
    samples = [tuple(x.to(dtype) for x in sample) for sample in samples[:2]]
    compiled = build(settled(model).to(dtype), samples, target)
    assert_whole(compiled)
    assert decibels(lambda *xs: model(*(x.float() for x in xs)).to(dtype), compiled, samples) > floor


def test_float16_norms_square_in_float32():
    model, samples = (
        Net(lambda x: F.layer_norm(x, [12]) + x.std(-1, True, True) / x.norm()),
        draw(lambda: (torch.randn(ROWS) * 300).half()),
    )
    assert decibels(model, build(model, samples, FLOAT), samples) > 50


@pytest.mark.parametrize("target", [FLOAT, U85])
def test_a_hash_that_needs_64_bits_stays_on_the_host(target):
    model, samples = Net(lambda x: x * 100003 * 100003 % 1000 + 1), draw(lambda: torch.randint(0, 5000, (9,)))
    compiled = build(model, samples, target)
    assert "32 bits" in compiled.report.host_ops[0].reason
    assert decibels(model, compiled, samples) == float("inf")


@pytest.mark.parametrize(("target", "stored"), [(FLOAT, "float32"), (f"{FLOAT}+bf16", "bfloat16")])
def test_bfloat16_is_widened_without_its_extension(target, stored):
    model, samples = Net(torch.tanh), draw(lambda: torch.randn(4).bfloat16())
    compiled = build(model, samples, target)
    assert_whole(compiled)
    assert compiled.report.partitions[0].inputs[0].dtype == stored
    assert decibels(model, compiled, samples) > 40


@pytest.mark.parametrize("target", [FLOAT, INTEGER, U55, U85])
def test_argmax_of_a_clear_winner(target):
    samples = draw(lambda: torch.stack([torch.randperm(12) for _ in range(14)]).float().view(ROWS))
    model = Net(lambda x: (x.argmax(-1), x.transpose(0, 2).argmin(0, keepdim=True), x.max(2).indices))
    compiled = build(model, samples, target, npu_compiler=True)
    assert_whole(compiled)
    assert decibels(model, compiled, samples) == float("inf")


def test_argmax_of_a_large_map():
    model, samples = Net(lambda x: x.argmax(1)), draw(lambda: torch.rand(1, 3, 260, 260).argsort(1).float(), count=1)
    compiled = build(model, samples, U55, npu_compiler=True)
    assert_whole(compiled)
    assert decibels(model, compiled, samples) == float("inf")


@pytest.mark.parametrize("target", [FLOAT, INTEGER, U85])
def test_comparisons_and_casts_of_whole_numbers(target):
    samples = draw(lambda: torch.arange(-6.0, 6.0)[torch.randperm(12)])
    model = Net(lambda x: (x > 2.5, x <= -0.5, x == 0, (x * 0.75 + 0.1).clamp(-9, 9).long(), (x * 20).int(), x.bool()))
    compiled = build(model, samples, target, npu_compiler=True)
    assert_whole(compiled)
    assert decibels(model, compiled, samples) == float("inf")


@pytest.mark.parametrize(
    "function", [torch.atan, torch.erfc, lambda x: x * torch.sigmoid(1.7 * x) + x.asinh(), nn.Mish()]
)
def test_any_function_of_one_tensor_is_one_table(function):
    model, samples = settled(function), draw(ROWS)
    compiled = build(model, samples, U55)
    assert operators(compiled).keys() - {"RESHAPE"} == {"TABLE"}
    assert operators(compiled)["TABLE"] == 1
    assert decibels(model, compiled, samples) > 32
