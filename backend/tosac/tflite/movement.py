"""Operators that only move data. They are the same for every dtype."""

import functools
import itertools
import math
from collections.abc import Sequence

from tosac.ir.lowering import first_of
from tosac.ir.primitives import Kind
from tosac.ir.shuffle import Shuffle, swaps
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.lowering import lowers
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Op, Shape, Value
from tosac_schemas.shapes import around, resized


def _transpose(b: TfliteBuilder, x: Value, shape: Sequence[int], perm: Shape) -> Value:
    result = x.type.with_shape(shape[axis] for axis in perm)

    def as_three_axes() -> Value:
        """CMSIS-NN has a faulty shortcut for swapping the last two of two or four axes."""
        if tuple(perm) != (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2) or len(perm) == 3:
            raise Unsupported("it does more than swap the last two axes")
        return b.reshape(_transpose(b, x, (math.prod(shape[:-2]), *shape[-2:]), (0, 2, 1)), result.shape)

    return first_of(lambda: b.emit("TRANSPOSE", result, b.reshape(x, shape), b.ints(perm)), as_three_axes)


def _transpose_in_steps(b: TfliteBuilder, x: Value, split: Shape, perm: Shape) -> Value:
    return functools.reduce(lambda y, shape: _transpose(b, y, shape, (0, 2, 1, 3)), swaps(split, perm), x)


@lowers(Kind.VIEW, unsigned=True)
def _view(b: TfliteBuilder, op: Op, x: Value) -> Value:
    shuffle, shape = op.attrs["shuffle"], op.output.shape
    if not shuffle.moves:
        return b.reshape(x, shape)
    # On a CPU every RESHAPE is a copy, so a transpose of the operand as it stands is better than one of fewer axes.
    for perm in itertools.permutations(range(x.rank)) if x.rank == len(shape) <= 4 else ():
        if tuple(x.shape[axis] for axis in perm) == shape and Shuffle.of(x.shape, perm) == shuffle:
            return _transpose(b, x, x.shape, perm)
    return b.reshape(first_of(lambda: _transpose(b, x, *shuffle), lambda: _transpose_in_steps(b, x, *shuffle)), shape)


@lowers(Kind.SLICE, unsigned=True)
def _slice(b: TfliteBuilder, op: Op, x: Value) -> Value:
    if x.rank <= 4:
        return b.slice(x, op.attrs["start"], op.attrs["size"])
    for axis, (start, count) in enumerate(zip(op.attrs["start"], op.attrs["size"], strict=True)):
        if count < x.shape[axis]:
            rows = b.reshape(x, around(x.shape, axis))
            x = b.reshape(b.slice(rows, (0, start, 0), resized(rows.shape, 1, count)), resized(x.shape, axis, count))
    return x


@lowers(Kind.PAD)
def _pad(b: TfliteBuilder, op: Op, x: Value) -> Value:
    x, fill = _as_declared(b, x, op.inputs[0]), op.attrs["value"]
    if x.rank <= 4:
        return b.pad(x, op.attrs["pads"], fill)
    for axis, pair in enumerate(op.attrs["pads"]):
        if any(pair):
            rows = b.pad(b.reshape(x, around(x.shape, axis)), [(0, 0), pair, (0, 0)], fill)
            x = b.reshape(rows, resized(x.shape, axis, rows.shape[1]))
    return x


@lowers(Kind.CONCAT)
def _concat(b: TfliteBuilder, op: Op, *parts: Value) -> Value:
    return b.concat([_as_declared(b, x, mid) for x, mid in zip(parts, op.inputs, strict=True)], op.attrs["axis"])


def _as_declared(b: TfliteBuilder, x: Value, mid: Value) -> Value:
    """A plain integer tensor without the scale that it may have picked up."""
    return x if x.type == mid.type else b.emit("CAST", mid.type, x)


@lowers(Kind.TILE)
def _tile(b: TfliteBuilder, op: Op, x: Value) -> Value:
    return b.emit("TILE", x.type.with_shape(op.output.shape), x, b.ints(op.attrs["multiples"]))


@lowers(Kind.REVERSE)
def _reverse(b: TfliteBuilder, op: Op, x: Value) -> Value:
    rows, axis = (x, op.attrs["axis"]) if x.rank <= 4 else (b.reshape(x, around(x.shape, op.attrs["axis"])), 1)
    return b.reshape(b.emit("REVERSE_V2", rows.type, rows, b.ints([axis])), x.shape)


@lowers(Kind.GATHER)
def _gather(b: TfliteBuilder, op: Op, x: Value, indices: Value) -> Value:
    result = x.type.with_shape(op.output.shape)
    indices = b.reshape(indices, result.shape[:2])
    if x.shape[0] == 1:
        return b.emit("GATHER", result, b.reshape(x, x.shape[1:]), indices)
    return b.emit("GATHER", result, x, indices, axis=1, batch_dims=1)
