"""`min_sqnr_db`: finding a cheap set of layers to give 16-bit activations.

Layers are ranked once, by the noise that widening each would remove for the work that it would add. A bisection then
finds the shortest head of that list that reaches the figure, measured on the lowered graphs.
"""

import bisect
import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.compiler.blame import LateRejection
from tosac.compiler.layers import layers_of
from tosac.compiler.lowering import lower
from tosac.compiler.measuring import measure
from tosac.compiler.packaging import Build, package
from tosac.ir.evaluate import Evaluator
from tosac.ir.primitives import Kind, traits
from tosac.passes.groups import Groups
from tosac.quantize.loss import Loss, is_copy, varying
from tosac.quantize.noise import EXACT_DB
from tosac.quantize.rules import Precisions
from tosac.quantize.scales import Quantized
from tosac.runtime.report import Report
from tosac.runtime.simulator import Unpredictable
from tosac.targets.base import Target
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import DType, Op, Value

_MARGIN_DB = 1.0  # the ranges were fitted to the samples, so other data fares a little worse
_MACS_PER_ELEMENT = 64  # about what an NPU multiplies in the time that it takes to pass over one element
_NAMED_LAYERS = 8


class Widened(NamedTuple):
    quantized: Quantized
    layers: Sequence[str]  # by name, the most useful first
    before_db: float
    after_db: float


def widen(analysis: Analysis, least_db: float) -> Widened:
    plain = analysis.quantize()
    expected = list(_float_results(analysis))
    ranking: list[str] = []

    @functools.cache
    def reached(count: int) -> float:
        quantized = analysis.quantize(_precisions(analysis, ranking[:count])) if count else plain
        try:
            builds = (_bare_build(analysis, quantized, target, False) for target in analysis.placer.targets)
            noises = [noise for each in builds for noise in measure(each, analysis.samples, expected).values()]
        except (Unsupported, Unpredictable) as error:
            if isinstance(error, LateRejection) and not count:  # The driver moves those nodes, and tries again.
                raise
            return -EXACT_DB
        return min((noise.db for noise in noises), default=EXACT_DB)

    goal = least_db + _MARGIN_DB
    if reached(0) < goal:
        ranking += _ranked(analysis, plain, len(expected[0]))
    count, tried = 0, [0]
    while reached(count) < goal and count < len(ranking):  # doubling, as a few layers are often enough
        count = min(max(2 * count, 1), len(ranking))
        tried.append(count)
    if reached(count) < goal:
        goal, count = least_db, max(tried, key=reached)
    if reached(count) < goal:
        how = "with 16-bit activations wherever they help" if ranking else "and no layer can be widened to 16 bits"
        raise TosacError(
            f"min_sqnr_db={least_db:g} is out of reach: the best is {reached(count):.1f} dB, {how}. Ask for less, "
            "or compile without it and run compiled.verify(data) to see where the noise comes from."
        )
    low = max((each + 1 for each in tried if each < count and reached(each) < goal), default=0)
    count = bisect.bisect_left(range(count), True, low, key=lambda each: reached(each) >= goal)
    layers = layers_of(analysis.model, analysis.graph)
    names = list(dict.fromkeys(layers[node].name for node in ranking[:count]))
    quantized = analysis.quantize(_precisions(analysis, ranking[:count])) if count else plain
    return Widened(quantized, names, reached(0), reached(count))


def _float_results(analysis: Analysis) -> Iterator[list[Tensor]]:
    model, evaluate = analysis.model, Evaluator(analysis.graph)
    states, count = [state.initial for state in model.states], len(model.outputs) - len(model.states)
    for sample in analysis.samples:
        results = [y.to(dtype) for y, dtype in zip(evaluate([*sample, *states]), model.output_dtypes, strict=True)]
        states = results[count:]
        yield results[:count]


