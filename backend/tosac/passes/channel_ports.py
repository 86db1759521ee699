"""Ports with a scale for each channel.

The NPU has one scale for a tensor. So it gets such a port as a unit tensor, whose channels each fill -1 to 1, and the
arithmetic that undoes this merges into the model's own. What the port's conversion does is in the graph as a host
call, so that the graph still takes and returns the model's tensors. It is stripped before lowering.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from tosac.ir.builder import Rebuilder
from tosac.ir.evaluate import results_of
from tosac.ir.expr import Expr, concat
from tosac.ir.host import CallOperand, HostCall
from tosac.ir.primitives import Kind
from tosac.passes.affine import linear_terms
from tosac_schemas.graph import Array, Graph, Op, Origin, Shape, Value


class Channels(NamedTuple):
    """real = unit * reach + centre, along an axis."""

    axis: int
    reach: Array
    centre: Array

    def spread(self, term: Array, shape: Shape) -> Array:
        return np.broadcast_to(term.reshape(-1, *[1] * (len(shape) - self.axis - 1)), shape)


class ChannelPorts(NamedTuple):
    """By position among the graph's inputs and outputs."""

    inputs: Mapping[int, Channels] = {}
    outputs: Mapping[int, Channels] = {}


@dataclass(frozen=True)
class _Conversion(HostCall):
    channels: Channels


class _Deferred(NamedTuple):
    """unit * scale + shift. The terms stay in float64, since a standardization all but cancels them."""

    unit: Expr
    scale: Array
    shift: Array


def with_unit_ports(graph: Graph, ports: ChannelPorts) -> Graph:
    if ports.inputs:
        graph = _with_unit_inputs(graph, ports.inputs)
    if not ports.outputs:
        return graph
    new, outputs = _copied(graph), list(graph.outputs)
    for position, channels in ports.outputs.items():

        def to_unit(x: Expr, labels: Array, channels: Channels = channels) -> Expr:
            return _affine(_Deferred(x, (1 / channels.reach)[labels], (-channels.centre / channels.reach)[labels]))

        unit = _at_parts(new, outputs[position], _labels(outputs[position], channels.axis), to_unit)
        outputs[position] = unit.value
    return new.graph(graph.inputs, outputs)


def is_joined(makers: Mapping[Value, Op], value: Value) -> bool:
    """Whether it has several parts."""
    op = makers.get(value)
    if op and op.kind == Kind.VIEW:
        return is_joined(makers, op.inputs[0])
    return op is not None and op.kind == Kind.CONCAT


def parts_of(graph: Graph, output: Value, axis: int) -> list[Array]:
    """The channels in each of the tensors that an output joins."""
    parts: list[Array] = []

    def note(x: Expr, labels: Array) -> Expr:
        parts.append(np.unique(labels))
        return x

    _at_parts(_copied(graph), output, _labels(output, axis), note)
    return parts


def with_conversions(graph: Graph, ports: ChannelPorts) -> Graph:
    """Around a graph with unit ports."""
    inputs, outputs, ops, makers = list(graph.inputs), list(graph.outputs), list(graph.ops), graph.producers()

    def conversion(x: Value, y: Value, channels: Channels, scale: Array, shift: Array, origin: Origin) -> Op:
        terms = [torch.tensor(_smallest(channels.spread(term, x.shape))) for term in (shift, scale)]
        call = _Conversion("aten.addcmul.default", [terms[0], CallOperand(0, torch.float64), terms[1]], {}, channels)
        return Op(Kind.HOST, (x,), (y,), {"call": call}, origin)

    for position, channels in ports.inputs.items():
        unit, (_, reach, centre) = inputs[position], channels
        inputs[position] = Value(unit.type, unit.name)
        ops.insert(0, conversion(inputs[position], unit, channels, 1 / reach, -centre / reach, Origin((unit.name,))))
    for position, channels in ports.outputs.items():
        unit, (_, reach, centre) = outputs[position], channels
        outputs[position] = Value(unit.type, unit.name)
        ops.append(conversion(unit, outputs[position], channels, reach, centre, makers[unit].origin))
    return Graph(tuple(inputs), tuple(ops), tuple(outputs))


