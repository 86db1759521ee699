"""ExportedProgram -> plan -> quantize -> partition -> per partition: layout, rewrite, lower, serialize."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from tosac.compiler.options import Options
from tosac.compiler.placement import Numbers, Planner, host_ops, numbers_of
from tosac.compiler.precisions import resolve_precisions
from tosac.compiler.streaming import Tie, as_sequence, find_ties, in_one_order, ties_within
from tosac.frontend.data.samples import Sample
from tosac.frontend.importer import Imported, Rejections
from tosac.frontend.program import functional
from tosac.ir.signature import InputSignature
from tosac.passes.layout import LaidOut, Ports, choose_layouts
from tosac.passes.partition import split
from tosac.quantize.equalize import equalize
from tosac.quantize.intervals import bounds
from tosac.quantize.observe import observe
from tosac.quantize.rules import Precision, Precisions
from tosac.quantize.scales import Evidence, Quantized, Quantizer
from tosac.runtime.report import describe_host_op
from tosac.targets.base import Lowered, Target
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import DType, Graph, Op
from tosac_schemas.manifest import HostOp

_KEPT_SAMPLES = 4


@dataclass(frozen=True)
class Analysis:
    """What every target shares: the float graph, and what is known about its ranges."""

    program: ExportedProgram
    planner: Planner
    imported: Imported
    evidence: Evidence
    samples: Sequence[Sample]  # the first few, to check the result on
    options: Options
    ties: Sequence[Tie] = ()

    def quantize(self, precisions: Precisions | None = None) -> Quantized:
        graph, planner = self.imported.graph, self.planner
        if planner.numbers is Numbers.FLOAT:
            return Quantized(graph, {}, ())
        rules = functools.reduce(operator.or_, (target.rules for target in planner.targets))

        def takes_int16(op: Op) -> bool:
            return planner.trial(op, Precision(DType.INT16, planner.precisions.of(op).weights)) is None

        method = self.options.calibration_method
        return Quantizer(graph, self.evidence, rules, precisions or planner.precisions, method, takes_int16).run()


@dataclass(frozen=True)
class Part:
    """One partition at each level."""

    graph: Graph  # its ports are values of the whole graph
    laid_out: LaidOut  # after the target's rewrites
    lowered: Lowered


def analyze(
    program: ExportedProgram,
    targets: Sequence[Target],
    samples: Iterable[Sample] | None,
    options: Options,
    rejections: Rejections | None = None,
) -> Analysis:
    """`rejections` are nodes to keep on the host, whatever the targets say."""
    program = functional(program)
    numbers = numbers_of(program, targets, samples is not None)
    planner = Planner(
        targets, numbers, resolve_precisions(program, options, targets), _ports(options, Ports.FREE_LATER)
    )
    imported = planner.plan(program, rejections)
    if options.fallback == "error" and (causes := host_ops(program, imported)):
        raise TosacError(_no_fallback(causes))
    graph, ties = imported.graph, find_ties(imported, InputSignature.of(program), options.tie)
    tied = [(graph.inputs[tie.input], graph.outputs[tie.output]) for tie in ties]
    evidence, kept = Evidence(weight_scales=imported.weight_scales, tied=tied), list[Sample]()
    if samples is not None:
        sequence = as_sequence(imported, ties, _keeping(samples, kept))
        statistics = observe(*sequence, options.calibration_method == "percentile")
        if options.equalize and not imported.weight_scales:
            imported = replace(imported, graph=equalize(graph, statistics))
        evidence = replace(evidence, statistics=statistics)
    elif numbers is Numbers.PREQUANTIZED:
        evidence = replace(evidence, bounds=bounds(graph))
    return Analysis(program, planner, imported, evidence, kept, options, ties)


def lower(graph: Graph, target: Target, options: Options, ties: Sequence[Tie] = ()) -> list[Op | Part]:
    """Host operators and lowered partitions, in execution order."""
    return [
        step if isinstance(step, Op) else _lower_partition(step, target, options, ties_within(step, graph, ties))
        for step in split(graph)
    ]


def _lower_partition(graph: Graph, target: Target, options: Options, ties: Sequence[Tie]) -> Part:
    laid_out = in_one_order(choose_layouts(graph, _ports(options, Ports.FREE)), ties)
    as_tried = LaidOut(graph, *(tuple(tuple(range(v.rank)) for v in ports) for ports in (graph.inputs, graph.outputs)))
    # Layouts and rewrites only save time, so one that the target rejects is given up and the partition is not.
    for candidate in (laid_out._replace(graph=target.rewrite(laid_out.graph, options)), laid_out):
        try:
            return Part(graph, candidate, target.lower(candidate.graph))
        except Unsupported:
            continue
    return Part(graph, as_tried, target.lower(graph))


def _ports(options: Options, free: Ports) -> Ports:
    return free if options.layout == "npu" else Ports.FIXED


def _keeping(samples: Iterable[Sample], kept: list[Sample]) -> Iterator[Sample]:
    for sample in samples:
        if len(kept) < _KEPT_SAMPLES:
            kept.append(sample)
        yield sample


def _no_fallback(causes: Sequence[HostOp]) -> str:
    return "\n".join(["Host operators are forbidden, but these cannot be delegated:", *map(describe_host_op, causes)])
