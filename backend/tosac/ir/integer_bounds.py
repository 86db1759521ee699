"""How large an integer tensor's values can be."""

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tosac.ir.primitives import Kind, Role, traits
from tosac_schemas.graph import Array, DType, Op, Value


def greatest(producers: Mapping[Value, Op], value: Value, depth: int = 8) -> float:
    """A bound on their size. A call may state one for each of its results, in the attribute `greatest`."""
    maker = producers.get(value)
    if value.is_constant:
        return float(np.abs(value.data.astype(np.float64)).max())
    if value.dtype.bits <= 16 and not value.dtype.is_float:
        return 1 if value.dtype is DType.BOOL else 1 << value.dtype.bits
    if maker is None or value.dtype.is_float or not depth:
        return math.inf
    if maker.kind == Kind.HOST:
        return float(dict(zip(maker.outputs, maker.attrs.get("greatest", ()), strict=False)).get(value, math.inf))
    if maker.kind in (Kind.ARGMAX, Kind.ARGSORT, Kind.NMS):
        return maker.inputs[0].type.size
    if maker.kind == Kind.IN_RANGE:
        return float(max(-maker.attrs["low"], maker.attrs["high"]))
    copies = traits(maker).role is Role.COPIES and not maker.attrs.get("value")
    if copies or maker.kind in (Kind.ADD, Kind.SUB, Kind.CAST, Kind.SUM):
        terms = maker.inputs[0].type.size // value.type.size if maker.kind == Kind.SUM else 1
        return terms * sum(greatest(producers, each, depth - 1) for each in maker.inputs)
    return math.inf


class Bounds(NamedTuple):
    """The least and the greatest value of any element."""

    low: float
    high: float

    @classmethod
    def around(cls, numbers: Iterable[float]) -> "Bounds":
        numbers = list(numbers)
        if any(map(math.isnan, numbers)):
            return UNBOUNDED
        return cls(min(numbers), max(numbers))

    @classmethod
    def of_type(cls, dtype: DType) -> "Bounds":
        if dtype is DType.BOOL:
            return cls(0, 1)
        return cls(*dtype.limits) if dtype.is_integer else UNBOUNDED

    @classmethod
    def of_data(cls, data: Array) -> "Bounds":
        return cls.around([data.min().item(), data.max().item()]) if data.size else cls(0, 0)

    @property
    def size(self) -> float:
        """The greatest distance from zero."""
        return max(-self.low, self.high)

    def holds(self, other: "Bounds") -> bool:
        return self.low <= other.low and other.high <= self.high

    def within(self, other: "Bounds") -> "Bounds":
        return Bounds(max(self.low, other.low), min(self.high, other.high))

    def wrapped_to(self, limits: "Bounds") -> "Bounds":
        """What overflows its type can become any number of that type."""
        return self if limits.holds(self) else limits

    def plus(self, other: "Bounds") -> "Bounds":
        return Bounds(self.low + other.low, self.high + other.high)

    def negated(self) -> "Bounds":
        return Bounds(-self.high, -self.low)

    def times(self, other: "Bounds") -> "Bounds":
        return Bounds.around(a * b for a in self for b in other)


UNBOUNDED = Bounds(-math.inf, math.inf)
INT32 = Bounds.of_type(DType.INT32)
INT64 = Bounds.of_type(DType.INT64)
# These stand for whole PyTorch operators, whose steps in mid operators have far looser bounds than their results.
FLOOR_DIVIDE, REMAINDER, FMOD, STATED = "floor_divide", "remainder", "fmod", "stated"
_BETWEEN_ONES = (Kind.TANH, Kind.ERF, Kind.SIN, Kind.COS)


def hull(parts: Iterable[Bounds]) -> Bounds:
    return Bounds.around(end for part in parts for end in part)


def bounds_of_result(op: Op, bounds_of: Callable[[Value], Bounds]) -> Bounds:
    """As if the result's type had no limit."""
    if op.kind == STATED:
        return Bounds(*op.attrs["bounds"])
    if op.output.dtype is DType.BOOL:
        return Bounds(0, 1)
    if op.kind in (Kind.ARGMAX, Kind.ARGSORT):
        (axis,) = op.attrs.get("axes", [-1])
        return Bounds(0, op.inputs[0].shape[axis] - 1)
    if op.kind in (Kind.SIGMOID, Kind.SOFTMAX):
        return Bounds(0, 1)
    if op.kind in _BETWEEN_ONES:
        return Bounds(-1, 1)
    if op.kind not in _RULES and traits(op).role is not Role.COPIES:
        return UNBOUNDED
    return _RULES.get(op.kind, _copy)(op, *map(bounds_of, op.inputs))


