"""The angle of a pair of numbers, for which no NPU has an operator."""

import functools
import math

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.expr import Expr, binary
from tosac.ir.held import Complex
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Op, Value

_DEGREE = 8  # in the square of the ratio, which is as exact as float32
_SMALLEST, _LARGEST = 1e-37, 1e37  # so that a reciprocal is an ordinary number too


def _is_an_angle(op: Op | None) -> bool:
    return op is not None and op.kind == Kind.FUNCTION and op.attrs["name"] == "aten.atan2.default"


@as_pass
def skip_angles(new: Rebuilder, op: Op) -> Expr | None:
    """cos(atan2(y, x))  ->  x / sqrt(x * x + y * y), by a norm, which scales each pair apart.

    An angle that is needed as such stays on the CPU: one step of rounding can move it from pi to -pi.
    """

    def direction(angle: Value) -> Expr | None:
        maker = new.makers.get(angle)
        if maker and maker.kind in (Kind.VIEW, Kind.SLICE) and (whole := direction(maker.inputs[0])):
            return whole.op(maker.kind, **maker.attrs)
        if not maker or not _is_an_angle(maker) or any(value.is_constant for value in maker.inputs):
            return None
        y, x = (each.broadcast(angle.shape) for each in new.operands(maker))
        unit = Complex.of_pairs(Complex(x, y).as_real().op(Kind.NORMALIZE, center=False, eps=1e-20) * 0.5**0.5)
        return unit.real if op.kind == Kind.COS else unit.imaginary

    return direction(op.inputs[0]) if op.kind in (Kind.COS, Kind.SIN) else None


@functools.cache
def _arctangent_terms() -> list[float]:
    """Of atan(t) / t as a polynomial in t * t, the highest first."""
    series = np.polynomial.Chebyshev.interpolate(lambda square: np.arctan(square**0.5) / square**0.5, _DEGREE, [0, 1])
    return list(series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


@as_pass
def angles_by_polynomial(new: Rebuilder, op: Op) -> Expr | None:
    """For floats."""
    if not _is_an_angle(op):
        return None
    y, x = (each.in_float32().clamp(-_LARGEST, _LARGEST) for each in new.operands(op))
    across, up = x.op(Kind.ABS), y.op(Kind.ABS)
    ratio = binary(Kind.MINIMUM, across, up) / binary(Kind.MAXIMUM, across, up).clamp(low=_SMALLEST)
    square, (first, *terms) = ratio * ratio, _arctangent_terms()
    angle = functools.reduce(lambda total, term: total * square + term, terms, square.constant(first)) * ratio
    angle = (up > across).where(math.pi / 2 - angle, angle)
    left, below = (each.op(Kind.RECIPROCAL) < 0 for each in (x, y))  # which holds for a negative zero too
    angle = left.where(math.pi - angle, angle)
    return below.where(-angle, angle).cast(op.output.dtype)
