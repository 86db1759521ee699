"""Normalizations that a model spells out, found again.

    x * rsqrt(mean(x * x) + eps)      becomes      normalize(x)

Spelled out, the reciprocal would need a scale of its own, and one quiet row would set it for all the others.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.evaluate import scalar_function
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Array, Op, Value

_PROBES = np.geomspace(1e-10, 1e10, 41)
_LARGEST_ROUGH_EPS = 2e-10  # the square of a little over 1e-5
MOST_GAIN = 31


@as_pass
def find_norms(new: Rebuilder, op: Op) -> Expr | None:
    orders = {Kind.MUL: (op.inputs, op.inputs[::-1]), Kind.DIV: (op.inputs,)}.get(Kind(op.kind), ())
    for factor, other in orders:
        total, chain = _statistic(other, new.makers)
        square = new.makers.get(total.inputs[0]) if total and total.kind in (Kind.SUM, Kind.MEAN) else None
        if not total or not square or square.kind != Kind.MUL:
            continue
        x, scaling = square.inputs[0], new.makers.get(factor)
        is_weighted = factor is not x and scaling and scaling.kind == Kind.MUL and x in scaling.inputs
        weight = scaling.inputs[scaling.inputs[0] is x] if scaling and is_weighted else None
        if square.inputs[1] is not x or (factor is not x and weight is None):
            continue
        if (fit := _fit([f for f in map(scalar_function, chain) if f], op.kind == Kind.DIV)) is None:
            continue
        axes, (gain, eps, is_rough) = total.attrs["axes"], fit
        count = math.prod(x.shape[axis] for axis in axes)
        if total.kind == Kind.SUM:
            gain, eps = gain / math.sqrt(count), eps / count
        centred = _less_its_mean(new.makers.get(x), axes, new.makers)
        new.origin = op.origin.absorbing(square.origin, total.origin, *(link.origin for link in chain))
        normalized = _normalize(new[centred or x], axes, centred is not None, eps, is_rough) * gain
        return normalized if weight is None else normalized * new[weight]
    return None


@as_pass
def center_variances(new: Rebuilder, op: Op) -> Expr | None:
    """mean(x * x) - mean(x) ** 2  becomes  mean((x - mean(x)) ** 2), the form that `find_norms` knows."""
    if op.kind != Kind.SUB:
        return None
    mean_square = new.makers.get(op.inputs[0])
    mean = _root_of_a_square(op.inputs[1], new.makers)
    averaging = new.makers.get(mean) if mean else None
    if not mean_square or not averaging or not mean_square.kind == averaging.kind == Kind.MEAN:
        return None
    x = averaging.inputs[0]
    if mean_square.attrs != averaging.attrs or _root_of_a_square(mean_square.inputs[0], new.makers) is not x:
        return None
    deviations = new[x] - new[averaging.output]
    return (deviations * deviations).reduce(Kind.MEAN, averaging.attrs["axes"])


def _root_of_a_square(value: Value, producers: Mapping[Value, Op]) -> Value | None:
    op = producers.get(value)
    return op.inputs[0] if op and op.kind == Kind.MUL and op.inputs[0] is op.inputs[1] else None


def greatest_gain(channels: int) -> int:
    """That a norm can give a channel. It sums them in 32 bits, and perhaps from 16."""
    return min(MOST_GAIN, max(65535 // channels, 1))


@as_pass
def find_gains(new: Rebuilder, op: Op) -> Expr | None:
    """normalize(x * small whole numbers) needs no tensor between the two. A quantizer that equalizes writes this."""
    product = new.private_maker(op.inputs[0]) if op.kind == Kind.NORMALIZE and "gains" not in op.attrs else None
    if not product or product.kind != Kind.MUL or not product.inputs[1].is_constant:
        return None
    (x, gains), count = product.inputs, op.output.shape[-1]
    is_by_channel = gains.type.size == count == gains.shape[-1]
    are_gains = is_by_channel and np.isin(gains.data, 1 + np.arange(greatest_gain(count))).all()
    if not are_gains or x.type != product.output.type or (gains.data == 1).all():
        return None
    new.origin = op.origin.absorbing(product.origin)
    return new[x].reshape(*op.output.shape).op(Kind.NORMALIZE, **op.attrs, gains=tuple(map(int, gains.data.flat)))


def _statistic(value: Value, producers: Mapping[Value, Op]) -> tuple[Op | None, list[Op]]:
    """The reduction that `value` is a function of, and the operators of that function."""
    chain: list[Op] = []
    while (op := producers.get(value)) and op.kind != Kind.REQUANTIZE and scalar_function(op):
        chain.insert(0, op)
        value = next(each for each in op.inputs if not each.is_constant)
    return op, chain


def _fit(functions: list[Callable[[Array], Array]], divides: bool) -> tuple[float, float, bool] | None:
    """(gain, eps, is_rough), if x is multiplied by gain / sqrt(t + eps).

    A rough one keeps the divisor from zero in another way, such as sqrt(t) + e or a clamp. That differs only where x
    is about as small as e, so it will do if a step of x turns out far larger.
    """
    results = np.array([0.0, *_PROBES])
    for function in functions:
        results = function(results).astype(np.float64)
    with np.errstate(all="ignore"):
        divisors = results if divides else 1 / results
        gain = math.sqrt(_PROBES[-1]) / divisors[-1]
        eps = (divisors[0] * gain) ** 2
        roots = divisors[1:] * gain
        is_exact = np.allclose(roots, np.sqrt(_PROBES + eps), rtol=1e-4, atol=0)
        is_near = eps <= _LARGEST_ROUGH_EPS and np.allclose(roots, np.sqrt(_PROBES), rtol=1e-4, atol=np.sqrt(eps))
    if not np.isfinite(gain) or not (is_exact or is_near):
        return None
    return float(f"{gain:.6g}"), max(float(eps), 1e-30), not is_exact


def _less_its_mean(op: Op | None, axes: tuple[int, ...], producers: Mapping[Value, Op]) -> Value | None:
    mean = producers.get(op.inputs[1]) if op and op.kind == Kind.SUB else None
    if op and mean and mean.kind == Kind.MEAN and mean.attrs["axes"] == axes and mean.inputs[0] is op.inputs[0]:
        return op.inputs[0]
    return None


def _normalize(x: Expr, axes: tuple[int, ...], center: bool, eps: float, is_rough: bool) -> Expr:
    attrs = {"rough_eps": True} if is_rough else {}
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = x.permute(*order)
    rows = moved.reshape(*moved.shape[: -len(axes)], -1).op(Kind.NORMALIZE, center=center, eps=eps, **attrs)
    return rows.reshape(*moved.shape).permute(*map(order.index, range(x.rank)))
