"""Deciding which ports get a scale for each channel. Firmware has to follow, so only those that lose the result do."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.ir.evaluate import Evaluator
from tosac.ir.model import in_order
from tosac.ir.primitives import Kind
from tosac.ir.randomness import random_state_kept
from tosac.passes.channel_ports import ChannelPorts, Channels, parts_of, without_conversions
from tosac.quantize.fidelity import worst_db
from tosac.quantize.scales import Quantized
from tosac.quantize.simulation import rounded, simulate
from tosac_schemas.graph import Graph, Value

_LOST_DB = 20.0
_HARMFUL_DB = 30.0  # for the rounding of one port alone
_LEAST_GAIN_DB = 6.0
Run = Callable[[Sequence[Tensor]], list[Tensor]]


def with_channel_ports(plain: Analysis, analyze_with: Callable[[ChannelPorts], Analysis]) -> Analysis:
    inputs, outputs = (_unlike(plain, side) for side in (plain.graph.inputs, plain.graph.outputs))
    if not inputs and not outputs:
        return plain
    quantized, evaluate, expected = plain.quantize(), Evaluator(plain.graph), plain.float_results(plain.samples)

    def reached(run: Run) -> float:
        return worst_db(expected, in_order(run, plain.model.states, plain.samples))

    def with_one_rounded(tensors: Sequence[Tensor], ports: Sequence[Value], position: int) -> list[Tensor]:
        return [*tensors[:position], rounded(tensors[position], ports[position].type), *tensors[position + 1 :]]

    def harms_as_input(position: int) -> bool:
        return reached(lambda xs: evaluate(with_one_rounded(xs, quantized.graph.inputs, position))) < _HARMFUL_DB

    def harms_as_output(position: int) -> bool:
        return reached(lambda xs: with_one_rounded(evaluate(xs), quantized.graph.outputs, position)) < _HARMFUL_DB

    def end_to_end(each: Quantized) -> float:
        return reached(lambda xs: simulate(each.graph, xs))

    with random_state_kept():  # a host operator may draw numbers
        ports = ChannelPorts(
            {position: inputs[position] for position in filter(harms_as_input, inputs)},
            {position: outputs[position] for position in filter(harms_as_output, outputs)},
        )
        if not any(ports) or (before := end_to_end(quantized)) >= _LOST_DB:
            return plain
        changed = analyze_with(ports)
        graph, units = without_conversions(changed.graph)
        is_sound = changed.host_ops == plain.host_ops and _seen_by_the_npu_alone(graph).issuperset(units)
        return changed if is_sound and end_to_end(changed.quantize()) >= before + _LEAST_GAIN_DB else plain


def _unlike(analysis: Analysis, ports: Sequence[Value]) -> dict[int, Channels]:
    graph, found = analysis.graph, {}
    for position, value in enumerate(ports):
        ranges, is_output = analysis.port_ranges.get(value), value in graph.outputs
        # Logits that share an offset keep one scale, since firmware picks the greatest of their stored values.
        axis = ranges.unlike_axis(with_zero=is_output) if ranges else None
        if ranges is None or axis is None or (is_output and (ranges.holds_probabilities or value in graph.inputs)):
            continue
        if value in _seen_by_the_npu_alone(graph):
            found[position] = ranges.channels(axis, parts_of(graph, value, axis) if is_output else ())
    return found


def _seen_by_the_npu_alone(graph: Graph) -> set[Value]:
    touched = {True: set[Value](), False: set[Value]()}
    for op in graph.ops:
        touched[op.kind == Kind.HOST].update(op.inputs, op.outputs)
    return touched[False] - touched[True]
