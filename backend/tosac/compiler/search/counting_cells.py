"""Clamping a recurrent cell that only counts, whose range would cost the other cells their precision.

Only a buffer is clamped. A state that the caller passes is one of the model's results, which a clamp would change.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tosac.compiler.analysis import Analysis, MethodAnalysis
from tosac.compiler.build import Build
from tosac.compiler.choices import Choices, StateLimit
from tosac.compiler.search.state import Search
from tosac.compiler.search.streams import on_its_own_state
from tosac.compiler.streaming import limits_by_output
from tosac.ir.evaluate import Evaluator
from tosac.ir.randomness import random_state_kept
from tosac.ir.turns import Run
from tosac.quantize.cells import limits_to_try

_LEAST_SIZE = 1 / 256  # An element that stays near zero is held to this share of its output's greatest value.


def clamp_counting_cells(search: Search, choices: Choices) -> Choices:
    """Each gets the least limit with which the float model gives the same results on all the calibration data."""
    workload = search.pipeline.workload
    if workload.calibration is None or workload.is_a_delegate:
        return choices
    if not any(model.states for model in workload.models.values()):
        return choices
    plain = search.pipeline.analyze(choices.placement)
    chosen: list[StateLimit] = []
    for state, limits in _candidates(plain).items():
        proposals = (StateLimit(state, limit) for limit in limits)
        harmless = next((each for each in proposals if _keeps_the_results(search, plain, [*chosen, each])), None)
        if harmless:
            chosen.append(harmless)
    if not chosen:
        return choices
    changed = choices.with_placement(state_limits=tuple(chosen))
    clamped = search.pipeline.analyze(changed.placement)
    if any(method.host_ops != plain.methods[name].host_ops for name, method in clamped.methods.items()):
        return choices
    return changed


def _candidates(analysis: Analysis) -> dict[str, list[float]]:
    """The limits to try, by state."""
    found: dict[str, list[float]] = {}
    for method in analysis.methods.values():
        if method.model.is_quantized:
            continue
        for state, (position, peak) in _peaks(method).items():
            if limits := limits_to_try(method.graph, method.graph.outputs[position], peak):
                found.setdefault(state, limits)
    return found


def _peaks(method: MethodAnalysis) -> dict[str, tuple[int, float]]:
    """For each buffer, its position among the outputs, and the greatest size that calibration saw there."""
    buffers = {state.name for state in method.model.states}
    peaks = {}
    for tie in method.ties:
        seen = method.evidence.statistics.get(method.graph.outputs[tie.output])
        if tie.name in buffers and seen and 0 < seen.peaks.max() < math.inf:
            peaks[tie.name] = tie.output, float(seen.peaks.max())
    return peaks


@torch.no_grad()
def _keeps_the_results(search: Search, plain: Analysis, limits: Sequence[StateLimit]) -> bool:
    """Whether no element of any result, in any call, moves by what its integers could show."""
    calls, same_calls = itertools.tee(search.pipeline.workload.calibration or ())
    free = on_its_own_state(plain, {name: _clamping(method, ()) for name, method in plain.methods.items()}, calls)
    runs = {name: _clamping(method, limits) for name, method in plain.methods.items()}
    clamped = on_its_own_state(plain, runs, same_calls)
    sizes: dict[tuple[str, int], Tensor] = {}
    errors: dict[tuple[str, int], Tensor] = {}
    with random_state_kept():  # A CPU operator may draw numbers.
        for (name, expected), (_, actual) in zip(free, clamped, strict=True):
            for position, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
                key = name, position
                if not wanted.is_floating_point() or not wanted.numel():
                    if not torch.equal(wanted, got):
                        return False
                    continue
                size = wanted.nan_to_num(0, 0, 0).abs()
                if not wanted.shape == got.shape == sizes.get(key, size).shape:
                    return False
                error = torch.where(wanted == got, 0, (wanted - got).abs())
                sizes[key] = size.maximum(sizes.get(key, size))
                errors[key] = error.maximum(errors.get(key, error))
    bits = max(method.placer.precisions.default.activations.bits for method in plain.methods.values())
    for key, size in sizes.items():
        tolerance = size.clamp(min=size.max() * _LEAST_SIZE) / 2 ** (bits + 1)
        if not (errors[key] <= tolerance).all():
            return False
    return True


def _clamping(method: MethodAnalysis, limits: Sequence[StateLimit]) -> Run:
    evaluate = Evaluator(method.graph)
    by_output = limits_by_output(method.model, limits)

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = evaluate(inputs)
        for position, limit in by_output.items():
            outputs[position] = outputs[position].clamp(-limit, limit)
        return outputs

    return run


def notes_on_clamped_cells(build: Build) -> Iterator[str]:
    methods = build.analysis.methods.values()
    for each in build.choices.placement.state_limits:
        peaks = (peak for method in methods for state, (_, peak) in _peaks(method).items() if state == each.state)
        if any(peak <= each.limit for peak in peaks):  # It is not clamped if its layer has since gone to the CPU.
            yield (
                f"The state {each.state} is clamped between -{each.limit:g} and {each.limit:g}, because some of its "
                "cells count far beyond that and would cost the others their precision. On all the calibration data, "
                "the float model gives the same results with the clamp. If other data makes such a cell count back "
                "down, calibrate with that data too."
            )
