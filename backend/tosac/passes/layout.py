"""Choosing the order in which each tensor's axes are stored.

Operators that work in any order form regions, and all tensors of a region share one permutation. Views, and operators
with a fixed layout, link the regions. Each region in turn takes the permutation under which its links move the fewest
bytes.

    conv -> to NCHW -> relu -> add -> to NHWC -> conv      becomes      conv -> relu -> add -> conv
"""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind, traits
from tosac.ir.shuffle import Shuffle, inverse_of
from tosac.passes.groups import Groups
from tosac_schemas.graph import Graph, Op, Shape, Value
from tosac_schemas.shapes import permuted

_MOST_ORDERS = 8  # tried for one region, which keeps the pass linear


class Ports(enum.Enum):
    FIXED = enum.auto()  # inputs and outputs keep PyTorch's order
    FREE = enum.auto()  # they take their region's order
    FREE_LATER = enum.auto()  # they keep their order for now, through views that are counted as free


class LaidOut(NamedTuple):
    graph: Graph
    input_orders: tuple[Shape, ...]  # the stored tensor is `tensor.permute(order)`
    output_orders: tuple[Shape, ...]


@dataclass(eq=False)
class _Region:
    order: Shape
    incoming: list[_Link] = field(default_factory=list)
    outgoing: list[_Link] = field(default_factory=list)


@dataclass(frozen=True)
class _Link:
    source: _Region
    source_shape: Shape
    shuffle: Shuffle
    result: _Region
    result_shape: Shape
    nbytes: int
    into_weights: bool = False  # the reader's weights can take any order of the last axis

    def cost(self) -> float:
        stored = _stored(self.source_shape, self.source.order, self.shuffle, self.result_shape, self.result.order)
        if stored is None:
            return 2.0 * self.nbytes
        if stored.moves and not (self.into_weights and within_channels(stored, self.result_shape[-1])):
            return self.nbytes
        # A plain reshape is free, but where axes of size 1 sit still matters to an NPU.
        return 1e-3 * (permuted(self.source_shape, self.source.order) != permuted(self.result_shape, self.result.order))

    def order_for_result(self) -> Shape | None:
        shuffle = Shuffle.of(self.source_shape, self.source.order).inverse().then(self.shuffle)
        return _matching_order(shuffle, self.result_shape, permuted(self.source_shape, self.source.order))

    def order_for_source(self) -> Shape | None:
        shuffle = self.shuffle.then(Shuffle.of(self.result_shape, self.result.order))
        stored = permuted(self.result_shape, self.result.order)
        return _matching_order(None if shuffle is None else shuffle.inverse(), self.source_shape, stored)


@functools.lru_cache(maxsize=4096)
def _stored(source: Shape, source_order: Shape, shuffle: Shuffle, result: Shape, result_order: Shape) -> Shuffle | None:
    first = Shuffle.of(source, source_order).inverse().then(shuffle)
    return None if first is None else first.then(Shuffle.of(result, result_order))


def within_channels(shuffle: Shuffle, channels: int) -> bool:
    """Whether `shuffle` only reorders each run of `channels` elements."""
    within_rows = shuffle.perm[:1] == (0,) and channels % math.prod(shuffle.split[1:]) == 0
    return within_rows or math.prod(shuffle.split) == channels


@functools.lru_cache(maxsize=4096)
def _matching_order(shuffle: Shuffle | None, shape: Shape, neighbour: Shape) -> Shape | None:
    """The order of `shape`'s axes that comes closest to how the neighbour stores them."""
    groups = None if shuffle is None else shuffle.groups(shape)
    if groups is None:
        return None
    real = iter(sorted((axis for axis, digits in enumerate(groups) if digits), key=lambda a: -groups[a][0][1]))
    units = iter(axis for axis, digits in enumerate(groups) if not digits)
    pattern = neighbour if sorted(neighbour) == sorted(shape) else shape
    return tuple(next(real if size > 1 else units) for size in pattern)


def _is_neutral(op: Op) -> bool:
    return traits(op).permute is not None


def _mixes_all_channels(op: Op | None) -> bool:
    return op is not None and traits(op).has_weights and op.attrs.get("groups", 1) == 1


def _regions(graph: Graph, ports: Ports) -> dict[Value, _Region]:
    groups: Groups[Value] = Groups()
    for op in filter(_is_neutral, graph.ops):
        for value in op.inputs:
            if not value.is_constant:
                groups.join(op.output, value)
    roots: dict[Value, _Region] = {}
    regions: dict[Value, _Region] = {}

    def unmoved(value: Value) -> _Region:
        return _Region(tuple(range(value.rank)))

    def link(
        source: _Region, value: Value, shuffle: Shuffle, result: _Region, shape: Shape, free: bool = False
    ) -> None:
        source.outgoing.append(_Link(source, value.shape, shuffle, result, shape, value.type.nbytes, free))
        result.incoming.append(source.outgoing[-1])

    readers, producers = graph.readers(), graph.producers()
    for value in (*graph.inputs, *producers):
        source, itself = producers.get(value), Shuffle.of(value.shape)
        region = regions[value] = roots.setdefault(groups.find(value), unmoved(value))

        def is_fixed(user: Op | None) -> bool:
            if user is None or user.kind == Kind.HOST:
                return ports is Ports.FIXED
            return user.kind != Kind.VIEW and not _is_neutral(user)

        absorbed = all(map(_mixes_all_channels, readers[value]))
        if source and source.kind == Kind.VIEW:
            link(regions[source.inputs[0]], source.inputs[0], source.attrs["shuffle"], region, value.shape, absorbed)
        elif is_fixed(source):
            link(unmoved(value), value, itself, region, value.shape)
        if any(map(is_fixed, readers[value])):
            link(region, value, itself, unmoved(value), value.shape)
    return regions


