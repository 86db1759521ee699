"""Other ways to say what TFLite Micro has no builtin for, so that a split model's file needs no custom kernel."""

import math

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.compose import gather_in_rows, positions_along
from tosac.ir.expr import Expr, concat
from tosac.ir.integer_bounds import greatest
from tosac.ir.primitives import Kind
from tosac.ir.rounds import first_places
from tosac.passes.legalize import SupportTrial
from tosac_schemas.graph import DType, Graph, Op, Value

_MOST_ROUNDS = 32
_EXACT_IN_FLOAT = 2**24
_SAME_IN_FLOAT = (Kind.SUM, Kind.AMAX, Kind.AMIN, Kind.ARGMAX, Kind.SELECT, Kind.GATHER, Kind.VIEW, Kind.ABS)


def with_detours(graph: Graph, trial: SupportTrial) -> Graph:
    return _through_floats(_without_ranking(graph), trial)


@as_pass
def _without_ranking(new: Rebuilder, op: Op) -> Expr | None:
    """A few rounds, each of which takes the greatest value that is left."""
    if op.kind not in (Kind.SORT, Kind.ARGSORT) or op.attrs["count"] > _MOST_ROUNDS:
        return None
    (x,) = new.operands(op)
    if not x.dtype.is_float and greatest(new.producers, x.value) >= _EXACT_IN_FLOAT:
        return None
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype.is_float and not _was_quantized(new, x.value):
        indices = first_places(rows, op.attrs["count"], op.attrs["descending"])
    else:
        indices = _first_finite(rows.real() if op.attrs["descending"] else -rows.real(), op.attrs["count"])
    return (indices if op.kind == Kind.ARGSORT else gather_in_rows(rows, indices)).reshape(*op.output.shape)


def _was_quantized(new: Rebuilder, value: Value) -> bool:
    source = new.producers.get(value)
    if source and source.kind in (Kind.VIEW, Kind.SLICE):
        return _was_quantized(new, source.inputs[0])
    return source is not None and source.kind == Kind.DEQUANTIZE


def _first_finite(left: Expr, count: int) -> Expr:
    places = positions_along(left, 1)
    picks = []
    for _ in range(count):
        picks.append(left.op(Kind.ARGMAX, axes=(1,)))
        left = places.eq(picks[-1]).where(left.constant(-math.inf), left)
    return concat(picks, 1)


@as_pass
def _through_floats(new: Rebuilder, op: Op, trial: SupportTrial) -> Expr | None:
    """It has more kernels for floats than for integers, and small integers are exact in them."""
    if op.kind == Kind.TILE and trial(op):
        (x,) = new.operands(op)
        for axis, count in enumerate(op.attrs["multiples"]):
            x = concat([x] * count, axis)
        return x
    if op.kind not in (*_SAME_IN_FLOAT, Kind.ANY, Kind.ALL) or not trial(op):
        return None
    operands = new.operands(op)
    data = operands[1:] if op.kind == Kind.SELECT else operands[:1]
    terms = data[0].type.size // op.output.type.size if op.kind == Kind.SUM else 1
    if terms * max(greatest(new.producers, x.value) for x in data) >= _EXACT_IN_FLOAT:
        return None
    first, *rest = (x.real() if any(x is each for each in data) else x for x in operands)
    kind = {Kind.ANY: Kind.AMAX, Kind.ALL: Kind.AMIN}.get(Kind(op.kind), op.kind)
    result = new.emit(kind, first, *rest, **op.attrs)
    return result > 0 if op.output.dtype is DType.BOOL else result.cast(op.output.dtype)
