"""Operations that have one form for integers and another for floats.

Integers are never infinite, so a product with a stored zero is a cheap way to leave a value out. In floats that
product is NaN. A model is imported before its numbers are chosen, so the importer records both forms.
"""

from collections.abc import Callable

from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind


class FloatBuilder(Builder):
    """What it builds is computed in floats."""


class IntegerBuilder(Builder):
    """What it builds is quantized."""


def either(builder: Builder, in_integers: Callable[[], Expr], in_floats: Callable[[], Expr]) -> Expr:
    """The two must agree on finite values."""
    if isinstance(builder, FloatBuilder):
        return in_floats()
    if isinstance(builder, IntegerBuilder):
        return in_integers()
    return in_integers().op(Kind.EITHER, in_floats())


def either_of(in_integers: Expr, in_floats: Expr) -> Expr:
    """For forms that are built already, because each has several results."""
    return either(in_integers.builder, lambda: in_integers, lambda: in_floats)
