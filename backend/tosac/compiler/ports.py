"""Deciding which ports get a scale for each channel. Firmware has to follow, so only those that lose the result do."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.compiler.scores import (
    channels_of_output,
    is_sound,
    keeping_scores,
    seen_by_the_npu_alone,
)
from tosac.ir.evaluate import Evaluator
from tosac.ir.model import Rejections, in_order
from tosac.ir.randomness import random_state_kept
from tosac.passes.channel_ports import ChannelPorts, Channels
from tosac.quantize.fidelity import fidelities
from tosac.quantize.simulation import rounded, simulate
from tosac_schemas.graph import Value

_LOST_DB = 20.0
_HARMFUL_DB = 30.0  # for the rounding of one port alone
_LEAST_GAIN_DB = 6.0
Run = Callable[[Sequence[Tensor]], list[Tensor]]
Analyze = Callable[[ChannelPorts | None, Rejections | None], Analysis]  # with the parts of a `Change`


def with_channel_ports(plain: Analysis, analyze_with: Analyze) -> Analysis:
    """Scores come first, and get their scales whatever the samples show. Other ports must gain by theirs."""
    name = "forward"
    kept = keeping_scores({name: plain}, lambda changes: {name: analyze_with(*changes[name])})
    best = kept.analyses[name]
    plain = kept.without_ports[name]
    ports, on_cpu = kept.changes[name]
    scores = ports.outputs if ports else {}

    with random_state_kept():  # a host operator may draw numbers
        others = _harmful_ports(plain, scores)
        if not any(others):
            return best
        expected = plain.float_results(plain.samples)
        before = _end_to_end(best, expected)
        if min(before, default=_LOST_DB) >= _LOST_DB:
            return best
        changed = analyze_with(ChannelPorts(others.inputs, {**others.outputs, **scores}), on_cpu)
        return changed if is_sound(changed, plain) and _is_a_gain(before, _end_to_end(changed, expected)) else best


def _harmful_ports(plain: Analysis, settled: Collection[int]) -> ChannelPorts:
    """Those whose own rounding harms the result, but for the `settled` outputs."""
    inputs = _unlike(plain, plain.graph.inputs)
    outputs = {at: each for at, each in _unlike(plain, plain.graph.outputs).items() if at not in settled}
    if not inputs and not outputs:
        return ChannelPorts()
    quantized = plain.with_scales()
    evaluate = Evaluator(plain.graph)
    expected = plain.float_results(plain.samples)

    def harms(run: Run) -> bool:
        return any(db < _HARMFUL_DB for db in _figures(plain, expected, run))

    def with_one_rounded(tensors: Sequence[Tensor], ports: Sequence[Value], position: int) -> list[Tensor]:
        return [*tensors[:position], rounded(tensors[position], ports[position].type), *tensors[position + 1 :]]

    def harms_as_input(position: int) -> bool:
        return harms(lambda xs: evaluate(with_one_rounded(xs, quantized.graph.inputs, position)))

    def harms_as_output(position: int) -> bool:
        return harms(lambda xs: with_one_rounded(evaluate(xs), quantized.graph.outputs, position))

    return ChannelPorts(
        {position: inputs[position] for position in filter(harms_as_input, inputs)},
        {position: outputs[position] for position in filter(harms_as_output, outputs)},
    )


def _unlike(analysis: Analysis, ports: Sequence[Value]) -> dict[int, Channels]:
    graph, found = analysis.graph, {}
    for position, value in enumerate(ports):
        ranges, is_output = analysis.port_ranges.get(value), value in graph.outputs
        # Logits that share an offset keep one scale, since firmware picks the greatest of their stored values.
        axis = ranges.unlike_axis(with_zero=is_output) if ranges else None
        if ranges is None or axis is None or (is_output and (ranges.holds_probabilities or value in graph.inputs)):
            continue
        if value in seen_by_the_npu_alone(graph):
            found[position] = channels_of_output(analysis, value, axis) if is_output else ranges.channels(axis)
    return found


def _figures(analysis: Analysis, expected: Sequence[Sequence[Tensor]], run: Run) -> list[float]:
    """Signal to noise, for each output and each band of its channels."""
    actual = in_order(run, analysis.model.states, analysis.samples)
    judged = fidelities(expected, actual, analysis.probability_masks)
    return [db for each in judged if each.plain.signal for db in each.figures]


def _end_to_end(analysis: Analysis, expected: Sequence[Sequence[Tensor]]) -> list[float]:
    quantized = analysis.quantize()
    return _figures(analysis, expected, lambda xs: simulate(quantized.graph, xs))


def _is_a_gain(before: Sequence[float], after: Sequence[float]) -> bool:
    """Channels that are noise either way, such as those of classes that never fire, have no say."""
    pairs = list(zip(before, after, strict=True))
    is_mended = any(old < _LOST_DB and new >= max(old, 0) + _LEAST_GAIN_DB for old, new in pairs)
    is_broken = any(old >= _LOST_DB > new and new < old - _LEAST_GAIN_DB for old, new in pairs)
    return is_mended and not is_broken
