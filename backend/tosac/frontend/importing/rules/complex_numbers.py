"""Complex tensors, as their real and imaginary parts."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.fx import Node

from tosac.frontend.importing.calls import CpuBuilder, leaves_of
from tosac.frontend.importing.plain import aten, real_results, replaced
from tosac.frontend.importing.registry import COMPLEX_RULES, rule
from tosac.frontend.importing.rules.arithmetic import library_function
from tosac.ir.expr import Expr
from tosac.ir.held import Complex, is_zero
from tosac.ir.primitives import Kind
from tosac_schemas.errors import require
from tosac_schemas.graph import TensorType

complex_rule = functools.partial(rule, table=COMPLEX_RULES)
Number = Complex | Expr | complex
_HIGHEST_POWER = 8
_VIEWS = "view.default view_copy.default reshape _unsafe_view flatten unflatten view_as reshape_as squeeze unsqueeze "
_VIEWS += "permute transpose t mT numpy_T swapaxes movedim expand expand_as slice select narrow split split_with_sizes "
_VIEWS += "chunk unbind alias detach unfold diagonal"
_COPIES = "squeeze unsqueeze permute transpose t expand slice select split split_with_sizes unbind alias detach"
_REARRANGING = "cat concat stack repeat flip roll clone contiguous resolve_conj resolve_neg copy tril triu "
_REARRANGING += "fft_fftshift fft_ifftshift slice_scatter select_scatter index.Tensor index_select gather index_put "
_REARRANGING += "index_copy where.self"


def _complex(*numbers: Number) -> list[Complex]:
    builder = next((x.real if isinstance(x, Complex) else x).builder for x in numbers if isinstance(x, Complex | Expr))

    def converted(x: Number) -> Complex:
        if isinstance(x, Complex):
            return x
        return Complex.of_reals(x.in_float32()) if isinstance(x, Expr) else Complex.constant(builder, x)

    return list(map(converted, numbers))


def _is_data(leaf: Any) -> bool:
    """Rather than an index or a mask."""
    return isinstance(leaf, Complex) or (isinstance(leaf, Expr) and leaf.dtype.is_float)


def _with_data(op: OpOverload, args: Sequence[Any], *data: Expr) -> list[Expr]:
    operands = iter(data)
    return real_results(data[0].builder, op, *replaced(args, lambda leaf: next(operands) if _is_data(leaf) else leaf))


@complex_rule(f"{_VIEWS} {' '.join(f'{name}_copy' for name in _COPIES.split())} {_REARRANGING} neg sum mean cumsum")
def _on_each_part(*args: Any, op: OpOverload) -> list[Complex]:
    parts = zip(*(x.parts for x in _complex(*filter(_is_data, leaves_of(args)))), strict=True)
    return list(map(Complex, *(_with_data(op, args, *each) for each in parts)))


@complex_rule("matmul mm bmm mv dot outer einsum")
def _contraction(*args: Any, op: OpOverload, path: Any = None) -> Any:
    first, *others = _complex(*filter(_is_data, leaves_of(args)))
    if len(others) != 1:
        return NotImplemented
    return first.times(others[0], lambda a, b: _with_data(op, args, a, b)[0])


@complex_rule("pad constant_pad_nd")
def _padded(x: Complex, amounts: list[int], *rest: Any, op: OpOverload) -> Complex:
    require(not rest[-1], "complex padding with a value other than zero")
    return x.map(lambda part: aten(op, part, amounts, *rest))


@complex_rule("masked_fill")
def _masked_fill(x: Complex, mask: Expr, value: Number) -> Complex:
    return Complex(*map(mask.where, _complex(x, value)[1].parts, x.parts))


@complex_rule("to _to_copy type_as prims::convert_element_type")
def _cast(x: Complex | Expr, *_: Any, node: Node, **__: Any) -> Any:
    dtype = node.meta["val"].dtype
    require(dtype != torch.bool, "a complex number as a truth value")
    return x.real if isinstance(x, Complex) and not dtype.is_complex else x


@complex_rule("complex")
def _from_parts(real: Expr, imaginary: Expr, *, like: TensorType) -> Complex:
    return Complex(real, imaginary).map(lambda part: part.in_float32().broadcast(like.shape))


@complex_rule("polar")
def _polar(size: Expr, angle: Expr) -> Complex:
    return Complex(size * angle.op(Kind.COS), size * angle.op(Kind.SIN))


complex_rule("view_as_complex view_as_complex_copy")(lambda pairs: Complex.of_pairs(pairs.in_float32()))
complex_rule("view_as_real view_as_real_copy")(lambda x: x.as_real())
complex_rule("real")(lambda x: x.real)
complex_rule("imag")(lambda x: x.imaginary)


@complex_rule("conj _conj _conj_copy conj_physical _conj_physical")
def _conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imaginary)


@complex_rule("abs")
def _magnitude(x: Complex) -> Expr:
    if isinstance(x.real.builder, CpuBuilder):
        return library_function(torch.ops.aten.hypot.default, *x.parts)
    return (x.real * x.real + x.imaginary * x.imaginary).op(Kind.SQRT)


@complex_rule("angle")
def _angle(x: Complex) -> Expr:
    return library_function(torch.ops.aten.atan2.default, x.imaginary, x.real)


def _scaled(a: Expr, b: Expr) -> Expr:
    """So that `1j * phase` is the phase itself."""
    for x, factor in itertools.permutations((a, b)):
        if factor.is_constant and not factor.rank and factor.data == 1:
            return x
    return a * b


@complex_rule("mul")
def _product(a: Number, b: Number) -> Complex:
    x, y = _complex(a, b)
    return x.times(y, _scaled)


@complex_rule("add")
def _sum(a: Number, b: Number, alpha: complex = 1) -> Complex:
    x, y = _complex(a, b)
    return x.plus(_product(y, alpha))


@complex_rule("sub")
def _difference(a: Number, b: Number, alpha: complex = 1) -> Complex:
    x, y = _complex(a, b)
    if alpha != 1 or any(map(is_zero, y.parts)):
        return _sum(x, y, -alpha)
    return Complex(x.real - y.real, x.imaginary - y.imaginary)


complex_rule("rsub")(lambda a, b, alpha=1: _difference(b, a, alpha))
complex_rule("square")(lambda x: _product(x, x))


@complex_rule("div.Tensor div.Scalar true_divide")
def _quotient(a: Number, b: Number) -> Complex:
    x, y = _complex(a, b)
    if is_zero(y.imaginary):
        return x.map(lambda part: part / y.real)
    size = _magnitude(y)  # divided by twice, since its square may leave the range of a float
    return _product(x, _conjugate(y).map(lambda part: part / size)).map(lambda part: part / size)


complex_rule("reciprocal")(lambda x: _quotient(1, x))


@complex_rule("pow.Tensor_Scalar")
def _power(x: Number, exponent: complex) -> Complex:
    require(isinstance(x, Complex) and not isinstance(exponent, complex), "a power with a complex exponent")
    (base,), power = _complex(x), exponent.real
    if power in range(1, _HIGHEST_POWER + 1):
        return functools.reduce(_product, [base] * int(power))
    return _polar(aten(torch.ops.aten.pow.Tensor_Scalar, _magnitude(base), power), _angle(base) * power)


complex_rule("sqrt")(lambda x: _power(x, 0.5))
complex_rule("log")(lambda x: Complex(_magnitude(x).op(Kind.LOG), _angle(x)))


@complex_rule("exp")
def _exponential(x: Complex) -> Complex:
    if is_zero(x.real):
        return Complex(x.imaginary.op(Kind.COS), x.imaginary.op(Kind.SIN))
    return _polar(x.real.op(Kind.EXP), x.imaginary)


@complex_rule("sgn")
def _direction(x: Complex) -> Complex:
    size = _magnitude(x).clamp(low=float(np.finfo(np.float32).tiny))
    return x.map(lambda part: part / size)