def without_conversions(graph: Graph) -> tuple[Graph, dict[Value, Channels]]:
    """The graph with unit ports, and what each stands for."""
    units, channels, ops = dict[Value, Value](), dict[Value, Channels](), list[Op]()
    for op in graph.ops:
        if isinstance(call := op.attrs.get("call"), _Conversion):
            port, unit = (op.inputs[0], op.output) if op.inputs[0] in graph.inputs else (op.output, op.inputs[0])
            units[port], channels[unit] = unit, call.channels
        else:
            ops.append(op)
    inputs, outputs = (tuple(units.get(value, value) for value in side) for side in (graph.inputs, graph.outputs))
    return replace(graph, inputs=inputs, ops=tuple(ops), outputs=outputs), channels


def _with_unit_inputs(graph: Graph, ports: Mapping[int, Channels]) -> Graph:
    new, inputs, deferred = Rebuilder(graph), list(graph.inputs), dict[Value, _Deferred]()
    for position, channels in ports.items():
        real = inputs[position]
        inputs[position] = Value(real.type, real.name)
        terms = (channels.spread(term, real.shape) for term in (channels.reach, channels.centre))
        deferred[real] = _Deferred(Expr(new, inputs[position]), *terms)

    @functools.cache
    def compute(value: Value) -> None:
        if value in deferred:
            new.replaced[value] = _affine(deferred[value]).value

    for op in graph.ops:
        new.origin = op.origin
        variables = [value for value in op.inputs if not value.is_constant]
        later = len(variables) == 1 and variables[0] in deferred and _carried(new, op, deferred[variables[0]])
        if later:
            deferred[op.output] = later
        else:
            for value in variables:
                compute(value)
            new.keep(op)
        for value in set(op.outputs).intersection(graph.outputs):
            compute(value)
    return new.graph(inputs, [new[value].value for value in graph.outputs])


def _carried(new: Rebuilder, op: Op, x: _Deferred) -> _Deferred | None:
    """Past an operator that only moves data, or is linear."""
    if op.kind in (Kind.VIEW, Kind.SLICE):
        unit = new.view(x.unit, **op.attrs) if op.kind == Kind.VIEW else x.unit.op(op.kind, **op.attrs)
        return _Deferred(unit, _moved(op, x.scale), _moved(op, x.shift))
    if op.kind != Kind.HOST and op.output.type == x.unit.type and (terms := linear_terms(op)) is not None:
        return _Deferred(x.unit, x.scale * terms[0], x.shift * terms[0] + terms[1])
    return None


def _at_parts(new: Rebuilder, value: Value, labels: Array, change: Callable[[Expr, Array], Expr]) -> Expr:
    """Joins the parts of `value` again, each changed. `labels` gives every element its channel."""
    op = new.makers.get(value)
    if op is None or op.kind not in (Kind.VIEW, Kind.CONCAT):
        new.origin = op.origin if op else new.origin
        return change(new[value], labels)
    sizes = [each.type.size for each in op.inputs]
    starts = np.cumsum([0, *sizes])
    places = [start + np.arange(v.type.size).reshape(v.shape) for start, v in zip(starts, op.inputs, strict=False)]
    before = np.empty(sum(sizes), int)
    before[_moved(op, *places)] = labels
    new.origin = op.origin
    parts = [_at_parts(new, v, before[place], change) for v, place in zip(op.inputs, places, strict=True)]
    new.origin = op.origin
    return new.view(parts[0], **op.attrs) if op.kind == Kind.VIEW else concat(parts, op.attrs["axis"])


def _copied(graph: Graph) -> Rebuilder:
    new = Rebuilder(graph)
    for op in graph.ops:
        new.append(op)
    return new


def _labels(value: Value, axis: int) -> Array:
    return np.broadcast_to(np.indices(value.shape, sparse=True)[axis], value.shape)


def _moved(op: Op, *arrays: Array) -> Array:
    return results_of(op, [torch.tensor(array) for array in arrays])[0].numpy()


def _affine(x: _Deferred) -> Expr:
    return x.unit.op(Kind.AFFINE, *(x.unit.constant(_smallest(term)) for term in (x.scale, x.shift)))


def _smallest(term: Array) -> Array:
    """With one entry along each axis where all are equal."""
    for axis in range(term.ndim):
        first = term.take([0], axis)
        term = first if (term == first).all() else term
    return term