def describe_widening(analysis: Analysis, widened: Widened, target: Target, cycles: int | None) -> str:
    if not widened.layers:
        return f"min_sqnr_db: {widened.after_db:.1f} dB with no layer widened."
    rest = len(widened.layers) - _NAMED_LAYERS
    names = ", ".join(widened.layers[:_NAMED_LAYERS]) + f" and {rest} more" * (rest > 0)
    note = f"min_sqnr_db: from {widened.before_db:.1f} to {widened.after_db:.1f} dB, with int16 activations in {names}."
    before = cycles and Report(_bare_build(analysis, analysis.quantize(), target, True).bundle.manifest).cycles
    if cycles and before:
        note += f" That takes the cycles from {before:,} to {cycles:,} ({cycles / before - 1:+.0%})."
    return note


def _bare_build(analysis: Analysis, quantized: Quantized, target: Target, npu_compiler: bool) -> Build:
    options = replace(analysis.options, npu_compiler=npu_compiler, formats=(), sram_budget=None, flash_budget=None)
    analysis, target = replace(analysis, options=options), type(target)(target.name, options.settings)
    steps = lower(analysis, quantized.graph, target)
    return Build(package(analysis, quantized, steps, target), target, analysis, quantized, steps)


def _precisions(analysis: Analysis, nodes: Sequence[str]) -> Precisions:
    given = analysis.placer.precisions
    wide = {node: replace(given.by_node.get(node, given.default), activations=DType.INT16) for node in nodes}
    return replace(given, by_node={**given.by_node, **wide})


def _candidates(analysis: Analysis) -> dict[str, list[Op]]:
    """The nodes all of whose operators can take 16 bits, and do not have them yet."""
    placer, members = analysis.placer, defaultdict(list)
    if not all(DType.INT16 in target.activation_types for target in placer.targets):
        return {}
    refused = set[str]()
    for op in analysis.graph.ops:
        precision = placer.precisions.of(op)
        if op.kind == Kind.HOST or placer.trial(op, replace(precision, activations=DType.INT16)):
            refused.update(op.origin.nodes)
        elif precision.activations is DType.INT8:
            members[op.origin.node].append(op)
    return {node: ops for node, ops in members.items() if node not in refused}


def _work(op: Op) -> float:
    terms = 0
    if traits(op).has_weights:
        terms = op.inputs[1].type.size // op.inputs[1].shape[0]
    elif traits(op).is_product:
        terms = op.inputs[0].shape[-1]
    return sum(value.type.size for value in op.outputs) * (1 + terms / _MACS_PER_ELEMENT)


def _ranked(analysis: Analysis, quantized: Quantized, outputs: int) -> list[str]:
    """Widening a layer widens the tensors that it touches and their copies, and slows all that read those."""
    graph, loss = analysis.graph, Loss(analysis.graph, quantized, analysis.model.states)
    for sample in analysis.samples:
        loss.add(sample, range(outputs))
    groups: Groups[Value] = Groups()
    for op in filter(is_copy, graph.ops):
        for value in varying(op):
            groups.join(op.output, value)
    noise, readers = defaultdict[Value, float](float), defaultdict[Value, set[Op]](set)
    for value, harm in loss.harms.items():
        noise[groups.find(value)] += harm.rounding
    for op in graph.ops:
        for value in varying(op):
            readers[groups.find(value)].add(op)
    touched = {
        node: dict.fromkeys(groups.find(value) for op in ops for value in (*varying(op), op.output))
        for node, ops in _candidates(analysis).items()
    }
    wide, slowed = set[Value](), set[Op]()

    def merit(node: str) -> float:
        fresh = [group for group in touched[node] if group not in wide]
        work = sum(map(_work, {op for group in fresh for op in readers[group]} - slowed))
        return sum(noise[group] for group in fresh) / (work + sum(group.type.size for group in fresh) + 1)

    queue, ranking = sorted((-merit(node), node) for node in touched), []
    while queue:
        _, node = heapq.heappop(queue)
        if queue and (-merit(node), node) > queue[0]:  # layers chosen since have taken some of its gain
            heapq.heappush(queue, (-merit(node), node))
            continue
        ranking.append(node)
        wide.update(touched[node])
        slowed.update(op for group in touched[node] for op in readers[group])
    return ranking
