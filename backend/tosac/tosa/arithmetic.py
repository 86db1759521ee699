"""TOSA for a device that has no booleans, no division and no narrowing cast, but adds and multiplies exactly.

A truth value is an int8 that is 0 or 1, which is the same byte at a port.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosac.tosa.builder import TosaBuilder
from tosac_schemas.graph import Array, DType, Value

_LEVELS = np.arange(-128, 128)
_BY_SIGN = {"EQUAL": _LEVELS == 0, "GREATER": _LEVELS > 0, "GREATER_EQUAL": _LEVELS >= 0}  # of the difference
_BY_SUM = {"LOGICAL_AND": _LEVELS > 1, "LOGICAL_OR": _LEVELS > 0, "LOGICAL_XOR": _LEVELS == 1}


class ArithmeticBuilder(TosaBuilder):
    def stored_as(self, dtype: DType) -> DType:
        return DType.INT8 if dtype is DType.BOOL else super().stored_as(dtype)

    def scalar(self, number: float, dtype: DType, rank: int = 1) -> Value:
        return super().scalar(number, self.stored_as(dtype), rank)

    def cast(self, x: Value, dtype: DType) -> Value:
        dtype = self.stored_as(dtype)
        if x.is_constant or not (x.dtype.is_integer and dtype.is_integer and dtype.bits < x.dtype.bits):
            return super().cast(x, dtype)
        wide = super().cast(x, DType.INT32)
        wraps = self.binary("MUL", wide, 1, dtype.bits)  # rounded, which leaves a signed remainder
        return self.rescale(self.emit("SUB", wide, self.binary("MUL", wraps, 1 << dtype.bits)), 1, dtype)

    def emit(self, kind: str, *inputs: Value, **attrs: Any) -> Value:
        if kind in _BY_SIGN:
            return self._table(
                self.rescale(self._between(self.emit("SUB", *inputs), -1, 1), 1, DType.INT8), _BY_SIGN[kind].copy
            )
        if kind in _BY_SUM:
            return self._table(self._narrow_binary("ADD", inputs), _BY_SUM[kind].copy)
        match kind:
            case "LOGICAL_NOT":
                return self._not(*inputs)
            case "REDUCE_ANY":
                return self.emit("REDUCE_MAX", *inputs, **attrs)
            case "REDUCE_ALL":
                return self._not(self.emit("REDUCE_MAX", self._not(*inputs), **attrs))
            case "SELECT":
                return self._select(*inputs)
            case "INTDIV" if inputs[1].is_constant and inputs[1].data.min() > 1:
                return self._quotient(*inputs)
        return super().emit(kind, *inputs, **attrs)

    def _table(self, x: Value, entries: Callable[[], Array]) -> Value:
        return self.emit("TABLE", x, self.lazy([256], DType.INT8, entries))

    def _not(self, x: Value) -> Value:
        if x.is_constant:
            return self.lazy(x.shape, DType.INT8, lambda: 1 - x.data)
        return self._table(x, lambda: _LEVELS == 0)

    def _between(self, x: Value, low: int, high: int) -> Value:
        return self.binary("MINIMUM", self.binary("MAXIMUM", x, low), high)

    def _narrow_binary(self, kind: str, operands: Sequence[Value]) -> Value:
        """In the first operand's type, which the result must fit."""
        first, second = (x if x.dtype is DType.INT32 else self.rescale(x, 1, DType.INT32) for x in operands)
        result, dtype = self.binary(kind, first, second), operands[0].dtype
        return result if dtype is DType.INT32 else self.rescale(result, 1, dtype)

    def _select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        if chosen.dtype is DType.INT8 and all(x.is_constant and x.type.size == 1 for x in (chosen, otherwise)):
            return self._table(condition, lambda: np.where(_LEVELS, chosen.data.item(), otherwise.data.item()))
        terms = ((chosen, condition), (otherwise, self._not(condition)))
        return self._narrow_binary("ADD", [self._masked(*term) for term in terms])

    def _masked(self, x: Value, ones: Value) -> Value:
        if x.is_constant and ones.is_constant:
            return self.lazy(np.broadcast_shapes(x.shape, ones.shape), x.dtype, lambda: x.data * ones.data)
        return self._narrow_binary("MUL", (x, ones))

    def _quotient(self, x: Value, divisor: Value) -> Value:
        """By a rounded reciprocal, which is at most one off. The remainder tells which way."""
        sign = self._between(x, -1, 1)
        size, reciprocal = (
            self.binary("MUL", x, sign),
            self.lazy(divisor.shape, DType.INT32, lambda: np.rint(2**31 / divisor.data)),
        )
        guess = self.binary("MUL", size, reciprocal, 31)
        left = self.emit("SUB", size, self.binary("MUL", guess, divisor))
        too_small = self._between(
            self.emit("SUB", left, self.lazy(divisor.shape, DType.INT32, lambda: divisor.data - 1)), 0, 1
        )
        exact = self.emit("ADD", self.emit("ADD", guess, too_small), self._between(left, -1, 0))
        return self.binary("MUL", exact, sign)
