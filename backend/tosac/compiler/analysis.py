"""All that the targets share: what runs where, and the ranges that calibration finds."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from tosac.compiler.choices import ChannelPort, PortName
from tosac.compiler.options import Options
from tosac.compiler.placement import Numbers, Placer, forbid
from tosac.compiler.streaming import Tie, find_ties
from tosac.ir.arrays import as_result
from tosac.ir.evaluate import Evaluator
from tosac.ir.model import Buffer, Model, Rejections, Sample
from tosac.ir.turns import Call, Run, by_method, in_turns
from tosac.passes.channel_ports import (
    ChannelPorts,
    Channels,
    is_joined,
    parts_of,
    with_conversions,
    without_conversions,
)
from tosac.quantize.channels import PortRanges
from tosac.quantize.comparisons import mask_fills, with_mask_comparisons
from tosac.quantize.evidence import Evidence
from tosac.quantize.intervals import bounds
from tosac.quantize.narrow_sums import narrowly_clamped
from tosac.quantize.probabilities import find_probabilities
from tosac.quantize.rules import Precision, Precisions, QuantRules
from tosac.quantize.scales import Quantized, Quantizer
from tosac.quantize.shallow_masks import check_mask_input, softmax_operands, without_shallow_rows
from tosac.quantize.traces import Traces
from tosac_schemas.graph import DType, Graph, Op, Value
from tosac_schemas.manifest import HostOp

Outputs = dict[str, list[list[Tensor]]]  # by method, those of each of its calls


@dataclass(frozen=True)
class MethodAnalysis:
    model: Model
    placer: Placer
    graph: Graph  # in float
    host_ops: tuple[HostOp, ...]
    ties: Sequence[Tie]
    evidence: Evidence
    port_ranges: Mapping[Value, PortRanges]
    state_ranges: Mapping[Value, PortRanges]  # Both ends of a state that is joined from parts share theirs.
    calibration_method: str
    samples: Sequence[Sample] = ()  # a few of those that calibrated it
    sent_to_cpu: frozenset[str] = frozenset()  # the nodes that a target would take, but a choice keeps in float
    integer_nodes: frozenset[str] = frozenset()  # that the NPU rejects, and the CPU runs in integers

    @property
    def sample(self) -> Sample | None:
        return self.samples[0] if self.samples else self.model.example

    @property
    def rules(self) -> QuantRules:
        return functools.reduce(operator.or_, (target.rules for target in self.placer.targets))

    @property
    def probability_masks(self) -> dict[int, Tensor]:
        """By the position of an output, its elements that are a class's probability."""
        if self.evidence.returns_a_flat_softmax(self.graph):
            return {}
        masks = self.evidence.probabilities.masks
        return {position: masks[value] for position, value in enumerate(self.graph.outputs) if value in masks}

    @functools.cached_property
    def _mask_inputs(self) -> set[Value]:
        inputs = {value for value in self.graph.inputs if value.rank and value.type.size}
        return inputs & softmax_operands(self.graph)

    @property
    def mask_input_names(self) -> tuple[str, ...]:
        """Of the model's inputs that calibration has checked for rows that are hidden unevenly."""
        inputs = zip(self.model.signature.tensors, self.graph.inputs, strict=False)
        watched = self._mask_inputs if self.evidence.statistics else ()
        return tuple(tensor.name for tensor, value in inputs if value in watched and value.dtype.is_float)

    def stored_ports(self, method: str) -> dict[PortName, Value]:
        """The tensors that firmware writes and reads."""
        graph, _ = without_conversions(self.graph)
        inputs = {PortName(method, "input", position): value for position, value in enumerate(graph.inputs)}
        outputs = {PortName(method, "output", position): value for position, value in enumerate(graph.outputs)}
        return inputs | outputs

    def watch_ports(self, value: Value, tensor: Tensor) -> None:
        if value in self._mask_inputs:
            check_mask_input(value.name, tensor, "the calibration data")
        if value in self.port_ranges:
            self.port_ranges[value].add(tensor)
        if value in self.state_ranges:
            self.state_ranges[value].add(tensor)

    def channels_of(self, ports: Sequence[ChannelPort]) -> ChannelPorts:
        """What calibration has shown of these ports' channels."""
        inputs: dict[int, Channels] = {}
        outputs: dict[int, Channels] = {}
        entering = {tie.input: tie for tie in self.ties}
        leaving = {tie.output: tie for tie in self.ties}
        for port in ports:
            if port.side == "input" and port.position in entering:
                inputs[port.position] = self._channels_of_state(entering[port.position], port.axis)
            elif port.side == "output" and port.position in leaving:
                outputs[port.position] = self._channels_of_state(leaving[port.position], port.axis)
            elif port.side == "input":
                inputs[port.position] = self.port_ranges[self.graph.inputs[port.position]].channels(port.axis)
            else:
                outputs[port.position] = self._channels_of_output(self.graph.outputs[port.position], port.axis)
        return ChannelPorts(inputs, outputs)

    def _channels_of_state(self, tie: Tie, axis: int) -> Channels:
        leaving = self.graph.outputs[tie.output]
        return self.state_ranges[leaving].by_part(axis, parts_of(self.graph, leaving, axis)).channels(axis)

    def _channels_of_output(self, value: Value, axis: int) -> Channels:
        ranges = self.port_ranges[value]
        probabilities = self.evidence.probabilities
        if value in probabilities.masks:
            ranges = ranges.covering(probabilities.ranges[value], probabilities.masks[value])
        return ranges.channels(axis, parts_of(self.graph, value, axis))

    def with_scales(self, precisions: Precisions | None = None) -> Quantized:
        """The weights are still real."""
        placer = self.placer

        def takes_int16(op: Op) -> bool:
            return placer.trial(op, Precision(DType.INT16, placer.precisions.of(op).weights)) is None

        precisions = precisions or placer.precisions
        precisions = replace(precisions, in_float=precisions.in_float | self.sent_to_cpu)
        graph, statistics = without_shallow_rows(self.graph, self.evidence.statistics, placer.trial)
        evidence = replace(self.evidence, statistics=statistics)
        rules = replace(self.rules, own_scale=narrowly_clamped(graph, self.rules.same_scale, statistics))
        quantizer = Quantizer(graph, evidence, rules, precisions, self.calibration_method, takes_int16)
        scaled = quantizer.run()
        fills = mask_fills(graph, quantizer.plan.masked, statistics)
        return replace(scaled, graph=with_mask_comparisons(scaled.graph, fills, scaled.values))