def _copy(op: Op, *operands: Bounds) -> Bounds:
    sources = list(operands)
    if op.kind in (Kind.GATHER, Kind.SCATTER):
        del sources[1]
    if op.kind == Kind.SELECT:
        del sources[0]
    if op.kind == Kind.PAD:
        sources.append(Bounds.around([op.attrs["value"]]))
    return hull(sources)


def _product(op: Op, a: Bounds, b: Bounds) -> Bounds:
    product = a.times(b)
    is_a_square = op.inputs[0] is op.inputs[1]
    return product.within(Bounds(0, math.inf)) if is_a_square else product


def _greater(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(max(a.low, b.low), max(a.high, b.high))


def _lesser(a: Bounds, b: Bounds) -> Bounds:
    return Bounds(min(a.low, b.low), min(a.high, b.high))


def _clamp(op: Op, x: Bounds) -> Bounds:
    return Bounds.around(min(max(end, op.attrs["low"]), op.attrs["high"]) for end in x)


def _whole(op: Op, x: Bounds) -> Bounds:
    return x.plus(Bounds(-1, 1))


def _reduced(reduction: str, x: Bounds, count: int) -> Bounds:
    """Of any number of terms from one to `count`."""
    if reduction == Kind.SUM:
        return hull([x, x.times(Bounds(count, count))])
    if reduction != Kind.PROD:
        return x
    if x.size > 1 and count * math.log2(x.size) > DType.INT64.bits:
        return UNBOUNDED
    size = max(x.size, 1) ** count
    return Bounds(0 if x.low >= 0 else -size, size)


def _accumulate(op: Op, x: Bounds, _: Bounds, rows: Bounds) -> Bounds:
    return _reduced(op.attrs["reduction"], hull([x, rows]), op.inputs[2].shape[1] + 1)


def _quotient(op: Op, x: Bounds, divisor: Bounds) -> Bounds:
    if math.isinf(x.size) or math.isinf(divisor.size):
        return UNBOUNDED
    if divisor.low <= 0:
        # Only the least number of a type, divided by -1, leaves the type. That one is not worth the CPU.
        either_sign = Bounds(-x.size, x.size)
        return either_sign.within(INT32) if INT32.holds(x) else either_sign
    quotients = (Fraction(a) / Fraction(b) for a in x for b in divisor)
    return Bounds.around(map(math.floor if op.kind == FLOOR_DIVIDE else math.trunc, quotients))


def _remainder(op: Op, x: Bounds, divisor: Bounds) -> Bounds:
    signed = divisor if op.kind == REMAINDER else x
    size = max(divisor.size - 1, 0)
    return Bounds(-size if signed.low < 0 else 0, size if signed.high > 0 else 0)


def _bitwise(op: Op, a: Bounds, b: Bounds) -> Bounds:
    masks = [each.high for each in (a, b) if each.low >= 0]
    if op.kind == Kind.BITWISE_AND and masks:
        return Bounds(0, min(masks))
    both = hull([a, b])
    if math.isinf(both.size):
        return UNBOUNDED
    power = 1 << int(max(-both.low - 1, both.high, 0)).bit_length()
    return Bounds(0 if both.low >= 0 else -power, power - 1)


_RULES: dict[str, Callable[..., Bounds]] = {
    Kind.ADD: lambda _, a, b: a.plus(b),
    Kind.SUB: lambda _, a, b: a.plus(b.negated()),
    Kind.MUL: _product,
    Kind.NEG: lambda _, x: x.negated(),
    Kind.ABS: lambda _, x: Bounds(0, x.size),
    Kind.MAXIMUM: lambda _, a, b: _greater(a, b),
    Kind.MINIMUM: lambda _, a, b: _lesser(a, b),
    Kind.CLAMP: _clamp,
    Kind.EITHER: _copy,
    Kind.CAST: lambda _, x: x,
    Kind.IN_RANGE: lambda op, x: Bounds(op.attrs["low"], op.attrs["high"]),
    Kind.SCAN: lambda op, x: _reduced(op.attrs["reduction"], x, op.output.shape[-1]),
    Kind.ACCUMULATE: _accumulate,
    **dict.fromkeys((Kind.FLOOR, Kind.CEIL), _whole),
    **dict.fromkeys(
        (Kind.SUM, Kind.PROD, Kind.MEAN),
        lambda op, x: _reduced(op.kind, x, op.inputs[0].type.size // op.output.type.size),
    ),
    **dict.fromkeys((Kind.INT_DIV, FLOOR_DIVIDE), _quotient),
    **dict.fromkeys((REMAINDER, FMOD), _remainder),
    **dict.fromkeys((Kind.BITWISE_AND, Kind.BITWISE_OR, Kind.BITWISE_XOR), _bitwise),
}
