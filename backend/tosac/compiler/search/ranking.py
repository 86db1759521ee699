"""Which layers to give more precision first: those that remove the most noise for the work that it adds."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.compiler.sampling import work_of
from tosac.ir.evaluate import Evaluator
from tosac.ir.model import Sample, in_order
from tosac.ir.primitives import Kind, traits
from tosac.passes.groups import Groups
from tosac.quantize.harm import Harm, harms, is_copy, varying
from tosac.quantize.scales import Quantized
from tosac_schemas.graph import DType, Op, Value

Harms = Mapping[Value, Harm]
_WORK_OF_MEASURING = 2e8
_MOST_WORK_IN_FLOAT = 0.5  # Beyond that it is no longer a model for the NPU.
_STANDING_OUT = 2  # A layer moves only if its share of the noise is this many times its share of the work.
_NOISE_TO_REMOVE = 0.6  # by each move to float
_LEAST_NOISE_REMOVED = 0.25


def measure_harms(analysis: Analysis, quantized: Quantized, samples: Sequence[Sample]) -> Harms:
    """On some of the samples. Noise in a state counts as noise in an output, which it will become."""
    graph, evaluate, total = analysis.graph, Evaluator(analysis.graph), dict[Value, Harm]()
    count = min(max(_WORK_OF_MEASURING / sum(5e4 + work_of(op) for op in graph.ops), 6), len(samples))
    chosen, numbers = set(np.linspace(len(samples) - 1, 0, int(count)).round()), iter(range(len(samples)))

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        exact: dict[Value, Tensor] = {}
        results = evaluate(inputs, exact.__setitem__)
        for value, harm in harms(graph, quantized, exact, graph.outputs) if next(numbers) in chosen else ():
            total[value] = harm.plus(total.get(value, Harm(0.0)))
        return results

    if not analysis.model.states:
        samples, chosen = [samples[int(index)] for index in sorted(chosen)], set(range(len(chosen)))
    for _ in in_order(run, analysis.model.states, samples):
        pass
    return total


class _Grids:
    """The tensors that copies link, which share their rounding."""

    def __init__(self, analysis: Analysis, found: Harms) -> None:
        self.groups: Groups[Value] = Groups()
        for op in filter(is_copy, analysis.graph.ops):
            for value in varying(op):
                self.groups.join(op.output, value)
        self.noise, self.readers = defaultdict[Value, float](float), defaultdict[Value, set[Op]](set)
        for value, harm in found.items():
            self.noise[self.groups.find(value)] += harm.rounding
        for op in analysis.graph.ops:
            for value in varying(op):
                self.readers[self.groups.find(value)].add(op)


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


def rank_for_int16(analysis: Analysis, found: Harms) -> list[str]:
    """Widening a layer widens the tensors that it touches and their copies, and slows all that read those."""
    grids = _Grids(analysis, found)
    groups, noise, readers = grids.groups, grids.noise, grids.readers
    touched = {
        node: dict.fromkeys(groups.find(value) for op in ops for value in (*varying(op), op.output))
        for node, ops in _candidates(analysis).items()
    }
    wide, slowed = set[Value](), set[Op]()

    def merit(node: str) -> float:
        fresh = [group for group in touched[node] if group not in wide]
        work = sum(map(work_of, {op for group in fresh for op in readers[group]} - slowed))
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


def choose_for_float(analysis: Analysis, found: Harms) -> list[str]:
    """The next few nodes to move to the host, or none if that cannot help.

    A layer takes its weights' noise with it. A tensor's goes only if all that make and read it move.
    """
    grids, ops = _Grids(analysis, found), analysis.graph.ops
    on_host = {op for op in ops if op.kind == Kind.HOST}
    touching = {group: set(readers) for group, readers in grids.readers.items()}
    moves: list[tuple[float, set[Op]]] = []
    for op in ops:
        for value in op.outputs:
            touching.setdefault(grids.groups.find(value), set()).add(op)
            moves += [(found[value].constants, {op})] if value in found else []
    moves += [(noise, touching.get(group, set())) for group, noise in grids.noise.items()]
    moves.sort(key=lambda move: -move[0])
    whole_work, whole_noise = sum(map(_weight_of, ops)), sum(noise for noise, _ in moves)
    moved, removed = set[Op](), 0.0
    for noise, move in moves:
        if removed >= _NOISE_TO_REMOVE * whole_noise or noise < moves[0][0] / 10:
            break
        stands_out = noise * whole_work >= _STANDING_OUT * whole_noise * sum(map(_weight_of, move - moved - on_host))
        if stands_out and sum(map(_weight_of, on_host | moved | move)) <= _MOST_WORK_IN_FLOAT * whole_work:
            moved, removed = moved | move, removed + noise
    if removed < _LEAST_NOISE_REMOVED * whole_noise:
        return []
    computing = [op for op in ops if op in moved - on_host]
    return list(dict.fromkeys(node for op in computing for node in op.origin.nodes[: 1 if is_copy(op) else None]))


def _weight_of(op: Op) -> float:
    return 0 if traits(op).moves_data else work_of(op)
