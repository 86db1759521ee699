"""From a calibrated workload and a choice of precisions to its quantized graphs."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tosac.compiler.analysis import Analysis, MethodAnalysis
from tosac.compiler.choices import PortName, PrecisionChoices, nodes_of
from tosac.compiler.placement import Numbers
from tosac.ir.grids import grid_for, range_of, scale_of
from tosac.ir.primitives import Kind, traits
from tosac.ir.turns import Call
from tosac.passes.running import after_pass
from tosac.quantize.compensation import SPARSE_RUN, Compensation
from tosac.quantize.evidence import Grid
from tosac.quantize.rules import Precisions
from tosac.quantize.scales import Quantized
from tosac.quantize.sensitivity import Sensitivity
from tosac.quantize.tables import with_packed_tables
from tosac.quantize.weights import RoundedWeights, Rounding, nearest, round_weights
from tosac_schemas.graph import DType, Op, TensorType, Value

_LEAST_INPUTS = 16
_LEAST_PIXELS = 16  # With fewer, reading the weights takes longer than multiplying.


class WeightFits:
    """What lossy or compensated weights are fitted to. It spans the methods, so equal weights get equal integers."""

    def __init__(self, analysis: Analysis, calls: Sequence[Call]) -> None:
        self._traces = analysis.traces(calls)
        self.rounded = RoundedWeights()

    @functools.cached_property
    def compensation(self) -> Compensation:
        return Compensation(self._traces)

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        return Sensitivity(self._traces)


def quantize(analysis: Analysis, choices: PrecisionChoices, fits: WeightFits) -> dict[str, Quantized]:
    methods = analysis.methods
    if any(method.placer.numbers is Numbers.FLOAT for method in methods.values()):
        return {name: Quantized(method.graph, {}, ()) for name, method in methods.items()}
    methods = {name: _with_int8_ports(name, method, choices.int8_ports) for name, method in methods.items()}
    precisions = {name: _widened(method, nodes_of(name, choices.int16_nodes)) for name, method in methods.items()}
    scaled = {name: method.with_scales(precisions[name]) for name, method in methods.items()}
    if len(methods) > 1:
        for name, pinned in _common_scales(methods, scaled).items():
            evidence = replace(methods[name].evidence, pinned=pinned)
            scaled[name] = replace(methods[name], evidence=evidence).with_scales(precisions[name])

    rounding: Rounding = nearest
    if choices.compensates:
        rounding = fits.compensation.with_sparse(_sparse_weights(analysis, choices))
    least_steps = {} if choices.weight_noise_db is None else fits.sensitivity.steps(choices.weight_noise_db)
    quantized = {}
    for name, method in methods.items():
        own = scaled[name]
        graph = round_weights(
            own.graph,
            method.rules,
            precisions[name],
            method.model.weight_scales,
            own.input_means,
            rounding,
            least_steps,
            own.keeping_zeros,
            fits.rounded,
        )
        graph = after_pass("quantize", graph)
        if choices.packs_tables:
            graph = with_packed_tables(graph)
        quantized[name] = replace(own, graph=graph)
    return quantized


def _with_int8_ports(name: str, method: MethodAnalysis, kept: Sequence[PortName]) -> MethodAnalysis:
    values = {value for port, value in method.stored_ports(name).items() if port in kept}
    return replace(method, evidence=replace(method.evidence, int8_ports=values))


def _widened(method: MethodAnalysis, nodes: frozenset[str]) -> Precisions:
    given = method.placer.precisions
    wide = {node: replace(given.by_node.get(node, given.default), activations=DType.INT16) for node in nodes}
    return replace(given, by_node={**given.by_node, **wide})


def _sparse_weights(analysis: Analysis, choices: PrecisionChoices) -> set[Value]:
    weights = set()
    for name, method in analysis.methods.items():
        nodes = nodes_of(name, choices.sparse_nodes)
        for op in method.graph.ops:
            if op.origin.node in nodes and gains_from_zeros(op):
                weights.add(op.inputs[1])
    return weights


def gains_from_zeros(op: Op) -> bool:
    """Whether the layer is faster if two in every four of its weights are zero."""
    if not traits(op).has_weights or op.attrs.get("groups", 1) > 1:
        return False
    inputs = op.inputs[1].shape[-1]
    pixels = op.output.type.size // op.output.shape[-1]
    return inputs % SPARSE_RUN == 0 and inputs >= _LEAST_INPUTS and pixels >= _LEAST_PIXELS


def _common_scales(
    methods: Mapping[str, MethodAnalysis], apart: Mapping[str, Quantized]
) -> dict[str, dict[Value, Grid]]:
    """By method, the scale and zero point that each tensor needs in order to agree with the other methods."""
    roles = {name: dict(_shared_roles(method)) for name, method in methods.items()}
    wishes = defaultdict[Hashable, list[TensorType]](list)
    for name, method in methods.items():
        for value, role in roles[name].items():
            wished = apart[name].values.get(value, value).type
            if wished.quant and not _is_only_cleared(method, value):
                wishes[role].append(wished)
    pinned = {}
    for name, method in methods.items():
        own = {value: _covering(wishes[role]) for value, role in roles[name].items() if role in wishes}
        if own and method.evidence.statistics:
            pinned[name] = own
    return pinned


def _shared_roles(method: MethodAnalysis) -> Iterator[tuple[Value, Hashable]]:
    """Tensors of one role get one scale. A state is then not rounded again, and the CPU's tables are equal."""
    for tie in method.ties:
        yield method.graph.inputs[tie.input], tie.name
    for op in method.graph.ops:
        if op.kind != Kind.HOST or len(op.outputs) != 1:
            continue
        call = op.attrs["call"]
        table = next(iter(call.args), None)
        if isinstance(table, Tensor) and table.is_floating_point() and not table.is_sparse:
            yield op.output, (call.name, table.shape, hash(table.float().numpy().tobytes()))


def _is_only_cleared(method: MethodAnalysis, state: Value) -> bool:
    """Whether the method sets this state to a constant and never reads it."""
    graph = method.graph
    results = (graph.outputs[tie.output] for tie in method.ties if graph.inputs[tie.input] is state)
    return any(result.is_constant for result in results) and not graph.readers()[state]


def _covering(types: Sequence[TensorType]) -> Grid:
    """One of their own scales if that will do, since it may hold whole numbers or a marker exactly."""
    grids = [(each.dtype, each.quant) for each in types if each.quant]
    width = DType.INT16 if any(dtype is DType.INT16 for dtype, _ in grids) else DType.INT8
    covered = functools.reduce(operator.or_, (range_of(quant, dtype) for dtype, quant in grids))
    for each, (dtype, quant) in zip(types, grids, strict=True):
        own = range_of(quant, dtype)
        step = scale_of(each)
        if dtype is width and own.low - step <= covered.low and covered.high <= own.high + step:
            return dtype, quant
    are_whole = all(math.log2(scale_of(each)).is_integer() and scale_of(each) <= 1 for each in types)
    is_symmetric = not any(quant.zero_point for _, quant in grids)
    return width, grid_for(covered, width, is_symmetric, are_whole)
