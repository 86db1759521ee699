"""Computing only what is read. Slices move back through the operators that make their tensor.

linear -> view -> three slices      becomes      three linear layers, each with a scale of its own
norm -> linear -> slice of row 0    becomes      slice -> norm -> linear
"""

import itertools
import math
from collections import defaultdict

import numpy as np

from tosac.ir.builder import Rebuilder
from tosac.ir.evaluate import scalar_function
from tosac.ir.expr import Expr, concat
from tosac.ir.layer import Layer
from tosac.ir.primitives import HOST, PRIMITIVES
from tosac_schemas.graph import Graph, Op, Shape, Value

Box = tuple[range, ...]
_MOST_PIECES = 4


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _with(box: Box, axis: int, extent: range) -> Box:
    return tuple(extent if index == axis % len(box) else old for index, old in enumerate(box))


def hoist_slices(graph: Graph) -> Graph:
    if not any(op.kind == "slice" for op in graph.ops):
        return graph
    free_to_cut = _free_to_cut(graph)
    wanted: defaultdict[Value, dict[Box, None]] = defaultdict(dict)
    for value in graph.outputs:
        wanted[value][_whole(value.shape)] = None
    plans: dict[Op, dict[Box, list[Box]]] = {}  # for each piece of an operator's result, what it reads of each operand
    for op in reversed(graph.ops):
        plan = None if op.kind == HOST else _plan(op, list(wanted[op.output]), op.output in free_to_cut)
        if plan:
            plans[op] = plan
        for boxes in plan.values() if plan else [[_whole(value.shape) for value in op.inputs]]:
            for value, box in zip(op.inputs, boxes, strict=True):
                if all(box):
                    wanted[value][box] = None

    new = Rebuilder(graph)
    pieces: dict[tuple[Value, Box], Expr] = {}

    def piece(value: Value, box: Box) -> Expr:
        if (value, box) not in pieces:
            x, size = new[value], tuple(map(len, box))
            pieces[value, box] = x if size == x.shape else x.op("slice", start=tuple(e.start for e in box), size=size)
        return pieces[value, box]

    def rule(op: Op) -> Expr | None:
        for box, boxes in plans.get(op, {}).items():
            pieces[op.output, box] = _compute(
                op, box, [piece(v, b) for v, b in zip(op.inputs, boxes, strict=True) if all(b)]
            )
        return pieces.get((op.outputs[0], _whole(op.outputs[0].shape))) if op in plans else None

    return new.run(rule)


def _free_to_cut(graph: Graph) -> set[Value]:
    """Tensors that can be cut in several pieces for nothing, because weights or parts are cut instead."""
    found: set[Value] = set()
    for op in graph.ops:
        passes_on = op.kind == "view" or (op.kind != "requantize" and scalar_function(op))
        if op.kind in ("conv", "linear", "concat") or (
            passes_on and all(v in found or v.is_constant for v in op.inputs)
        ):
            found.add(op.output)
    return found


def _plan(op: Op, boxes: list[Box], free_to_cut: bool) -> dict[Box, list[Box]] | None:
    if op.kind != "slice":
        if not boxes or _whole(op.output.shape) in boxes or len(boxes) > (_MOST_PIECES if free_to_cut else 1):
            return None
        # Pieces of a layer must not share weights, and no other pieces may overlap.
        axes = slice(-1, None) if op.kind in ("conv", "linear") else slice(None)
        for one, other in itertools.combinations(boxes, 2):
            if all(a.start < b.stop and b.start < a.stop for a, b in zip(one[axes], other[axes], strict=True)):
                return None
    plan = {box: _reads(op, box) for box in boxes}
    return {box: reads for box, reads in plan.items() if reads} if all(plan.values()) else None


def _reads(op: Op, box: Box) -> list[Box] | None:
    wholes = [_whole(value.shape) for value in op.inputs]
    whole = _whole(op.output.shape)
    if PRIMITIVES[op.kind].elementwise:
        return [tuple(e if size > 1 else range(1) for e, size in zip(box, v.shape, strict=True)) for v in op.inputs]
    match op.kind:
        case "slice":
            return [tuple(range(e.start + at, e.stop + at) for e, at in zip(box, op.attrs["start"], strict=True))]
        case "view":
            traced = _through_view(op, box)
            return traced and [traced[0]]
        case "linear":
            return [_with(box, -1, wholes[0][-1]), *wholes[1:]]
        case "conv" if box[:3] == whole[:3] and op.attrs["groups"] == 1:
            return wholes
        case "softmax" | "normalize" if box[-1] == whole[-1]:
            return [box]
        case "matmul" | "attend":
            return [_with(box, 2, wholes[0][2]), _with(box, 1, wholes[1][1])]
        case "concat":
            axis = op.attrs["axis"]
            sizes = [value.shape[axis] for value in op.inputs]
            starts = itertools.accumulate(sizes, initial=0)
            spans = (
                range(max(box[axis].start - at, 0), min(box[axis].stop - at, n))
                for at, n in zip(starts, sizes, strict=False)
            )
            return [_with(box, axis, span) for span in spans]
    return None


def _through_view(op: Op, box: Box) -> tuple[Box, Shape, Shape] | None:
    """The box of the source, and the split and permutation that take it to `box`, if each cut is a cut there too."""
    source = op.inputs[0].shape
    groups = op.attrs["shuffle"].groups(op.output.shape)
    if groups is None:
        return None
    found, digits = _whole(source), []
    for extent, size, group in zip(box, op.output.shape, groups, strict=True):
        if len(extent) < size:
            (top, stride), below = group[0], size // group[0][0]
            axis = next(
                (a for a in range(len(source)) if math.prod(source[a:]) == top * stride and source[a] > 1), None
            )
            if axis is None or extent.start % below or len(extent) % below or source[axis] % top:
                return None
            step = source[axis] // top
            found = _with(found, axis, range(extent.start // below * step, extent.stop // below * step))
            group = [(len(extent) // below, stride), *group[1:]]
        digits += group
    order = sorted(range(len(digits)), key=lambda index: -digits[index][1])
    return found, tuple(digits[index][0] for index in order), tuple(map(order.index, range(len(digits))))


def _compute(op: Op, box: Box, operands: list[Expr]) -> Expr:
    x = operands[0]
    if op.kind == "slice":
        return x
    if op.kind == "view":
        traced = _through_view(op, box)
        assert traced
        return x.reshape(*traced[1]).permute(*traced[2]).reshape(*map(len, box))
    if op.kind in ("conv", "linear"):
        layer = Layer.of(op)
        return (layer if len(box[-1]) == len(layer.weight) else layer.with_outputs(np.array(box[-1]))).apply(
            x, kind=op.kind
        )
    if op.kind == "concat":
        return concat(operands, op.attrs["axis"])
    return x.op(op.kind, *operands[1:], like=op.output.type, **op.attrs)
