"""Scores that share a tensor with far greater numbers, such as boxes in pixels. One scale would round them away."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.ir.grids import scale_of
from tosac.ir.model import Model, Rejections
from tosac.ir.primitives import Kind
from tosac.passes.channel_ports import ChannelPorts, Channels, parts_of, without_conversions
from tosac.passes.inline import inline_nodes
from tosac.quantize.fidelity import by_channel
from tosac.quantize.probabilities import LEAST_STEPS, only_selects
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Graph, Value

_PORT_STEPS = 100  # from 0 to 1. With fewer, a port gets a scale for each channel, which costs no cycles.
_LOSES_SCORES = Unsupported(
    "its tensor holds probabilities and far greater numbers, and one scale would lose the probabilities",
    "keep the scores in a tensor of their own, or join them to the rest as the model's last step",
)


class Change(NamedTuple):
    """To a method: the ports with a scale for each channel, and more nodes for the CPU."""

    ports: ChannelPorts | None = None
    on_cpu: Rejections | None = None


class Kept(NamedTuple):
    """Each by method."""

    analyses: dict[str, Analysis]
    without_ports: dict[str, Analysis]
    changes: dict[str, Change]


def keeping_scores(
    plain: dict[str, Analysis], analyze_with: Callable[[Mapping[str, Change]], dict[str, Analysis]]
) -> Kept:
    """A scale for each channel of the output, if that is enough. Otherwise the CPU joins the scores to the rest."""

    def with_ports(before: dict[str, Analysis], on_cpu: Mapping[str, Rejections]) -> Kept:
        changes = {name: Change(_ports_for_scores(each), on_cpu.get(name)) for name, each in before.items()}
        if any(change.ports for change in changes.values()):
            after = analyze_with(changes)
            if all(is_sound(after[name], before[name]) for name in before):
                return Kept(after, before, changes)
        return Kept(before, before, {name: Change(None, change.on_cpu) for name, change in changes.items()})

    kept = with_ports(plain, {})
    losing = {name: _nodes_that_lose_scores(each) for name, each in kept.analyses.items()}
    if not any(losing.values()):
        return kept
    return with_ports(analyze_with({name: Change(None, nodes) for name, nodes in losing.items()}), losing)


def is_sound(changed: Analysis, plain: Analysis) -> bool:
    """Whether the target takes the arithmetic that the ports' scales have added."""
    graph, units = without_conversions(changed.graph)
    return changed.host_ops == plain.host_ops and seen_by_the_npu_alone(graph).issuperset(units)


def _ports_for_scores(analysis: Analysis) -> ChannelPorts | None:
    """The outputs that need a scale for each channel, and can have one."""
    graph = analysis.graph
    coarse = _with_fewer_steps(analysis, _PORT_STEPS) & analysis.port_ranges.keys() & seen_by_the_npu_alone(graph)
    found = {}
    for position, value in enumerate(graph.outputs):
        axis = _axis_of_scores(analysis.evidence.probabilities.masks[value]) if value in coarse else None
        if axis is not None:
            found[position] = channels_of_output(analysis, value, axis)
    return ChannelPorts({}, found) if found else None


def _nodes_that_lose_scores(analysis: Analysis) -> Rejections:
    """Those that touch a tensor whose scale is too coarse. A view may only be a layer's change of layout."""
    coarse = _with_fewer_steps(analysis, LEAST_STEPS)
    ops = (op for op in analysis.graph.ops if op.kind not in (Kind.HOST, Kind.VIEW))
    nodes = {op.origin.node for op in ops if not coarse.isdisjoint((*op.inputs, op.output))}
    if not nodes:
        return {}
    knock_on: Rejections = dict.fromkeys(_moving_results_of(nodes, analysis.model))
    return {**knock_on, **dict.fromkeys(nodes, _LOSES_SCORES)}


def _moving_results_of(nodes: set[str], model: Model) -> set[str]:
    """The nodes that only move those results on. Simplification had removed some, which it now cannot."""
    ops = inline_nodes(model, model.rejections).ops
    computing = {node for op in ops if not only_selects(op) for node in op.origin.nodes}
    results: set[Value] = set()
    found: set[str] = set()
    for op in ops:
        moving = set(op.origin.nodes) - computing
        if not nodes.isdisjoint(op.origin.nodes) or (moving and not results.isdisjoint(op.inputs)):
            results.update(value for value in op.outputs if value.dtype.is_float)
            found |= moving
    return found - model.rejections.keys()


def channels_of_output(analysis: Analysis, value: Value, axis: int) -> Channels:
    ranges = analysis.port_ranges[value]
    probabilities = analysis.evidence.probabilities
    if value in probabilities.masks:
        ranges = ranges.covering(probabilities.ranges[value], probabilities.masks[value])
    return ranges.channels(axis, parts_of(analysis.graph, value, axis))


def seen_by_the_npu_alone(graph: Graph) -> set[Value]:
    touched = {True: set[Value](), False: set[Value]()}
    for op in graph.ops:
        touched[op.kind == Kind.HOST].update(op.inputs, op.outputs)
    return touched[False] - touched[True]


def _with_fewer_steps(analysis: Analysis, steps: int) -> set[Value]:
    probabilities = analysis.evidence.probabilities
    if not probabilities.mixed:
        return set()
    counterparts = analysis.with_scales().values
    types = {value: counterparts[value].type for value in probabilities.mixed if value in counterparts}
    return {v for v, type in types.items() if type.quant and scale_of(type) * steps > probabilities.ranges[v].span}


def _axis_of_scores(mask: Tensor) -> int | None:
    """Along which each channel holds only scores, or none."""
    return next((axis for axis, rows in by_channel(mask) if rows.all(1).equal(rows.any(1))), None)
