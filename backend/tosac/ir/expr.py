"""A value under construction, with the arithmetic and the shape methods of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tosac.ir.primitives import Kind
from tosac.ir.shuffle import Shuffle
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Array, DType, Value
from tosac_schemas.shapes import resized

if TYPE_CHECKING:
    from tosac.ir.builder import Builder


class Expr:
    __slots__ = ("builder", "dtype", "rank", "shape", "type", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value, self.type = builder, value, value.type
        self.shape, self.dtype, self.rank = value.shape, value.dtype, value.rank

    @property
    def is_constant(self) -> bool:
        return self.value.is_constant

    @property
    def data(self) -> Array:
        return self.value.data

    def op(self, kind: str, *others: Expr, **attrs: Any) -> Expr:
        return self.builder.emit(kind, self, *others, **attrs)

    def constant(self, data: Any) -> Expr:
        """A constant of this value's dtype."""
        return self.builder.constant(data, self.dtype)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def cast(self, dtype: DType) -> Expr:
        if dtype is self.dtype:
            return self
        return ~self.eq(0) if dtype is DType.BOOL else self.op(Kind.CAST, dtype=dtype)

    def real(self) -> Expr:
        return self if self.dtype.is_float else self.cast(DType.FP32)

    def in_float32(self) -> Expr:
        """For squares and reciprocals, which leave the range of float16 long before their result does."""
        return self.cast(DType.FP32)

    # Shapes.

    def reshape(self, *shape: int) -> Expr:
        missing = self.type.size // -math.prod(shape) if -1 in shape else 0
        return self.builder.view(self, Shuffle.of(self.shape), tuple(missing if n == -1 else n for n in shape))

    def permute(self, *perm: int) -> Expr:
        perm = tuple(map(self.axis, perm))
        return self.builder.view(self, Shuffle.of(self.shape, perm), tuple(self.shape[axis] for axis in perm))

    def move(self, source: int, destination: int) -> Expr:
        perm = list(range(self.rank))
        perm.insert(self.axis(destination), perm.pop(source))
        return self.permute(*perm)

    def with_rank(self, rank: int) -> Expr:
        return self if rank == self.rank else self.reshape(*[1] * (rank - self.rank), *self.shape)

    def along(self, axis: int, rank: int) -> Expr:
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(*(self.type.size if i == axis else 1 for i in range(rank)))

    def slice(self, start: Iterable[int], size: Iterable[int]) -> Expr:
        size = tuple(size)
        return self if size == self.shape else self.op(Kind.SLICE, start=tuple(start), size=size)

    def narrow(self, axis: int, start: int, count: int) -> Expr:
        axis = self.axis(axis)
        if count <= 0:
            return self.constant(np.zeros(resized(self.shape, axis, 0)))
        return self.slice(resized((0,) * self.rank, axis, start), resized(self.shape, axis, count))

    def split(self, axis: int, count: int) -> list[Expr]:
        size = self.shape[axis] // count
        return [self.narrow(axis, index * size, size) for index in range(count)]

    def pad(self, pads: dict[int, tuple[int, int]], value: float = 0) -> Expr:
        """Pads some axes before and after. A negative amount crops."""
        x, grown = self, [(0, 0)] * self.rank
        for axis, (before, after) in pads.items():
            grown[axis] = (max(before, 0), max(after, 0))
            x = x.narrow(axis, -min(before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        require(x.type.size, "the negative padding removes the whole tensor")
        return x.op(Kind.PAD, pads=tuple(grown), value=value) if any(map(any, grown)) else x

    def tile(self, multiples: Iterable[int]) -> Expr:
        multiples = tuple(multiples)
        return self.op(Kind.TILE, multiples=multiples) if math.prod(multiples) > 1 else self

    def broadcast(self, shape: Sequence[int]) -> Expr:
        x = self.with_rank(len(shape))
        return x.tile(wanted // size for wanted, size in zip(shape, x.shape, strict=True))

    def reduce(self, kind: Kind, axes: Iterable[int]) -> Expr:
        real_axes = tuple(sorted({self.axis(a) for a in axes if self.rank and self.shape[a] > 1}))
        return self.op(kind, axes=real_axes) if real_axes else self

    # Arithmetic, with PyTorch's broadcasting and type promotion.

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> Expr:
        if self.dtype.is_float:
            return self.op(Kind.CLAMP, low=float(min(low, high)), high=float(high))
        x = self if low == -math.inf else binary(Kind.MAXIMUM, self, low)
        return x if high == math.inf else binary(Kind.MINIMUM, x, high)

    def where(self, chosen: Operand, otherwise: Operand) -> Expr:
        return self.builder.emit(Kind.SELECT, *equal_ranks(self, *promoted(self.builder, chosen, otherwise)))

    def eq(self, other: Operand) -> Expr:
        return binary(Kind.EQ, self, other)

    def __add__(self, other: Operand) -> Expr:
        return self if _is_number(other, 0) else binary(Kind.ADD, self, other)

    def __sub__(self, other: Operand) -> Expr:
        return self if _is_number(other, 0) else binary(Kind.SUB, self, other)

    def __rsub__(self, other: float) -> Expr:
        return binary(Kind.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return self if _is_number(other, 1) else binary(Kind.MUL, self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return binary(Kind.DIV, self.real(), other)

    def __neg__(self) -> Expr:
        return self.op(Kind.NEG) if self.dtype.is_float else 0 - self

    def __gt__(self, other: Operand) -> Expr:
        return binary(Kind.GT, self, other)

    def __ge__(self, other: Operand) -> Expr:
        return binary(Kind.GE, self, other)

    def __lt__(self, other: Operand) -> Expr:
        return binary(Kind.GT, other, self)

    def __le__(self, other: Operand) -> Expr:
        return binary(Kind.GE, other, self)

    def __and__(self, other: Expr) -> Expr:
        return binary(Kind.LOGICAL_AND, self, other)

    def __or__(self, other: Expr) -> Expr:
        return binary(Kind.LOGICAL_OR, self, other)

    def __invert__(self) -> Expr:
        return self.op(Kind.LOGICAL_NOT)


Operand = Expr | float

_ON_BOOLEANS = dict.fromkeys((Kind.ADD, Kind.MAXIMUM, Kind.BITWISE_OR), Kind.LOGICAL_OR)
_ON_BOOLEANS |= dict.fromkeys((Kind.MUL, Kind.MINIMUM, Kind.BITWISE_AND), Kind.LOGICAL_AND)
_ON_BOOLEANS[Kind.BITWISE_XOR] = Kind.LOGICAL_XOR


def _is_number(operand: Operand, number: int) -> bool:
    return not isinstance(operand, Expr) and operand == number


def promoted(builder: Builder, *operands: Operand) -> list[Expr]:
    """The operands in their common dtype: the highest kind wins, then a tensor over a scalar, then the widest."""

    def strength(operand: Operand) -> tuple[bool, bool, int, int, DType]:
        if isinstance(operand, Expr):
            dtype, weight = operand.dtype, 1 + bool(operand.rank)
        elif isinstance(operand, complex):
            raise Unsupported("complex numbers have no NPU type")
        else:
            dtype, weight = {bool: DType.BOOL, int: DType.INT32}.get(type(operand), DType.FP32), 0
        return dtype.is_float, dtype.is_integer, weight, dtype.bits, dtype

    ranked = sorted(map(strength, operands))
    dtype = ranked[-1][-1]
    if any(other[:-1] == ranked[-1][:-1] and other[-1] is not dtype for other in ranked):
        dtype = DType.FP32 if dtype.is_float else DType.INT16  # float16 with bfloat16, or int8 with uint8
    return [x.cast(dtype) if isinstance(x, Expr) else builder.constant(x, dtype) for x in operands]


def equal_ranks(*operands: Expr) -> list[Expr]:
    rank = max(x.rank for x in operands)
    return [x.with_rank(rank) for x in operands]


def binary(kind: Kind, a: Operand, b: Operand) -> Expr:
    builder = next(x.builder for x in (a, b) if isinstance(x, Expr))
    left, right = equal_ranks(*promoted(builder, a, b))
    if left.dtype is DType.BOOL and kind in (Kind.EQ, Kind.GT, Kind.GE):
        left, right = left.cast(DType.INT32), right.cast(DType.INT32)
    return left.op(_ON_BOOLEANS.get(kind, kind) if left.dtype is DType.BOOL else kind, right)


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    first, *rest = [part for part in parts if part.type.size]
    return first.op(Kind.CONCAT, *rest, axis=first.axis(axis)) if rest else first