def _settle(regions: list[_Region]) -> None:
    """A region that gains nothing by itself still passes a transpose on, as the next one may cancel it."""
    ends = {region for region in regions if len(region.incoming) + len(region.outgoing) == 1}
    inner = [region for region in regions if region not in ends]
    for forward in (True, False, True):
        for region in inner if forward else reversed(inner):
            _improve(region, forward, ends)  # those follow their one neighbour, so they have no say
    for region in regions:
        if region in ends:
            _improve(region, True, set())


def _improve(region: _Region, forward: bool, ignored: set[_Region]) -> None:
    incoming = [link for link in region.incoming if link.source not in ignored]
    outgoing = [link for link in region.outgoing if link.result not in ignored]
    from_sources = [link.order_for_result() for link in incoming]
    from_results = [link.order_for_source() for link in outgoing]
    ahead, behind = (from_sources, from_results) if forward else (from_results, from_sources)
    orders = [order for order in dict.fromkeys((*ahead, region.order, *behind)) if order is not None][:_MOST_ORDERS]

    def cost(order: Shape) -> float:
        region.order = order
        return round(sum(link.cost() for link in (*incoming, *outgoing)), 4)

    region.order = min(orders, key=cost) if len(orders) > 1 else orders[0]


def choose_layouts(graph: Graph, ports: Ports) -> LaidOut:
    regions = _regions(graph, ports)
    _settle(list(dict.fromkeys(regions.values())))
    builder = Builder()
    held: dict[Value, tuple[Expr, Shape]] = {}
    copies: dict[tuple[Value, Shape], Expr] = {}

    def natural(value: Value) -> Shape:
        return tuple(range(value.rank))

    def at_port(value: Value) -> Shape:
        return regions[value].order if ports is Ports.FREE and not value.is_constant else natural(value)

    def fetch(value: Value, order: Shape) -> Expr:
        x, stored = held.get(value) or (Expr(builder, value), natural(value))
        if order != stored and (value, order) not in copies:
            copies[value, order] = x.permute(*permuted(inverse_of(stored), order))
        return x if order == stored else copies[value, order]

    def renewed(value: Value, order: Shape) -> Value:
        fresh = Value(value.type.with_shape(permuted(value.shape, order)), value.name)
        held[value] = Expr(builder, fresh), order
        return fresh

    inputs = [renewed(value, at_port(value)) for value in graph.inputs]
    for op in graph.ops:
        builder.origin = op.origin
        if op.kind == Kind.VIEW:
            held[op.output] = builder.view(fetch(op.inputs[0], natural(op.inputs[0])), **op.attrs), natural(op.output)
        elif _is_neutral(op):
            order, permute = regions[op.output].order, traits(op).permute
            assert permute
            operands = tuple(fetch(value, order).value for value in op.inputs)
            builder.append(Op(op.kind, operands, (renewed(op.output, order),), permute(op.attrs, order), op.origin))
        else:
            operands = tuple(fetch(value, natural(value)).value for value in op.inputs)
            op = replace(op, inputs=operands, outputs=tuple(renewed(value, natural(value)) for value in op.outputs))
            builder.append(_absorb_shuffle(builder, op) if _mixes_all_channels(op) else op)
    outputs = [fetch(value, at_port(value)).value for value in graph.outputs]
    orders = tuple(map(at_port, graph.inputs)), tuple(map(at_port, graph.outputs))
    return LaidOut(builder.graph(inputs, outputs), *orders)


def _absorb_shuffle(builder: Builder, op: Op) -> Op:
    """A flatten or a channel shuffle in front of a layer permutes the layer's weights instead."""
    x, weight, bias = op.inputs
    view = builder.producers.get(x)
    if not view or view.kind != Kind.VIEW or not view.attrs["shuffle"].moves:
        return op
    shuffle, channels = view.attrs["shuffle"], x.shape[-1]
    if not within_channels(shuffle, channels):
        return op
    sources = np.arange(x.type.size).reshape(shuffle.split).transpose(shuffle.perm).flat[:channels]
    reordered = Value(weight.type, data=weight.data[..., np.argsort(sources)])
    return replace(op, inputs=(Expr(builder, view.inputs[0]).reshape(*x.shape).value, reordered, bias))
