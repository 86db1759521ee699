"""What an integer operator's operands must lie within, for its result to lie within given bounds."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tosac.ir.integer_bounds import FLOOR_DIVIDE, INT32, Bounds
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Op, Value

_KEEP_EVERY_ELEMENT = (Kind.VIEW, Kind.TILE, Kind.CONCAT, Kind.REVERSE, Kind.IN_RANGE)


class Preimage(NamedTuple):
    operands: Mapping[Value, Bounds]
    is_exact: bool  # Any element outside those bounds puts one of the result outside its own.


class Tracer(NamedTuple):
    makers: Mapping[Value, Op]
    bounds_of: Callable[[Value], Bounds]

    def preimage(self, op: Op, wanted: Bounds) -> Preimage | None:
        if op.kind == Kind.SELECT:
            return self._of_selection(op, wanted)
        if not all(value.dtype.is_integer for value in op.inputs):
            return None
        if op.kind in _KEEP_EVERY_ELEMENT or (op.kind == Kind.CAST and _widens(op)):
            return Preimage(dict.fromkeys(op.inputs, wanted), True)
        if op.kind == Kind.SLICE:
            return Preimage({op.inputs[0]: wanted}, False)
        if op.kind in (Kind.ADD, Kind.SUB):
            return self._of_sum(op, wanted)
        for x, other in zip(op.inputs, reversed(op.inputs), strict=True):
            if (number := _number_in(other)) is not None and (found := _before_number(op, x, number, wanted)):
                return Preimage({x: found}, True)
        return None

    def _of_sum(self, op: Op, wanted: Bounds) -> Preimage:
        """The term that varies more is the one to bound."""
        first, second = op.inputs
        if first is second and op.kind == Kind.ADD:
            return Preimage({first: _divided(wanted, 2)}, True)
        other, x = sorted(op.inputs, key=self._spread)
        term = self.bounds_of(other)
        if op.kind == Kind.SUB:
            term = term.negated()
            if x is second:
                wanted = wanted.negated()
        return Preimage({x: Bounds(wanted.low - term.low, wanted.high - term.high)}, _shifts_all_alike(other, x))

    def _spread(self, value: Value) -> float:
        bounds = self.bounds_of(value)
        return -1 if value.is_constant else bounds.high - bounds.low

    def _of_selection(self, op: Op, wanted: Bounds) -> Preimage | None:
        """Of one that compares a tensor with a number, as `where(i < 0, i + size, i)` does."""
        condition, chosen, otherwise = op.inputs
        comparison = self.makers.get(condition)
        if comparison is None or comparison.kind not in (Kind.GT, Kind.GE):
            return None
        left, right = comparison.inputs
        x = right if left.is_constant else left
        number = _number_in(left if left.is_constant else right)
        if number is None or not x.dtype.is_integer:
            return None
        last_below = number if (comparison.kind == Kind.GT) == (x is left) else number - 1
        for_lower, for_upper = (otherwise, chosen) if x is left else (chosen, otherwise)
        lower = self._in_branch(for_lower, x, Bounds(INT32.low, last_below), wanted)
        upper = self._in_branch(for_upper, x, Bounds(last_below + 1, INT32.high), wanted)
        if lower is None or upper is None or lower.high + 1 != upper.low:
            return None
        return Preimage({x: Bounds(lower.low, upper.high)}, True)

    def _in_branch(self, branch: Value, x: Value, taken: Bounds, wanted: Bounds) -> Bounds | None:
        """The values of `x`, among those for which the branch is `taken`, that give what is `wanted`."""
        if branch is x:
            found = wanted
        elif branch.is_constant and wanted.holds(self.bounds_of(branch)):
            found = taken
        else:
            maker = self.makers.get(branch)
            step = self.preimage(maker, wanted) if maker and maker.kind in (Kind.ADD, Kind.SUB) else None
            if step is None or not step.is_exact or x not in step.operands:
                return None
            found = step.operands[x]
        found = found.within(taken)
        return found if found.low <= found.high else None


def _widens(cast: Op) -> bool:
    return Bounds.of_type(cast.output.dtype).holds(Bounds.of_type(cast.inputs[0].dtype))


def _number_in(value: Value) -> int | None:
    """The one number that fills a constant."""
    if not value.is_constant or not value.dtype.is_integer or value.data.min() != value.data.max():
        return None
    return int(value.data.flat[0])


def _shifts_all_alike(term: Value, x: Value) -> bool:
    """Whether each element of `x` meets the same extremes, as in `position + arange(n)`."""
    if not term.is_constant:
        return False
    spread_over = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    return all(np.unique(extreme(term.data, spread_over)).size == 1 for extreme in (np.min, np.max))


def _divided(wanted: Bounds, factor: int) -> Bounds:
    ends = Bounds.around(Fraction(end) / factor for end in wanted)  # type: ignore[misc]
    return Bounds(math.ceil(ends.low), math.floor(ends.high))


def _before_number(op: Op, x: Value, number: int, wanted: Bounds) -> Bounds | None:
    if op.kind == Kind.MUL and number:
        return _divided(wanted, number)
    if op.kind == FLOOR_DIVIDE and x is op.inputs[0] and number > 0:
        return Bounds(wanted.low * number, wanted.high * number + number - 1)
    if op.kind == Kind.MAXIMUM and wanted.holds(Bounds(number, number)):
        return Bounds(INT32.low, wanted.high)
    if op.kind == Kind.MINIMUM and wanted.holds(Bounds(number, number)):
        return Bounds(wanted.low, INT32.high)
    return None
