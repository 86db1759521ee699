"""A split model as one graph for the device: each partition is a call, and the host operators are mid operators."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tosac.compiler.analysis import Analysis
from tosac.compiler.lowering import Part
from tosac.compiler.placement import Numbers
from tosac.compiler.streaming import first_values
from tosac.cpu.legal import for_the_cpu
from tosac.ir.arrays import as_pairs
from tosac.ir.builder import Builder, Rebuilder
from tosac.ir.compose import in_range, narrowed
from tosac.ir.expr import Expr
from tosac.ir.held import Complex, Held, Rows
from tosac.ir.integer_bounds import greatest
from tosac.ir.primitives import Kind
from tosac.ir.shuffle import inverse_of
from tosac.ir.structure import unique
from tosac.passes.integer_ranges import valid_ranges
from tosac.passes.integers import Carried, Grid, keep_integers
from tosac.passes.peepholes import share_duplicates
from tosac.runtime.ports import encode
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Array, DType, Graph, Op, Origin, Quant, Shape, TensorType, Value
from tosac_schemas.manifest import Port

Ports = tuple[Sequence[Port], Sequence[Port]]  # of one partition: its inputs and its outputs


class Extern(NamedTuple):
    """A host operator that the user's firmware must supply."""

    operator: str
    reason: str
    origin: Origin


@dataclass(frozen=True)
class Joined:
    """A host call in `graph` has the attribute `partition` or `extern`.

    The ports are the model's, then its buffers, and last the number of rows of each output that has no fixed one.
    """

    graph: Graph
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    states: Sequence[Carried]
    counted: Sequence[int]  # the outputs with no fixed number of rows

    @property
    def state_places(self) -> list[tuple[int, int]]:
        return [(state.input, state.output) for state in self.states]

    def stored(self, results: Sequence[Tensor]) -> list[Array]:
        """The host's results, as the device's output ports hold them."""
        tensors = list(map(as_pairs, results))
        tensors += [torch.tensor(len(results[index])) for index in self.counted]
        for index in self.counted:
            rows, room = tensors[index], self.outputs[index].shape[0]
            tensors[index] = torch.cat([rows, rows.new_zeros(room - len(rows), *rows.shape[1:])])
        return [encode(y, port) for y, port in zip(tensors, self.outputs, strict=True)]


def join(analysis: Analysis, graph: Graph, steps: Sequence[Op | Part], ports: Sequence[Ports]) -> Joined:
    """Raises `Unsupported` if C has no type for some tensor."""
    return _Joiner(analysis, graph, steps, ports).run()


def _plain(type: TensorType) -> TensorType:
    return TensorType(type.shape, DType.FP32 if type.quant or type.dtype.is_float else type.dtype)


def _parts_of(held: Held) -> list[Expr]:
    if isinstance(held, Expr):
        return [held]
    return list(held.parts) if isinstance(held, Complex) else [held.padded, held.count]


def _with_parts(held: Held, parts: Iterator[Expr]) -> Held:
    if isinstance(held, Expr):
        return next(parts)
    return (
        Complex(next(parts), next(parts)) if isinstance(held, Complex) else Rows(next(parts), next(parts), held.dtype)
    )


def _grid_of(port: Port, value: Value) -> Grid | None:
    """Only partitions see a port with a scale for each channel, so its mid tensor's grid can stand in for those."""
    if port.scales and value.type.quant:
        return Grid(port.dtype, value.type.quant)
    return None if port.scale is None else Grid(port.dtype, Quant(port.scale, port.zero_point or 0))


