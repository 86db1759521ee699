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
    total, floor = _without_floor(op.inputs[0], new.makers, links)
    terms = _terms(total, new.makers, links)
    eps = sum(term.data.item() for term in terms if is_scalar(term))
    terms = [term for term in terms if not is_scalar(term)]
    factor = 1.0
    reduction = None
    if len(terms) == 1:
        total, factor = _without_factors(terms[0], new.makers, links)
        reduction = new.makers.get(total)
        if not reduction or reduction.kind not in (Kind.SUM, Kind.MEAN):
            return None
        links.append(reduction)
        terms = [reduction.inputs[0]]
    makers = (new.makers.get(term) for term in terms)
    squares = [each for each in makers if each and each.kind == Kind.MUL and each.inputs[0] is each.inputs[1]]
    if not 0 < len(squares) == len(terms) <= _MOST_PARTS or eps < 0 or not 0 < factor < math.inf:
        return None
    new.origin = op.origin.absorbing(*(each.origin for each in (*links, *squares)))
    first, *others = (new[each.inputs[0]] for each in squares)
    result = (
        _along(first, reduction, factor, eps) if reduction else first.op(Kind.MAGNITUDE, *others, eps=eps, gain=1.0)
    )
    if not takes(new.producers[result.value]):
        new.origin = op.origin
        return None
    result = result.reshape(*(reduction or op).output.shape)
    for link in reversed(links):
        if link.kind == Kind.VIEW:
            result = new.view(result, **link.attrs)
    return result.clamp(low=math.sqrt(floor)) if floor > 0 else result


def _without_floor(value: Value, makers: Mapping[Value, Op], links: list[Op]) -> tuple[Value, float]:
    clamp = makers.get(value)
    if not clamp or clamp.kind != Kind.CLAMP or clamp.attrs["high"] < math.inf:
        return value, 0.0
    links.append(clamp)
    return clamp.inputs[0], clamp.attrs["low"]


def _without_factors(value: Value, makers: Mapping[Value, Op], links: list[Op]) -> tuple[Value, float]:
    """Before the view that drops a sum's axis, and before a factor such as a variance's 1 / (n - 1)."""
    factor = 1.0
    while op := makers.get(value):
        if op.kind in (Kind.MUL, Kind.DIV) and is_scalar(op.inputs[1]) and op.inputs[1].data.any():
            number = op.inputs[1].data.item()
            factor *= number if op.kind == Kind.MUL else 1 / number
        elif op.kind != Kind.VIEW:
            break
        links.append(op)
        value = op.inputs[0]
    return value, factor


def _terms(total: Value, makers: Mapping[Value, Op], links: list[Op]) -> list[Value]:
    """What is added up. The additions go into `links`."""
    maker = makers.get(total)
    if not maker or maker.kind != Kind.ADD or len(links) > _MOST_PARTS:
        return [total]
    links.append(maker)
    return [term for value in maker.inputs for term in _terms(value, makers, links)]


def _along(x: Expr, reduction: Op, factor: float, eps: float) -> Expr:
    axes = reduction.attrs["axes"]
    length = math.prod(x.shape[axis] for axis in axes)
    if reduction.kind == Kind.MEAN:
        factor /= length
    attrs: dict[str, Any] = {"eps": eps / factor, "gain": math.sqrt(factor)}
    if len(axes) == 1 and axes[0] != x.rank - 1 and length <= _MOST_PARTS:  # Slices need no transpose.
        return x.builder.emit(Kind.MAGNITUDE, *x.split(axes[0], length), **attrs)
    moved = x.permute(*(axis for axis in range(x.rank) if axis not in axes), *axes)
    return moved.reshape(*moved.shape[: -len(axes)], length).op(Kind.LENGTH, **attrs)
