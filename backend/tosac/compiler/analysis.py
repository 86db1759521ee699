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
from tosac.quantize.equalize import equalize
from tosac.quantize.intervals import bounds
from tosac.quantize.observe import observe
from tosac.quantize.rules import Precision, Precisions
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

    def quantize(
        self,
        precisions: Precisions | None = None,
        rounding: Rounding = nearest,
        coarse: Mapping[Value, Array] | None = None,
    ) -> Quantized:
        graph, placer = self.graph, self.placer
        if placer.numbers is Numbers.FLOAT:
            return Quantized(graph, {}, ())
        rules = functools.reduce(operator.or_, (target.rules for target in placer.targets))

        def takes_int16(op: Op) -> bool:
            return placer.trial(op, Precision(DType.INT16, placer.precisions.of(op).weights)) is None

        precisions = precisions or placer.precisions
        scaled = Quantizer(graph, self.evidence, rules, precisions, self.options.calibration_method, takes_int16).run()
        graph = round_weights(
            scaled.graph, rules, precisions, self.model.weight_scales, scaled.input_means, rounding, coarse or {}
        )
        return replace(scaled, graph=after_pass("quantize", graph))


def analyze(
    model: Model,
    placer: Placer,
    samples: Iterable[Sample] | None,
    options: Options,
    on_host: Rejections,
    units: ChannelPorts | None = None,
) -> Analysis:
    graph, _, host_ops = placer.place(model, on_host, units)
    if options.fallback == "error":
        forbid(host_ops)
    graph = with_conversions(graph, units) if units else graph
    ties = find_ties(model, options.tie)
    tied = [(graph.inputs[tie.input], graph.outputs[tie.output]) for tie in ties]
    evidence = Evidence(tied=tied, units=without_conversions(graph)[1].keys())
    if samples is None:
        evidence = replace(evidence, bounds=bounds(graph)) if placer.numbers is Numbers.PREQUANTIZED else evidence
        return Analysis(model, placer, graph, host_ops, ties, evidence, (), (), {}, options)
    ports = {*graph.inputs, *graph.outputs}.difference(*tied)
    ranges = {value: PortRanges() for value in ports if value.dtype.is_float}

    def watch(value: Value, tensor: Tensor) -> None:
        if value in ranges:
            ranges[value].add(tensor)

    few = Sampler(model, graph, for_a_search=False)
    many = Sampler(model, graph, for_a_search=True)
    passing = few.passing(many.passing(samples) if options.has_a_goal else samples)
    statistics = observe(*as_sequence(model, graph, ties, passing), options.calibration_method == "percentile", watch)
    if options.equalize and not model.weight_scales:
        graph = after_pass("equalize", equalize(graph, statistics))
    evidence = replace(evidence, statistics=statistics)
    return Analysis(model, placer, graph, host_ops, ties, evidence, few.samples, many.samples, ranges, options)
