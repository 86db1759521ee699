"""Roots of sums of squares, found as one operator.

    sqrt(re * re + im * im)      becomes      magnitude(re, im)

Squares need twice the bits of what they are made from. On a grid of their own, those of a quiet signal round to zero.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.evaluate import is_scalar
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Op, Value

_MOST_PARTS = 4


@as_pass
def find_magnitudes(new: Rebuilder, op: Op, takes: Callable[[Op], bool]) -> Expr | None:
    if op.kind != Kind.SQRT:
        return None
    links: list[Op] = []
    terms = _terms(op.inputs[0], new.makers, links)
    eps = sum(term.data.item() for term in terms if is_scalar(term))
    makers = [new.makers.get(term) for term in terms if not is_scalar(term)]
    view = makers[0] if len(makers) == 1 and makers[0] and makers[0].kind == Kind.VIEW else None  # drops the axis
    makers = [new.makers.get(view.inputs[0])] if view else makers
    reduction = makers[0] if len(makers) == 1 else None
    if reduction and reduction.kind in (Kind.SUM, Kind.MEAN):
        links.append(reduction)
        makers = [new.makers.get(reduction.inputs[0])]
    elif not 1 < len(makers) <= _MOST_PARTS:
        return None
    squares = [each for each in makers if each and each.kind == Kind.MUL and each.inputs[0] is each.inputs[1]]
    if len(squares) < len(makers) or eps < 0:
        return None
    new.origin = op.origin.absorbing(*(each.origin for each in (*links, *squares)))
    first, *others = (new[each.inputs[0]] for each in squares)
    result = _along(first, reduction, eps) if reduction else first.op(Kind.MAGNITUDE, *others, eps=eps, gain=1.0)
    if result is not None and takes(new.producers[result.value]):
        return new.view(result, **view.attrs) if view else result
    new.origin = op.origin
    return None


def _terms(total: Value, makers: Mapping[Value, Op], links: list[Op]) -> list[Value]:
    """What is added up. The additions go into `links`."""
    maker = makers.get(total)
    if not maker or maker.kind != Kind.ADD or len(links) > _MOST_PARTS:
        return [total]
    links.append(maker)
    return [term for value in maker.inputs for term in _terms(value, makers, links)]


def _along(x: Expr, reduction: Op, eps: float) -> Expr | None:
    """Over the last axis, or over a short one, whose slices need no transpose."""
    axis, *other_axes = reduction.attrs["axes"]
    count = x.shape[axis] if reduction.kind == Kind.MEAN else 1
    attrs: dict[str, Any] = {"eps": eps * count, "gain": 1 / math.sqrt(count)}
    if other_axes:
        return None
    if axis == x.rank - 1:
        return x.op(Kind.LENGTH, **attrs)
    return (
        x.builder.emit(Kind.MAGNITUDE, *x.split(axis, x.shape[axis]), **attrs) if x.shape[axis] <= _MOST_PARTS else None
    )
