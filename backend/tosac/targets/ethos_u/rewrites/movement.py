"""Spelling data movement the way that Vela turns into the fewest copies."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tosac.ir.builder import Rebuilder
from tosac.ir.expr import Expr, concat
from tosac.ir.kinds import Kind
from tosac.ir.layer import Layer
from tosac.ir.primitives import traits
from tosac.targets.ethos_u.rewrites.cost import Npu
from tosac_schemas.graph import Array, Graph, Op, Value, constant

_NEW_AXIS: Mapping[str, Any] = {"start": 0, "size": 1, "multiples": 1, "pads": (0, 0)}
_MOST_SLICES = 32


def lift_to_rank_4(graph: Graph) -> Graph:
    """Vela copies a tensor that is read both as it is and through a reshape, even one that only adds an axis of 1."""
    new = Rebuilder(graph)

    def rule(op: Op) -> Expr | None:
        added = 4 - op.output.rank
        if op.kind == Kind.LINEAR:
            x = new[op.inputs[0]]
            image = (
                x.with_rank(4)
                if x.type.size == math.prod(x.shape[-3:]) and added >= 0
                else x.reshape(1, -1, *x.shape[-2:])
            )
            return Layer.of(op).apply(image, op.output.type).reshape(*op.output.shape)
        if added <= 0 or not (traits(op).permute or traits(op).by_rows):
            return None
        attrs = {name: (_NEW_AXIS[name],) * added + v if name in _NEW_AXIS else v for name, v in op.attrs.items()}
        if "axis" in attrs:
            attrs["axis"] += added
        if "axes" in attrs:
            attrs["axes"] = tuple(axis + added for axis in attrs["axes"])
        lifted = new.emit(op.kind, *(x.with_rank(4) for x in new.operands(op)), like=op.output.type, **attrs)
        return lifted.reshape(*op.output.shape)

    return new.run(rule)


def tune_windows_and_views(graph: Graph, npu: Npu) -> Graph:
    new, readers = Rebuilder(graph), graph.readers()

    def rule(op: Op) -> Expr | None:
        x = new[op.inputs[0]]
        if op.kind == Kind.MAX_POOL:
            return _one_axis_at_a_time(x, **op.attrs)
        if op.kind == Kind.ATTEND and not npu.is_u85:
            return _half_at_a_time(x, new[op.inputs[1]], op)
        if op.kind != Kind.VIEW or not op.output.type.quant:
            return None
        if all(
            reader and traits(reader).is_product and reader.inputs[0] is not op.output for reader in readers[op.output]
        ):
            return _as_second_factor(x, op)
        return _transpose_by_slices(x, op)

    return new.run(rule)


def _one_axis_at_a_time(x: Expr, kernel: tuple[int, int], stride: tuple[int, int], pad: tuple[int, ...]) -> Expr | None:
    """A window costs its cells, but never less than four."""
    if max(kernel[0], 4) * stride[1] + max(kernel[1], 4) > 0.8 * math.prod(kernel):
        return None
    rows = x.op(Kind.MAX_POOL, kernel=(kernel[0], 1), stride=(stride[0], 1), pad=(*pad[:2], 0, 0))
    return rows.op(Kind.MAX_POOL, kernel=(1, kernel[1]), stride=(1, stride[1]), pad=(0, 0, *pad[2:]))


def _half_at_a_time(scores: Expr, values: Expr, op: Op) -> Expr | None:
    """Without a matrix unit, Vela keeps a 32-bit product for every score that it is given."""
    rows, half = scores.shape[1], scores.shape[1] // 2
    if scores.type.size < 8192 or not half:
        return None
    halves = scores.narrow(1, 0, half), scores.narrow(1, half, rows - half)
    return concat([each.op(Kind.ATTEND, values, like=op.output.type, **op.attrs) for each in halves], 1)


def _as_second_factor(x: Expr, op: Op) -> Expr | None:
    """Vela transposes a product's second factor, which cancels a transpose of ours only if that comes last."""
    if op.attrs["shuffle"].perm != (1, 0) or op.output.shape[0] == 1:
        return None
    swapped = x.builder.view(x, **op.attrs).permute(0, 2, 1)
    kept_apart = swapped.op(Kind.REQUANTIZE, like=x.type, quant=x.type.quant, storage=x.dtype)
    return kept_apart.permute(0, 2, 1)


def _transpose_by_slices(x: Expr, op: Op) -> Expr | None:
    """[A, B, C, D] -> [A, C, B, D] takes Vela five passes. Slices side by side take one."""
    split, perm = op.attrs["shuffle"]
    if perm != (0, 2, 1, 3) or min(split[1:3]) > _MOST_SLICES:
        return None
    outer, first, second, inner = split
    if second <= first:
        joined = concat(x.reshape(1, outer, first, second * inner).split(3, second), 2)
    else:
        joined = concat(x.reshape(1, outer, first * second, inner).split(2, first), 3)
    return joined.reshape(*op.output.shape)


def avoid_copies(graph: Graph) -> Graph:
    """An operator writes straight into a concatenation if nothing else reads its result and no reshape lies between."""
    new, readers, producers = Rebuilder(graph), graph.readers(), graph.producers()
    age = {value: index for index, value in enumerate(producers)}
    channel_orders: dict[Value, Array] = {}

    def in_place(value: Value) -> bool:
        source = producers.get(value)
        return (
            source is not None and source.kind not in (Kind.VIEW, Kind.SLICE, Kind.CONCAT) and len(readers[value]) == 1
        )

    def rule(op: Op) -> Expr | None:
        if op.kind == Kind.CONV and op.inputs[0] in channel_orders:
            layer = Layer.of(op)
            weight = layer.weight[..., channel_orders[op.inputs[0]]]
            return replace(layer, weight=weight).apply(new[op.inputs[0]], op.output.type)
        if op.kind != Kind.CONCAT or not op.output.type.quant:
            return None
        axis, values = op.attrs["axis"], list(op.inputs)
        views = [producers.get(value) for value in values]
        sources = [
            view.inputs[0] for view in views if view and view.kind == Kind.VIEW and not view.attrs["shuffle"].moves
        ]
        if len(sources) == len(values) and len({v.shape for v in sources}) == len({v.shape for v in values}) == 1:
            outer = [math.prod(sources[0].shape[:index]) for index in range(sources[0].rank)]
            if math.prod(op.output.shape[:axis]) in outer:
                axis, values = outer.index(math.prod(op.output.shape[:axis])), sources
        mixed = all(
            reader and reader.kind == Kind.CONV and reader.attrs["groups"] == 1 for reader in readers[op.output]
        )
        if mixed and axis == 3 and values == list(op.inputs) and not any(map(in_place, values)):
            # Vela copies the parts in order. With the oldest first, it is freed before the newest is made.
            order = sorted(range(len(values)), key=lambda index: age.get(values[index], -1))
            channels = np.split(np.arange(op.output.shape[3]), np.cumsum([value.shape[3] for value in values]))
            channel_orders[op.output] = np.concatenate([channels[index] for index in order])
            values = [values[index] for index in order]
        parts = [new[value] if in_place(value) or value.is_constant else _copy(new[value]) for value in values]
        return concat(parts, axis).reshape(*op.output.shape)

    return new.run(rule)


def _copy(x: Expr) -> Expr:
    """The element-wise unit copies twice as fast as the pooling unit, which Vela would use."""
    lowest = constant(np.full((1,) * x.rank, x.dtype.limits[0]), x.dtype, x.type.quant)
    return x.op(Kind.MAXIMUM, Expr(x.builder, lowest))