class _Joiner:
    def __init__(self, analysis: Analysis, graph: Graph, steps: Sequence[Op | Part], ports: Sequence[Ports]) -> None:
        self.analysis, self.graph, self.steps, self.builder = analysis, graph, steps, Builder()
        self.parts = dict(zip((step.graph for step in steps if isinstance(step, Part)), ports, strict=True))
        self.held: dict[Value, Held] = {}
        self.first_ports: dict[Value, Port] = {}
        for part, (inputs, outputs) in reversed(self.parts.items()):
            self.first_ports |= zip((*part.inputs, *part.outputs), (*inputs, *outputs), strict=True)
        self.first_ports |= {
            v: p for part, (_, made) in self.parts.items() for v, p in zip(part.outputs, made, strict=True)
        }

    def run(self) -> Joined:
        model, ties, graph = self.analysis.model, self.analysis.ties, self.graph
        if any(value.dtype is DType.OPAQUE or not value.type.size for value in graph.inputs):
            raise Unsupported("one of its inputs is empty or sparse")
        input_orders, output_orders = ([self._order(value) for value in side] for side in (graph.inputs, graph.outputs))
        inputs = [
            Value(_plain(v.type).with_shape(v.shape[i] for i in order))
            for v, order in zip(graph.inputs, input_orders, strict=True)
        ]
        for value, stored, order in zip(graph.inputs, inputs, input_orders, strict=True):
            self.held[value] = Expr(self.builder, stored).permute(*inverse_of(order))
        for step in self.steps:
            self.held |= self._call(step) if isinstance(step, Op) else self._partition(step.graph)
        for tie in ties:
            output_orders[tie.output] = input_orders[tie.input]
        results = [
            self._result(value, original)
            for value, original in zip(graph.outputs, self.analysis.graph.outputs, strict=True)
        ]
        for tie in ties:
            next_value = results[tie.output]
            if isinstance(next_value, Expr) and graph.inputs[tie.input].dtype is DType.INT32:
                results[tie.output] = narrowed(next_value)  # A state has one type at both ends.
        output_orders = [o if isinstance(held, Expr) else () for o, held in zip(output_orders, results, strict=True)]
        counts = {index: held.count for index, held in enumerate(results) if isinstance(held, Rows)}
        outputs = [*map(_as_port, results, output_orders), *(count.value for count in counts.values())]

        start = first_values(model, ties)
        returned = len(graph.outputs) - len(model.states)
        states = [Carried(tie.input, tie.output, as_pairs(start[tie.input]), tie.output < returned) for tie in ties]
        states = [] if self.analysis.shares_states else states
        whole, input_grids, output_grids = keep_integers(share_duplicates(self.builder.graph(inputs, outputs)), states)

        entering, leaving = model.port_names()
        names = unique([*entering, *leaving, *(f"{leaving[index]}_rows" for index in counts)])
        marks = {tie.input: tie.name for tie in ties} | {len(inputs) + tie.output: tie.name for tie in ties}
        sources = [self.first_ports.get(value) for value in (*graph.inputs, *graph.outputs)] + [None] * len(counts)
        columns = (
            (*whole.inputs, *whole.outputs),
            (*input_grids, *output_grids),
            (*input_orders, *output_orders, *[()] * len(counts)),
        )
        every = list(map(_port, *columns, names, map(marks.get, range(len(sources))), sources))
        ranges = valid_ranges(model, graph, in_floats=self.analysis.placer.numbers is Numbers.FLOAT)
        for index, value in enumerate(graph.inputs):
            every[index] = every[index].model_copy(update={"valid_range": ranges.get(value)})
        return Joined(whole, every[: len(inputs)], every[len(inputs) :], states, list(counts))

    def _order(self, value: Value) -> Shape:
        """That of a partition which has the tensor as a port, so that nothing is left to transpose."""
        return self.first_ports[value].dim_order if value in self.first_ports else tuple(range(value.rank))

    def _result(self, value: Value, original: Value) -> Held:
        if value in self.held:
            return self.held[value]
        return self.builder.constant(original.data, _plain(original.type).dtype)

    def _partition(self, part: Graph) -> dict[Value, Held]:
        (entering, leaving), operands = self.parts[part], list[Value]()
        for value, port in zip(part.inputs, entering, strict=True):
            x, grid = self.held[value], _grid_of(port, value)
            assert isinstance(x, Expr)
            if port.valid_range:
                x = in_range(x, *port.valid_range).cast(port.dtype)
            operands.append((grid.quantize(x) if grid else x).permute(*port.dim_order).value)
        results = tuple(Value(TensorType(port.shape, port.dtype), port.name) for port in leaving)
        bounds = [greatest(part.producers(), value) for value in part.outputs]
        attrs = {"partition": list(self.parts).index(part), "greatest": bounds}
        self.builder.append(Op(Kind.HOST, tuple(operands), results, attrs))
        found: dict[Value, Held] = {}
        for value, port, result in zip(part.outputs, leaving, results, strict=True):
            y, grid = Expr(self.builder, result).permute(*inverse_of(port.dim_order)), _grid_of(port, value)
            found[value] = grid.dequantize(y) if grid else y
        return found

    def _call(self, op: Op) -> dict[Value, Held]:
        self.builder.origin, operands = op.origin, [self.held[value] for value in op.inputs]
        try:
            return self._imported(op, operands)
        except Unsupported as reason:
            name = op.attrs["call"].name
            if any(value.dtype is DType.OPAQUE for value in op.outputs):
                where = op.origin.source and f" ({op.origin.source})"
                raise Unsupported(f"C has no type for the result of {name}{where}: {reason.reason}") from None
            results = tuple(Value(_plain(value.type)) for value in op.outputs)
            inputs = tuple(part.value for held in operands for part in _parts_of(held))
            self.builder.append(
                Op(Kind.HOST, inputs, results, {"extern": Extern(name, reason.reason, op.origin)}, op.origin)
            )
            return {value: Expr(self.builder, result) for value, result in zip(op.outputs, results, strict=True)}

    def _imported(self, op: Op, operands: Sequence[Held]) -> dict[Value, Held]:
        """Built apart first, because it may turn out to have no C."""
        apart = Builder()
        apart.origin, apart.producers = op.origin, dict(self.builder.producers)
        results = self.analysis.model.import_for_cpu(apart, op.attrs["call"], operands)
        found = {value: held for value, held in zip(op.outputs, results, strict=False) if held}
        later = (step if isinstance(step, Op) else step.graph for step in self.steps)
        missing = set(op.outputs) - found.keys()
        if missing and any(
            not missing.isdisjoint(values) for values in (self.graph.outputs, *(s.inputs for s in later))
        ):
            raise Unsupported("tosac cannot compute one of its results")
        made = [part.value for held in found.values() for part in _parts_of(held)]
        read = dict.fromkeys((*(value for each in apart.ops for value in each.inputs), *made))
        own = {value for each in apart.ops for value in each.outputs}
        body = for_the_cpu(apart.graph([value for value in read if value not in own and not value.is_constant], made))
        new = Rebuilder(body)
        new.ops, new.producers, new.origin = self.builder.ops, self.builder.producers, op.origin
        for each in body.ops:
            require(each.output.type.size, "it works on an empty tensor")
            if each.output.dtype.is_float and each.output.dtype is not DType.FP32:  # The CPU has one kind of float.
                attrs = {**each.attrs, "dtype": DType.FP32} if "dtype" in each.attrs else each.attrs
                new.replace(each, new.emit(each.kind, *(_as_float32(x) for x in new.operands(each)), **attrs))
            else:
                new.keep(each)
        parts = (Expr(self.builder, new[value].value) for value in body.outputs)
        return {value: _with_parts(held, parts) for value, held in found.items()}


def _as_float32(x: Expr) -> Expr:
    return x.builder.constant(x.data, DType.FP32) if x.is_constant and x.dtype.is_float else x


def _as_port(held: Held, order: Shape) -> Value:
    if isinstance(held, Expr):
        return held.permute(*order).value if len(order) == held.rank else held.value
    return (held.as_real() if isinstance(held, Complex) else held.filled(0)).value


def _port(value: Value, grid: Grid | None, order: Shape, name: str, state: str | None, source: Port | None) -> Port:
    order = order if len(order) == value.rank else tuple(range(value.rank))
    if not math.prod(value.shape):
        raise Unsupported(f"its result {name} is empty")
    if source and source.scales:
        return source.model_copy(update={"name": name})
    scale, zero_point = (float(np.asarray(grid.quant.scale)), grid.quant.zero_point) if grid else (None, None)
    dtype = DType.FP32 if value.dtype.is_float else value.dtype
    return Port(
        name=name,
        shape=value.shape,
        dtype=dtype,
        scale=scale,
        zero_point=zero_point,
        dim_order=order,
        state=state,
    )
