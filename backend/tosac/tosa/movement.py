"""Operators that only move data. They are the same for every dtype."""

import itertools
import math

from tosac.quantize.grids import to_integers
from tosac.tosa.builder import TosaBuilder
from tosac.tosa.lowering import lowers
from tosac_schemas.graph import DType, Op, Value


@lowers("view")
def _view(b: TosaBuilder, op: Op, x: Value) -> Value:
    shuffle = op.attrs["shuffle"]
    if shuffle.moves:
        x = b.first_of(lambda: b.transpose(x, *shuffle), lambda: _transpose_in_steps(b, x, *shuffle))
    return b.reshape(x, op.output.shape)


def _transpose_in_steps(b: TosaBuilder, x: Value, split: tuple[int, ...], perm: tuple[int, ...]) -> Value:
    """Any permutation as swaps of two neighbouring runs of axes, which need only rank 4."""
    order = list(range(len(split)))
    for place, axis in enumerate(perm):
        found = order.index(axis)
        if found > place:
            ends = (0, place, found, found + 1, len(order))
            sizes = [math.prod(split[i] for i in order[start:stop]) for start, stop in itertools.pairwise(ends)]
            x = b.transpose(x, sizes, (0, 2, 1, 3))
            order.insert(place, order.pop(found))
    return x


@lowers("slice tile")
def _as_it_is(b: TosaBuilder, op: Op, x: Value) -> Value:
    return b.emit(op.kind.upper(), x, **op.attrs)


@lowers("concat")
def _concat(b: TosaBuilder, op: Op, *parts: Value) -> Value:
    return b.concat(parts, op.attrs["axis"])


@lowers("pad")
def _pad(b: TosaBuilder, op: Op, x: Value) -> Value:
    fill = to_integers(op.attrs["value"], op.output.type).item() if op.output.type.quant else op.attrs["value"]
    return b.emit("PAD", x, b.scalar(fill, x.dtype), padding=tuple(itertools.chain(*op.attrs["pads"])))


@lowers("reverse")
def _reverse(b: TosaBuilder, op: Op, x: Value) -> Value:
    axis = op.attrs["axis"]
    before = math.prod(x.shape[:axis])
    return b.reshape(b.emit("REVERSE", b.reshape(x, (1, before, x.shape[axis], -1)), axis=2), x.shape)


@lowers("gather")
def _gather(b: TosaBuilder, op: Op, x: Value, indices: Value) -> Value:
    shape = op.output.shape[:2]
    if indices.shape != shape and not indices.is_constant and not b.spec.support_integer() and x.shape[1] <= 2**24:
        # The float profile cannot reshape integers, but a valid index survives the trip through float32.
        indices = b.cast(b.reshape(b.cast(indices, DType.FP32), shape), DType.INT32)
    return b.emit("GATHER", x, b.reshape(indices, shape))