@dataclass(frozen=True, eq=False)
class Analysis:
    """Of a workload, in one placement."""

    methods: Mapping[str, MethodAnalysis]
    check_calls: Sequence[Call] = field(repr=False)  # a few from across the data, or else the examples
    data_hash: str | None = None

    @property
    def buffers(self) -> dict[str, Sequence[Buffer]]:
        return {name: method.model.states for name, method in self.methods.items()}

    def traces(self, calls: Sequence[Call]) -> Traces:
        return Traces({name: method.graph for name, method in self.methods.items()}, self.buffers, calls)

    def outputs(self, runs: Mapping[str, Run], calls: Sequence[Call]) -> Outputs:
        """A method that is not in `runs` runs its float graph."""
        floats = {name: Evaluator(method.graph) for name, method in self.methods.items()}
        return by_method(calls, in_turns({**floats, **runs}, self.buffers, calls))

    def float_outputs(self, calls: Sequence[Call]) -> Outputs:
        """In the types that the model returns."""
        outputs = self.outputs({}, calls)
        for name, method in self.methods.items():
            outputs[name] = [list(map(as_result, each, method.model.output_dtypes)) for each in outputs[name]]
        return outputs


def place(
    model: Model, placer: Placer, options: Options, on_cpu: Rejections, ports: ChannelPorts | None
) -> MethodAnalysis:
    """All but what calibration adds."""
    graph, _, host_ops, integer_nodes = placer.place(model, on_cpu, ports)
    if options.fallback == "error":
        forbid(host_ops)
    if ports:
        graph = with_conversions(graph, ports)
    ties = find_ties(model, options.tie)
    tied = [(graph.inputs[tie.input], graph.outputs[tie.output]) for tie in ties]
    stored, units = without_conversions(graph)
    stored_ends = [(stored.inputs[tie.input], stored.outputs[tie.output]) for tie in ties]
    evidence = Evidence(tied=stored_ends, units=units.keys())
    if placer.numbers is Numbers.PREQUANTIZED:
        evidence = replace(evidence, bounds=bounds(graph))
    if placer.numbers is Numbers.CALIBRATED:
        evidence = replace(evidence, probabilities=find_probabilities(graph, tied))
    stateless_ports = {*graph.inputs, *graph.outputs}.difference(*tied)
    port_ranges = {value: PortRanges() for value in stateless_ports if value.dtype.is_float}
    makers = graph.producers()
    state_ranges: dict[Value, PortRanges] = {}
    for entering, leaving in tied:
        if leaving.dtype.is_float and is_joined(makers, leaving):
            state_ranges[entering] = state_ranges.setdefault(leaving, PortRanges())
    method = options.calibration_method
    analysis = MethodAnalysis(model, placer, graph, host_ops, ties, evidence, port_ranges, state_ranges, method)
    return replace(analysis, sent_to_cpu=frozenset(on_cpu) - integer_nodes, integer_nodes=integer_nodes)
