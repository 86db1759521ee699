"""Deciding which ports get a scale for each channel. Firmware has to follow, so only those that lose the result do."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from torch import Tensor

from tosac.compiler.analysis import Analysis, MethodAnalysis, Outputs
from tosac.compiler.choices import ChannelPort, Choices
from tosac.compiler.search.probabilities import is_sound, keep_probabilities, seen_by_the_npu_alone
from tosac.compiler.search.state import Search
from tosac.ir.evaluate import Evaluator
from tosac.ir.randomness import random_state_kept
from tosac.ir.turns import Call, Run
from tosac.quantize.fidelity import fidelities
from tosac.quantize.simulation import rounded, simulate
from tosac_schemas.graph import Graph, Value

_LOST_DB = 20.0
_HARMFUL_DB = 30.0  # for the rounding of one port alone
_LEAST_GAIN_DB = 6.0
_SIDES: tuple[Literal["input", "output"], ...] = ("input", "output")


def choose_channel_ports(search: Search, choices: Choices) -> Choices:
    """Probabilities come first, and get their scales whatever the samples show. Other ports must gain by theirs."""
    pipeline = search.pipeline
    if pipeline.workload.calibration is None:
        return choices
    choices = keep_probabilities(search, choices)
    settled = choices.placement.channel_ports
    plain = pipeline.analyze(choices.with_placement(channel_ports=()).placement)
    taken = {(port.method, port.side, port.position) for port in settled}
    unlike = [port for port in _unlike_ports(plain) if (port.method, port.side, port.position) not in taken]
    if not unlike:
        return choices

    calls = plain.check_calls
    with random_state_kept():  # A CPU operator may draw numbers.
        expected = plain.float_outputs(calls)
        harmful = list(_harmful(unlike, plain, expected))
        if not harmful:
            return choices
        before = _end_to_end(search, choices, calls, expected)
        if min(before, default=_LOST_DB) >= _LOST_DB:
            return choices
        changed = choices.with_placement(channel_ports=(*harmful, *settled))
        if not is_sound(pipeline.analyze(changed.placement), plain):
            return choices
        return changed if _is_a_gain(before, _end_to_end(search, changed, calls, expected)) else choices


def _unlike_ports(analysis: Analysis) -> Iterator[ChannelPort]:
    """Those whose channels differ widely in range."""
    for name, method in analysis.methods.items():
        for side, values in zip(_SIDES, (method.graph.inputs, method.graph.outputs), strict=True):
            for position, value in enumerate(values):
                axis = _unlike_axis(method, value)
                if axis is not None:
                    yield ChannelPort(name, side, position, axis)


def _unlike_axis(method: MethodAnalysis, value: Value) -> int | None:
    ranges = method.port_ranges.get(value)
    if ranges is None:
        return None
    is_output = value in method.graph.outputs
    # Logits that share an offset keep one scale, since firmware picks the greatest of their stored values.
    axis = ranges.unlike_axis(with_zero=is_output)
    if axis is None or (is_output and (ranges.holds_probabilities or value in method.graph.inputs)):
        return None
    return axis if value in seen_by_the_npu_alone(method.graph) else None


def _harmful(ports: Sequence[ChannelPort], plain: Analysis, expected: Outputs) -> Iterator[ChannelPort]:
    """Those whose own rounding harms the result."""
    scaled = functools.cache(lambda name: plain.methods[name].with_scales().graph)
    for port in ports:
        run = _with_one_port_rounded(port, plain.methods[port.method].graph, scaled(port.method))
        if any(db < _HARMFUL_DB for db in _figures(plain, {port.method: run}, plain.check_calls, expected)):
            yield port


def _with_one_port_rounded(port: ChannelPort, graph: Graph, scaled: Graph) -> Run:
    evaluate = Evaluator(graph)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(tensors)
        if port.side == "input":
            inputs[port.position] = rounded(inputs[port.position], scaled.inputs[port.position].type)
        outputs = evaluate(inputs)
        if port.side == "output":
            outputs[port.position] = rounded(outputs[port.position], scaled.outputs[port.position].type)
        return outputs

    return run


def _end_to_end(search: Search, choices: Choices, calls: Sequence[Call], expected: Outputs) -> list[float]:
    quantized = search.pipeline.quantize(choices)
    runs = {name: functools.partial(simulate, each.graph) for name, each in quantized.items()}
    return _figures(search.pipeline.analyze(choices.placement), runs, calls, expected)


def _figures(analysis: Analysis, runs: Mapping[str, Run], calls: Sequence[Call], expected: Outputs) -> list[float]:
    """Signal to noise, for each output and each band of its channels."""
    actual = analysis.outputs(runs, calls)
    figures = []
    for name, method in analysis.methods.items():
        for output in fidelities(expected[name], actual[name], method.probability_masks):
            if output.plain.signal:
                figures += output.figures
    return figures


def _is_a_gain(before: Sequence[float], after: Sequence[float]) -> bool:
    """Channels that are noise either way, such as those of classes that never fire, have no say."""
    pairs = list(zip(before, after, strict=True))
    is_fixed = any(old < _LOST_DB and new >= max(old, 0) + _LEAST_GAIN_DB for old, new in pairs)
    is_broken = any(old >= _LOST_DB > new and new < old - _LEAST_GAIN_DB for old, new in pairs)
    return is_fixed and not is_broken
