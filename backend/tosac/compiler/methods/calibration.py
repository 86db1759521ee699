"""Calibrating methods together, so that they agree on their integer weights and on each state's grid."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.compiler.methods.schedule import Call
from tosac.ir.grids import grid_for, range_of, scale_of
from tosac.ir.model import Sample
from tosac.ir.primitives import Kind, traits
from tosac.quantize.equalize import equalize
from tosac.quantize.observe import Observer
from tosac.quantize.scales import Grid, Quantized
from tosac_schemas.errors import in_method
from tosac_schemas.graph import DType, Graph, Op, TensorType, Value

_KEPT_SAMPLES = 2  # They are run from the first state, and many might fill a cache.


def calibrated(analyses: Mapping[str, Analysis], calls: Iterable[Call]) -> dict[str, Analysis]:
    options = next(iter(analyses.values())).options
    keeps_rows = options.calibration_method == "percentile"
    observers = {name: Observer(each.graph, keeps_rows, each.watch_ports) for name, each in analyses.items()}
    states, firsts = dict[str, Tensor](), {name: list[Sample]() for name in analyses}
    for call in calls:
        buffers = analyses[call.method].model.states
        states = {} if call.starts_anew else states
        with in_method(call.method):
            results = observers[call.method].run([*call.sample, *(states.get(b.name, b.initial) for b in buffers)])
        states |= zip((buffer.name for buffer in buffers), results[len(results) - len(buffers) :], strict=True)
        if len(firsts[call.method]) < _KEPT_SAMPLES:
            firsts[call.method].append(call.sample)

    graphs = [analysis.graph for analysis in analyses.values()]
    ops = tuple(op for graph in graphs for op in graph.ops)
    if options.equalize and not any(analysis.model.weight_scales for analysis in analyses.values()):
        inputs, outputs = (tuple(v for graph in graphs for v in getattr(graph, side)) for side in ("inputs", "outputs"))
        statistics = {value: seen for observer in observers.values() for value, seen in observer.statistics.items()}
        ops = equalize(Graph(inputs, ops, outputs), statistics, _around_equal_weights(ops)).ops
    remaining = iter(ops)
    return {
        name: replace(
            analysis,
            graph=replace(analysis.graph, ops=tuple(next(remaining) for _ in analysis.graph.ops)),
            evidence=replace(analysis.evidence, statistics=observers[name].statistics),
            samples=firsts[name],
        )
        for name, analysis in analyses.items()
    }


def _around_equal_weights(ops: Sequence[Op]) -> Iterator[tuple[Value, Value]]:
    twins: dict[object, Op] = {}
    for op in (op for op in ops if traits(op).has_weights):
        weight = op.inputs[1]
        twin = twins.setdefault((op.kind, op.attrs.get("groups"), weight.shape, hash(weight.data.tobytes())), op)
        if twin.inputs[0].shape[-1] == op.inputs[0].shape[-1] and not op.inputs[0].is_constant:
            yield from ((twin.inputs[0], op.inputs[0]), (twin.output, op.output))


def quantized_alike(analyses: Mapping[str, Analysis]) -> dict[str, Quantized]:
    apart = {name: analysis.quantize() for name, analysis in analyses.items()}
    roles = {name: dict(_shared_roles(analysis)) for name, analysis in analyses.items()}
    wishes = defaultdict[Hashable, list[TensorType]](list)
    for name, analysis in analyses.items():
        for value, role in roles[name].items():
            if (type := apart[name].values.get(value, value).type).quant and not _is_only_cleared(analysis, value):
                wishes[role].append(type)

    def pinned(name: str, analysis: Analysis) -> Quantized:
        grids = {value: _covering(wishes[role]) for value, role in roles[name].items() if role in wishes}
        if not grids or not analysis.evidence.statistics:
            return apart[name]
        return replace(analysis, evidence=replace(analysis.evidence, pinned=grids)).quantize()

    return {name: pinned(name, analysis) for name, analysis in analyses.items()}


def _shared_roles(analysis: Analysis) -> Iterator[tuple[Value, Hashable]]:
    """Tensors of one role get one grid. A state is then not rounded again, and the CPU's tables are equal."""
    yield from ((analysis.graph.inputs[tie.input], tie.name) for tie in analysis.ties)
    for op in (op for op in analysis.graph.ops if op.kind == Kind.HOST and len(op.outputs) == 1):
        call = op.attrs["call"]
        table = next(iter(call.args), None)
        if isinstance(table, Tensor) and table.is_floating_point() and not table.is_sparse:
            yield op.output, (call.name, table.shape, hash(table.float().numpy().tobytes()))


def _is_only_cleared(analysis: Analysis, state: Value) -> bool:
    """Then the method has no say in its range."""
    graph = analysis.graph
    results = (graph.outputs[tie.output] for tie in analysis.ties if graph.inputs[tie.input] is state)
    return any(result.is_constant for result in results) and not graph.readers()[state]


def _covering(types: Sequence[TensorType]) -> Grid:
    """One of the grids themselves if that will do, since it may hold whole numbers or a marker exactly."""
    grids = [(type.dtype, type.quant) for type in types if type.quant]
    width = DType.INT16 if any(dtype is DType.INT16 for dtype, _ in grids) else DType.INT8
    covered = functools.reduce(operator.or_, (range_of(quant, dtype) for dtype, quant in grids))
    for type, (dtype, quant) in zip(types, grids, strict=True):
        own, step = range_of(quant, dtype), scale_of(type)
        if dtype is width and own.low - step <= covered.low and covered.high <= own.high + step:
            return dtype, quant
    are_whole = all(math.log2(scale_of(type)).is_integer() and scale_of(type) <= 1 for type in types)
    return width, grid_for(covered, width, not any(quant.zero_point for _, quant in grids), are_whole)
