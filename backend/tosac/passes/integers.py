"""Keeping the CPU's share of a split model in integers, wherever that gives the very same result.

The graph has plain tensors, with `quantize` and `dequantize` around each partition.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tosac.ir import meanings
from tosac.ir.builder import Rebuilder
from tosac.ir.compose import gather
from tosac.ir.evaluate import apply, is_scalar
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind, Role, traits
from tosac_schemas.graph import DType, Graph, Op, Quant, TensorType, Value

_ONLY_COMPARE = (Kind.ARGMAX, Kind.ARGSORT, Kind.EQ, Kind.GT, Kind.GE)
_LEAVE_SOME_OUT = (Kind.SELECT, Kind.GATHER, Kind.SLICE, Kind.SORT)


class PortScale(NamedTuple):
    dtype: DType
    quant: Quant

    def quantize(self, x: Expr) -> Expr:
        return x.op(Kind.QUANTIZE, quant=self.quant, dtype=self.dtype)

    def dequantize(self, x: Expr) -> Expr:
        return x.op(Kind.DEQUANTIZE, quant=self.quant, dtype=DType.FP32)

    def holds(self, reals: Tensor) -> bool:
        return torch.equal(meanings.requantize(reals.float(), self.quant, self.dtype), reals.float())


class Carried(NamedTuple):
    """A state, by its places among the graph's inputs and outputs."""

    input: int
    output: int
    initial: Tensor
    is_returned: bool  # so that the caller would see it rounded


class InIntegers(NamedTuple):
    graph: Graph
    input_grids: Sequence[PortScale | None]
    output_grids: Sequence[PortScale | None]


def keep_integers(graph: Graph, states: Sequence[Carried]) -> InIntegers:
    """A port becomes an integer one if the graph would quantize it first, or dequantize it last."""
    graph = _dequantize_late(graph)
    carried = {state: grid for state in states if (grid := _grid_of_state(graph, state))}
    wanted = _wanted_grids(graph, {state.output: grid for state, grid in carried.items()})
    entering = dict(enumerate(map(wanted.get, graph.inputs))) | {state.input: carried.get(state) for state in states}
    leaving = {state.output: carried.get(state) for state in states}
    graph = _dequantize_late(_quantize_early(_with_integer_ports(graph, entering, leaving)))
    makers, outputs = graph.producers(), list(graph.outputs)
    for index, value in enumerate(outputs):
        if index not in leaving and (grid := _grid_left(makers.get(value))):
            outputs[index], leaving[index] = makers[value].inputs[0], grid
    graph = _as_tables(Graph(graph.inputs, graph.ops, tuple(outputs)))
    return InIntegers(graph, list(entering.values()), [leaving.get(index) for index in range(len(outputs))])


def _grid_left(op: Op | None) -> PortScale | None:
    has_one = op and op.kind == Kind.DEQUANTIZE and op.inputs[0].dtype.bits <= 16
    return PortScale(op.inputs[0].dtype, op.attrs["quant"]) if op and has_one else None


def _grid_entered(op: Op | None) -> PortScale | None:
    has_one = op and op.kind == Kind.QUANTIZE and op.output.dtype.bits <= 16
    return PortScale(op.output.dtype, op.attrs["quant"]) if op and has_one else None


def _copies(op: Op | None) -> bool:
    """Quantizing keeps the order of numbers, so it may come before such an operator or after it."""
    return op is not None and traits(op).role is Role.COPIES and op.output.dtype.is_float


def _reals(op: Op) -> list[Value]:
    return [value for value in op.inputs if value.dtype.is_float]


def _adds_only_levels(op: Op, grid: PortScale) -> bool:
    bounds = [op.attrs[name] for name in ("low", "high") if math.isfinite(op.attrs.get(name, math.inf))]
    constants = [torch.from_numpy(value.data) for value in _reals(op) if value.is_constant]
    return all(map(grid.holds, [torch.tensor([op.attrs.get("value", 0), *bounds]), *constants]))


def _in_integers(op: Op, operands: Sequence[Expr], grid: PortScale) -> Expr:
    first, *rest = operands

    def level(real: float) -> int:
        return int(meanings.quantize(torch.tensor(float(real)), grid.quant, grid.dtype))

    if op.kind == Kind.CLAMP:
        return first.clamp(level(op.attrs["low"]), level(op.attrs["high"])).cast(grid.dtype)
    fill = {"value": level(op.attrs["value"])} if op.kind == Kind.PAD else {}
    return (
        first.builder.view(first, **op.attrs)
        if op.kind == Kind.VIEW
        else first.op(op.kind, *rest, **{**op.attrs, **fill})
    )


def _dequantize_late(graph: Graph) -> Graph:
    new = Rebuilder(graph)

    def rule(op: Op) -> Expr | None:
        makers = {v: new.producers.get(new[v].value) for v in _reals(op) if not new[v].is_constant}
        grid, *others = {_grid_left(maker) for maker in makers.values()} or {None}
        if others or grid is None:
            return None
        stored = {value: Expr(new, maker.inputs[0]) for value, maker in makers.items() if maker}
        if _grid_entered(op) == grid:
            return stored[op.inputs[0]]
        if not (_copies(op) or op.kind in _ONLY_COMPARE) or not _adds_only_levels(op, grid):
            return None
        operands = [stored.get(v) or (grid.quantize(new[v]) if v.dtype.is_float else new[v]) for v in op.inputs]
        result = _in_integers(op, operands, grid)
        return grid.dequantize(result) if _copies(op) else result

    return new.run(rule)


