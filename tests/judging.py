"""Compiles a model as it would ship, and judges it against the user's own module."""

import copy
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tosac
from toolkit import FLOAT, assert_whole, build, draw, settled

MICRO, LITERT = "tflite-micro", "tflite"
EXACT = math.inf


def spaced(*shape):
    """Values that stay distinct in int8, so that their order has one right answer."""
    count = math.prod(shape)
    return lambda: (torch.randperm(count) / count - 0.5).reshape(shape)


def flags(*shape):
    return lambda: torch.rand(shape) > 0.4


def shipped(model, samples, target, **options):
    if target in (MICRO, LITERT):
        pytest.importorskip("tflite_micro" if target == MICRO else "ai_edge_litert")
    if target == LITERT:
        return tosac.compile(model, samples[0], target=target, check=False, **options)
    return build(model, samples, target, npu_compiler=True, **options)


def worst_decibels(model, compiled, samples):
    """On the command stream if there is one, and else on the outside runtime. Both see the samples as one stream."""
    device = compiled.on("npu" if compiled.report.cycles else "reference")
    runs = [
        [[y.clone() for y in tree_leaves(run(*(x.clone() for x in sample)))] for sample in samples]
        for run in (copy.deepcopy(model), device)
    ]
    worst = EXACT
    for expected, actual in zip(*(zip(*run, strict=True) for run in runs), strict=True):
        assert [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]
        expected, actual = (torch.stack(each).to(torch.complex128) for each in (expected, actual))
        signal, noise = (float(each.abs().square().sum()) for each in (expected, expected - actual))
        assert signal > 0 and math.isfinite(noise)
        worst = min(worst, 10 * math.log10(signal / noise) if noise else EXACT)
    return worst


def assert_right_and_whole(target, model, *inputs, floor=None, count=4, **options):
    model, samples = settled(model), draw(*inputs, count=count)
    compiled = shipped(model, samples, target, **options)
    assert_whole(compiled)
    assert worst_decibels(model, compiled, samples) >= (floor or (90 if target in (FLOAT, LITERT) else 22))
    return compiled


def on_targets(table):
    """Parametrizes a test by a table of `name: (targets, model, *inputs)`."""
    cases = [
        pytest.param(target, case, id=f"{name}-{target}")
        for name, (targets, *case) in table.items()
        for target in targets
    ]
    return pytest.mark.parametrize(("target", "case"), cases)
