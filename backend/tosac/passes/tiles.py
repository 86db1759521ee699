"""Computing a run of operators one tile at a time, so that only a tile of each inner tensor is ever in memory.

A tile may be some columns or rows of an image, some channels, some heads or some queries. The result is exact: where
windows overlap, both tiles compute what they share.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tosac.ir.boxes import Box, whole
from tosac.ir.builder import Rebuilder
from tosac.ir.expr import Expr, concat
from tosac.ir.layer import Layer
from tosac.ir.primitives import Kind, traits
from tosac.passes.slices import compute_part
from tosac_schemas.graph import Graph, Op, Shape, Value

_CHANNEL_BLOCK = 16  # NPUs store channels in such blocks


class Stage(NamedTuple):
    """`graph.ops[start:stop]`, with what later operators read of them cut into tiles."""

    start: int
    stop: int
    axis: int  # from the end
    tiles: int


class Part(NamedTuple):
    box: Box  # of the result, which may be larger than was asked for
    reads: list[Box]
    pad: Shape = ()


def tile_of(shape: Shape, axis: int, count: int, number: int) -> Box | None:
    """None if the axis is too short."""
    size = shape[axis] if len(shape) >= -axis else 1
    unit = _CHANNEL_BLOCK if axis == -1 and size % _CHANNEL_BLOCK == 0 else 1
    if size // unit < count:
        return None
    start, stop = (size // unit * edge // count * unit for edge in (number, number + 1))
    return tuple(range(start, stop) if each == axis else range(shape[each]) for each in range(-len(shape), 0))


def hull(first: Box, second: Box | None) -> Box:
    pairs = zip(first, second or first, strict=True)
    return tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)


def part_of(op: Op, box: Box) -> Part | None:
    """None if `op` cannot compute that part alone."""
    if "stride" in op.attrs:
        return _of_windows(op, box)
    if op.kind == Kind.VIEW and (groups := op.attrs["shuffle"].groups(op.output.shape)):
        units = (size // group[0][0] if group else 1 for size, group in zip(op.output.shape, groups, strict=True))
        box = tuple(range(e.start // n * n, -(-e.stop // n) * n) for e, n in zip(box, units, strict=True))
    reads = traits(op).reads(op, box)
    return Part(box, reads) if reads else None


def _of_windows(op: Op, box: Box) -> Part | None:
    (x, *weights), attrs = op.inputs, op.attrs
    kernel, groups = weights[0].shape[1:3] if weights else attrs["kernel"], attrs.get("groups", x.shape[3])
    keeps_channels = groups == x.shape[3] == op.output.shape[3]
    if not keeps_channels and groups > 1 and len(box[3]) < op.output.shape[3]:
        return None
    extents, pad = [], list[int]()
    for axis, gap in enumerate(attrs.get("dilation", (1, 1))):
        wanted, size, stride = box[1 + axis], x.shape[1 + axis], attrs["stride"][axis]
        start = wanted.start * stride - attrs["pad"][2 * axis]
        stop = start + (len(wanted) - 1) * stride + (kernel[axis] - 1) * gap + 1
        is_whole = len(wanted) == op.output.shape[1 + axis]
        extents.append(range(size) if is_whole else range(max(start, 0), min(stop, size)))
        pad += attrs["pad"][2 * axis : 2 * axis + 2] if is_whole else (max(-start, 0), max(stop - size, 0))
    read = (box[0], *extents, box[3] if keeps_channels else range(x.shape[3]))
    return Part(box, [read, *(whole(each.shape) for each in weights)], tuple(pad)) if all(extents) else None


def with_tiles(graph: Graph, stages: Sequence[Stage]) -> Graph:
    """A stage that cannot be cut so is left as it is."""
    new, done = Rebuilder(graph), 0
    for stage in (*stages, Stage(len(graph.ops), len(graph.ops), -1, 0)):
        for op in graph.ops[done : stage.start]:
            new.keep(op)
        ops = graph.ops[stage.start : stage.stop]
        inside = set(ops)
        results = [op.output for op in ops if not inside.issuperset(new.readers[op.output])]
        plans = [_plan(ops, results, stage, number) for number in range(stage.tiles)]
        done = stage.stop if all(plans) else stage.start
        tiles = [_tile(new, *plan) for plan in plans if plan and done == stage.stop]
        for value, *parts in zip(results, *tiles, strict=True) if tiles else ():
            new.origin = new.makers[value].origin
            new.replace(new.makers[value], concat(parts, stage.axis))
    return new.graph(graph.inputs, [new[value].value for value in graph.outputs])


def _plan(
    ops: Sequence[Op], results: Sequence[Value], stage: Stage, number: int
) -> tuple[dict[Op, Part], dict[Value, Box]] | None:
    tiles = {value: box for value in results if (box := tile_of(value.shape, stage.axis, stage.tiles, number))}
    wanted, parts = dict(tiles), dict[Op, Part]()
    for op in (op for op in reversed(ops) if op.output in wanted):
        if not (part := part_of(op, wanted[op.output])):
            return None
        parts[op] = part
        for value, read in zip(op.inputs, part.reads, strict=True):
            wanted |= {value: hull(read, wanted.get(value))} if all(read) else {}
    return (parts, tiles) if len(tiles) == len(results) else None


def _tile(new: Rebuilder, parts: dict[Op, Part], results: dict[Value, Box]) -> list[Expr]:
    held: dict[Value, tuple[Expr, Box]] = {}

    def piece(value: Value, box: Box) -> Expr:
        x, at = held.get(value, (new[value], whole(value.shape)))
        return x.slice((extent.start - origin.start for extent, origin in zip(box, at, strict=True)), map(len, box))

    for op, part in reversed(parts.items()):
        new.origin = op.origin
        operands = list(
            itertools.starmap(piece, (pair for pair in zip(op.inputs, part.reads, strict=True) if all(pair[1])))
        )
        held[op.output] = _windows(op, part, operands) if part.pad else compute_part(op, part.box, operands), part.box
    return list(itertools.starmap(piece, results.items()))


def _windows(op: Op, part: Part, operands: Sequence[Expr]) -> Expr:
    x, *weights = operands
    if not weights or len(part.box[3]) == op.output.shape[3]:
        return x.op(op.kind, *weights, like=op.output.type, **{**op.attrs, "pad": part.pad})
    layer = Layer.of(op).with_outputs(np.array(part.box[3]))
    return replace(layer, pad=part.pad, groups=min(layer.groups, x.shape[3])).apply(x, op.output.type)