def _wanted_grids(graph: Graph, of_outputs: Mapping[int, PortScale]) -> dict[Value, PortScale | None]:
    """For each tensor, the grid that every one of its readers rounds it to, at once or after copying it."""
    wanted: dict[Value, PortScale | None] = {}

    def ask(value: Value, grid: PortScale | None) -> None:
        wanted[value] = grid if wanted.get(value, grid) == grid else None

    for index, value in enumerate(graph.outputs):
        ask(value, of_outputs.get(index))
    computed = _computed_in_float(graph)
    for op in reversed(graph.ops):
        if op.kind in _LEAVE_SOME_OUT and op.output in computed:
            wanted[op.output] = None  # Quantizing NaN is an error, and the operator may be there to leave NaN out.
        for value in _reals(op):
            ask(value, wanted.get(op.output) if _copies(op) else _grid_entered(op))
    return wanted


def _computed_in_float(graph: Graph) -> set[Value]:
    """The results of the CPU's float arithmetic, and their copies. They may hold NaN."""
    computed: set[Value] = set()
    for op in graph.ops:
        is_exact = op.kind == Kind.DEQUANTIZE or (_copies(op) and computed.isdisjoint(op.inputs))
        if not is_exact:
            computed.update(value for value in op.outputs if value.dtype.is_float)
    return computed


def _quantize_early(graph: Graph) -> Graph:
    """A table that is only looked up is thereby stored in integers."""
    new, wanted, stored = Rebuilder(graph), _wanted_grids(graph, {}), dict[tuple[Value, PortScale], Expr]()

    def on_grid(value: Value, grid: PortScale) -> Expr:
        if (value, grid) not in stored:
            stored[value, grid] = grid.quantize(new[value])
        return stored[value, grid]

    def rule(op: Op) -> Expr | None:
        if grid := _grid_entered(op):
            return on_grid(op.inputs[0], grid)
        if _copies(op) and (grid := wanted.get(op.output)):
            operands = [on_grid(value, grid) if value.dtype.is_float else new[value] for value in op.inputs]
            stored[op.output, grid] = _in_integers(op, operands, grid)
        return None

    return new.run(rule)


def _grid_of_state(graph: Graph, state: Carried) -> PortScale | None:
    entering, makers = graph.inputs[state.input], graph.producers()
    if not entering.dtype.is_float:
        return None
    sources, copying = {graph.outputs[state.output]}, list[Op]()
    for op in reversed(graph.ops):
        if _copies(op) and op.output in sources:
            sources = sources - {op.output} | {value for value in _reals(op) if not value.is_constant}
            copying.append(op)
    own, *others = {_grid_left(makers.get(value)) for value in sources - {entering}} or {None}
    stays_on_its_own = own and not others and all(_adds_only_levels(op, own) for op in copying)
    if own and stays_on_its_own and own.holds(state.initial):
        return own
    reached, candidates = {entering}, list[PortScale | None]()
    for op in graph.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs if _copies(op) else ())
            candidates.append(_grid_entered(op))
    grid = next(filter(None, candidates), None)
    is_rounded_anyway = grid and _wanted_grids(graph, {state.output: grid}).get(entering) == grid
    return grid if is_rounded_anyway and (not state.is_returned or (stays_on_its_own and own == grid)) else None


def _with_integer_ports(
    graph: Graph, entering: Mapping[int, PortScale | None], leaving: Mapping[int, PortScale | None]
) -> Graph:
    new, inputs = Rebuilder(graph), list(graph.inputs)
    for index, value in enumerate(graph.inputs):
        if grid := entering[index]:
            inputs[index] = Value(TensorType(value.shape, grid.dtype), value.name)
            new.replaced[value] = grid.dequantize(Expr(new, inputs[index])).value
    for op in graph.ops:
        new.keep(op)
    outputs = [grid.quantize(new[v]) if (grid := leaving.get(i)) else new[v] for i, v in enumerate(graph.outputs)]
    return new.graph(inputs, [each.value for each in outputs])


def _as_tables(graph: Graph) -> Graph:
    """Float arithmetic from one integer to another is worked out here for every level."""
    new, known = Rebuilder(graph), dict[Value, tuple[Value, Tensor]]()

    def rule(op: Op) -> Expr | None:
        if _grid_left(op):
            least, greatest = op.inputs[0].dtype.limits
            known[op.output] = op.inputs[0], apply(op, [torch.arange(least, greatest + 1)])[0]
            return None
        source, *others = {known[v][0] if v in known else None for v in op.inputs if not is_scalar(v)} or {None}
        if source is None or others or not traits(op).elementwise or op.output.shape != source.shape:
            return None
        if op.kind == Kind.QUANTIZE and known[op.inputs[0]][1].isnan().any():
            return None  # A table has no entry for an error.
        (table,) = apply(op, [known[v][1] if v in known else torch.tensor(v.data.flat[0]) for v in op.inputs])
        known[op.output] = source, table
        return None if op.output.dtype.is_float else _looked_up(new[source], table, op.output.dtype)

    return new.run(rule)


def _looked_up(x: Expr, table: Tensor, dtype: DType) -> Expr | None:
    least, entries = x.dtype.limits[0], table.numpy()
    steps = np.flatnonzero(entries[1:] != entries[:-1])
    if dtype is DType.BOOL and len(steps) == 1:
        last_below = least + int(steps[0])
        return x > last_below if entries[-1] else x <= last_below
    if x.dtype.bits > 8:
        return None
    return gather(x.builder.constant(entries, dtype), 0, x.cast(DType.INT32) - least)
