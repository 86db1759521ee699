"""From the quantized graph to host operators and partitions in the target's own operators."""

from dataclasses import dataclass

from tosac.compiler.analysis import Analysis
from tosac.compiler.blame import LateRejection, first_to_fail
from tosac.compiler.streaming import in_one_order, ties_within
from tosac.passes.constants import share_weights
from tosac.passes.layout import LaidOut, Ports, choose_layouts
from tosac.passes.partition import Tags, split
from tosac.passes.running import after_pass, dump, run_passes
from tosac.targets.base import Lowered, Target
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Graph, Op


@dataclass(frozen=True)
class Part:
    """One partition at each level."""

    graph: Graph  # its ports are values of the whole graph
    laid_out: LaidOut  # after the target's rewrites
    lowered: Lowered
    plain: Graph  # with the ports of `laid_out`, before the rewrites


def lower(analysis: Analysis, graph: Graph, target: Target, tags: Tags = None) -> list[Op | Part]:
    """In execution order. Raises `LateRejection`."""
    steps = split(graph, tags)
    return [step if isinstance(step, Op) else _lower_partition(step, graph, analysis, target) for step in steps]


def _lower_partition(graph: Graph, whole: Graph, analysis: Analysis, target: Target) -> Part:
    ports = Ports.FREE if analysis.options.layout == "npu" else Ports.FIXED
    laid_out = in_one_order(choose_layouts(graph, ports), ties_within(graph, whole, analysis.ties))
    rewritten = laid_out._replace(graph=target.rewrite(after_pass("choose_layouts", laid_out.graph)))
    as_tried = LaidOut(graph, *(tuple(tuple(range(v.rank)) for v in side) for side in (graph.inputs, graph.outputs)))
    # Layouts and rewrites only save time, so one that the target rejects is given up and the partition is not.
    for choice in (rewritten, laid_out, as_tried):
        candidate = choice._replace(graph=run_passes(choice.graph, share_weights))
        if isinstance(lowered := _attempt(target, candidate.graph), Lowered):
            dump(f"Lowered for {target.name}:", lowered.graph)
            return Part(graph, candidate, lowered, (as_tried if choice is as_tried else laid_out).graph)
    assert isinstance(lowered, Unsupported)
    if failing_alone := {op.origin: reason for op in graph.ops if (reason := target.trial(op))}:
        raise LateRejection(failing_alone)
    raise LateRejection({first_to_fail(graph, lambda head: isinstance(_attempt(target, head), Unsupported)): lowered})


def _attempt(target: Target, graph: Graph) -> Lowered | Unsupported:
    try:
        return target.lower(graph)
    except Unsupported as reason:
        return reason
