"""Parts of tensors, and what a part of each operator's result reads of its operands. None means: all of them."""

import itertools
import math

from tosac_schemas.graph import Op, Shape

Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _with(box: Box, axis: int, extent: range) -> Box:
    return tuple(extent if index == axis % len(box) else old for index, old in enumerate(box))


def of_elements(op: Op, box: Box) -> list[Box]:
    return [tuple(e if size > 1 else range(1) for e, size in zip(box, v.shape, strict=True)) for v in op.inputs]


def of_slice(op: Op, box: Box) -> list[Box]:
    return [tuple(range(e.start + at, e.stop + at) for e, at in zip(box, op.attrs["start"], strict=True))]


def of_view(op: Op, box: Box) -> list[Box] | None:
    traced = through_view(op, box)
    return traced and [traced[0]]


def of_linear(op: Op, box: Box) -> list[Box]:
    x, weight, bias = (whole(value.shape) for value in op.inputs)
    return [_with(box, -1, x[-1]), weight, bias]


def of_conv(op: Op, box: Box) -> list[Box] | None:
    cuts_only_channels = box[:3] == whole(op.output.shape)[:3] and op.attrs["groups"] == 1
    return [whole(value.shape) for value in op.inputs] if cuts_only_channels else None


def of_rows(op: Op, box: Box) -> list[Box] | None:
    return [box] if len(box[-1]) == op.output.shape[-1] else None


def of_product(op: Op, box: Box) -> list[Box]:
    terms = range(op.inputs[0].shape[2])
    return [_with(box, 2, terms), _with(box, 1, terms)]


def of_concat(op: Op, box: Box) -> list[Box]:
    axis = op.attrs["axis"]
    wanted, edges = box[axis], itertools.accumulate((value.shape[axis] for value in op.inputs), initial=0)
    parts = itertools.pairwise(edges)
    return [_with(box, axis, range(max(wanted.start, at) - at, min(wanted.stop, end) - at)) for at, end in parts]


def through_view(op: Op, box: Box) -> tuple[Box, Shape, Shape] | None:
    """The box of the source, and the split and permutation that take it to `box`, if each cut is a cut there too."""
    source = op.inputs[0].shape
    groups = op.attrs["shuffle"].groups(op.output.shape)
    if groups is None:
        return None
    found, digits = whole(source), []
    for extent, size, group in zip(box, op.output.shape, groups, strict=True):
        if len(extent) < size:
            (top, stride), below = group[0], size // group[0][0]
            same_extent = (a for a in range(len(source)) if math.prod(source[a:]) == top * stride and source[a] > 1)
            axis = next(same_extent, None)
            if axis is None or extent.start % below or len(extent) % below or source[axis] % top:
                return None
            step = source[axis] // top
            found = _with(found, axis, range(extent.start // below * step, extent.stop // below * step))
            group = [(len(extent) // below, stride), *group[1:]]
        digits += group
    order = sorted(range(len(digits)), key=lambda index: -digits[index][1])
    return found, tuple(digits[index][0] for index in order), tuple(map(order.index, range(len(digits))))
