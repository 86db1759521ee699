"""All that the targets share: what runs where, and the ranges that calibration finds."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from tosac.compiler.options import Options
from tosac.compiler.placement import Numbers, Placer, forbid
from tosac.compiler.sampling import Sampler
from tosac.compiler.streaming import Tie, as_sequence, find_ties
from tosac.ir.arrays import as_result
from tosac.ir.evaluate import Evaluator
from tosac.ir.model import Model, Rejections, Sample, in_order
from tosac.passes.channel_ports import ChannelPorts, with_conversions, without_conversions
from tosac.passes.running import after_pass
from tosac.quantize.channels import PortRanges
from tosac.quantize.comparisons import mask_fills, with_mask_comparisons
from tosac.quantize.equalize import equalize
from tosac.quantize.intervals import bounds
from tosac.quantize.narrow_sums import narrowly_clamped
from tosac.quantize.observe import observe
from tosac.quantize.probabilities import find_probabilities
from tosac.quantize.rules import Precision, Precisions, QuantRules
from tosac.quantize.scales import Evidence, Quantized, Quantizer
from tosac.quantize.weights import Rounding, nearest, round_weights
from tosac_schemas.graph import Array, DType, Graph, Op, Value
from tosac_schemas.manifest import HostOp


@dataclass(frozen=True)
class Analysis:
    model: Model
    placer: Placer
    graph: Graph  # in float
    host_ops: tuple[HostOp, ...]
    ties: Sequence[Tie]
    evidence: Evidence
    samples: Sequence[Sample]  # a few, to check the result on
    search_samples: Sequence[Sample]
    port_ranges: Mapping[Value, PortRanges]
    options: Options
    shares_states: bool = False  # with other methods, so that they cannot stay in this one's arena

    @property
    def sample(self) -> Sample | None:
        return self.samples[0] if self.samples else self.model.example

    def float_results(self, samples: Iterable[Sample]) -> list[list[Tensor]]:
        results = in_order(Evaluator(self.graph), self.model.states, samples)
        return [list(map(as_result, each, self.model.output_dtypes)) for each in results]

    @property
    def probability_masks(self) -> dict[int, Tensor]:
        """By the position of an output, its elements that are a class's probability."""
        if self.evidence.returns_a_flat_softmax(self.graph):
            return {}
        masks = self.evidence.probabilities.masks
        return {position: masks[value] for position, value in enumerate(self.graph.outputs) if value in masks}

    def watch_ports(self, value: Value, tensor: Tensor) -> None:
        if value in self.port_ranges:
            self.port_ranges[value].add(tensor)

    def with_scales(self, precisions: Precisions | None = None) -> Quantized:
        """The weights are still real."""
        placer = self.placer

        def takes_int16(op: Op) -> bool:
            return placer.trial(op, Precision(DType.INT16, placer.precisions.of(op).weights)) is None

        precisions = precisions or placer.precisions
        method = self.options.calibration_method
        statistics = self.evidence.statistics
        rules = replace(self._rules, own_scale=narrowly_clamped(self.graph, self._rules.same_scale, statistics))
        quantizer = Quantizer(self.graph, self.evidence, rules, precisions, method, takes_int16)
        scaled = quantizer.run()
        fills = mask_fills(self.graph, quantizer.masked, statistics)
        return replace(scaled, graph=with_mask_comparisons(scaled.graph, fills, scaled.values))

    @property
    def _rules(self) -> QuantRules:
        return functools.reduce(operator.or_, (target.rules for target in self.placer.targets))

    def quantize(
        self,
        precisions: Precisions | None = None,
        rounding: Rounding = nearest,
        coarse: Mapping[Value, Array] | None = None,
    ) -> Quantized:
        if self.placer.numbers is Numbers.FLOAT:
            return Quantized(self.graph, {}, ())
        precisions = precisions or self.placer.precisions
        scaled = self.with_scales(precisions)
        graph = round_weights(
            scaled.graph,
            self._rules,
            precisions,
            self.model.weight_scales,
            scaled.input_means,
            rounding,
            coarse or {},
            scaled.keeping_zeros,
        )
        return replace(scaled, graph=after_pass("quantize", graph))


def analyze(
    model: Model,
    placer: Placer,
    samples: Iterable[Sample] | None,
    options: Options,
    on_host: Rejections,
    units: ChannelPorts | None = None,
    also_on_host: Rejections | None = None,
) -> Analysis:
    graph, _, host_ops = placer.place(model, {**on_host, **(also_on_host or {})}, units)
    if options.fallback == "error":
        forbid(host_ops)
    graph = with_conversions(graph, units) if units else graph
    ties = find_ties(model, options.tie)
    tied = [(graph.inputs[tie.input], graph.outputs[tie.output]) for tie in ties]
    evidence = Evidence(tied=tied, units=without_conversions(graph)[1].keys())
    if placer.numbers is Numbers.PREQUANTIZED:
        evidence = replace(evidence, bounds=bounds(graph))
    if placer.numbers is Numbers.CALIBRATED:
        evidence = replace(evidence, probabilities=find_probabilities(graph, tied))
    ports = {*graph.inputs, *graph.outputs}.difference(*tied)
    ranges = {value: PortRanges() for value in ports if value.dtype.is_float}
    analysis = Analysis(model, placer, graph, host_ops, ties, evidence, (), (), ranges, options)
    if samples is None:
        return analysis

    few = Sampler(model, graph, for_a_search=False)
    many = Sampler(model, graph, for_a_search=True)
    passing = few.passing(many.passing(samples) if options.has_a_goal else samples)
    keeps_rows = options.calibration_method == "percentile"
    statistics = observe(*as_sequence(model, graph, ties, passing), keeps_rows, analysis.watch_ports)
    if options.equalize and not model.weight_scales:
        graph = after_pass("equalize", equalize(graph, statistics))
    evidence = replace(evidence, statistics=statistics)
    return replace(analysis, graph=graph, evidence=evidence, samples=few.samples, search_samples=many.samples)
