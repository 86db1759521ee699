"""All that the targets share: what runs where, and the ranges that calibration finds."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tosac.compiler.options import Options
from tosac.compiler.placement import Numbers, Placer, forbid
from tosac.compiler.streaming import Tie, as_sequence, find_ties
from tosac.ir.model import Model, Rejections, Sample
from tosac.passes.running import after_pass
from tosac.quantize.equalize import equalize
from tosac.quantize.intervals import bounds
from tosac.quantize.observe import observe
from tosac.quantize.rules import Precision, Precisions
from tosac.quantize.scales import Evidence, Quantized, Quantizer
from tosac.quantize.weights import round_weights
from tosac_schemas.graph import DType, Graph, Op
from tosac_schemas.manifest import HostOp

_KEPT_SAMPLES = 4


@dataclass(frozen=True)
class Analysis:
    model: Model
    placer: Placer
    graph: Graph  # in float
    host_ops: tuple[HostOp, ...]
    ties: Sequence[Tie]
    evidence: Evidence
    samples: Sequence[Sample]  # the first few, to check the result on
    options: Options

    @property
    def sample(self) -> Sample | None:
        return self.samples[0] if self.samples else self.model.example

    def quantize(self, precisions: Precisions | None = None) -> Quantized:
        graph, placer = self.graph, self.placer
        if placer.numbers is Numbers.FLOAT:
            return Quantized(graph, {}, ())
        rules = functools.reduce(operator.or_, (target.rules for target in placer.targets))

        def takes_int16(op: Op) -> bool:
            return placer.trial(op, Precision(DType.INT16, placer.precisions.of(op).weights)) is None

        precisions = precisions or placer.precisions
        scaled = Quantizer(graph, self.evidence, rules, precisions, self.options.calibration_method, takes_int16).run()
        graph = round_weights(scaled.graph, rules, precisions, self.model.weight_scales, scaled.input_means)
        return replace(scaled, graph=after_pass("quantize", graph))


def analyze(
    model: Model, placer: Placer, samples: Iterable[Sample] | None, options: Options, on_host: Rejections
) -> Analysis:
    graph, _, host_ops = placer.place(model, on_host)
    if options.fallback == "error":
        forbid(host_ops)
    ties, kept = find_ties(model, options.tie), list[Sample]()
    tied = [(graph.inputs[tie.input], graph.outputs[tie.output]) for tie in ties]
    evidence = Evidence(tied=tied)
    if samples is not None:
        sequence = as_sequence(model, graph, ties, _keeping(samples, kept))
        evidence = replace(evidence, statistics=observe(*sequence, options.calibration_method == "percentile"))
        if options.equalize and not model.weight_scales:
            graph = after_pass("equalize", equalize(graph, evidence.statistics))
    elif placer.numbers is Numbers.PREQUANTIZED:
        evidence = replace(evidence, bounds=bounds(graph))
    return Analysis(model, placer, graph, host_ops, ties, evidence, kept, options)


def _keeping(samples: Iterable[Sample], kept: list[Sample]) -> Iterator[Sample]:
    for sample in samples:
        if len(kept) < _KEPT_SAMPLES:
            kept.append(sample)
        yield sample
