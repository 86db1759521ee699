"""Complex tensors, as their real and imaginary parts."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.calls import CpuBuilder, as_expr, by_schema, leaves_of
from tosac.frontend.cpu import spectra
from tosac.frontend.cpu.plain import Typed, aten, import_plain, replaced
from tosac.frontend.cpu.rules import library_function
from tosac.ir.compose import matmul
from tosac.ir.expr import Expr
from tosac.ir.held import Complex, Held
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType

Number = Complex | Expr | float
# These do the same to both parts, with zeros for the imaginary part of a real operand.
_LINEAR = re.compile(
    r"(view|reshape|_unsafe_view|(un)?flatten|(un)?squeeze|permute|transpose|t|mT|numpy_T|swapaxes|movedim|expand"
    r"|repeat|slice|select|narrow|split|split_with_sizes|chunk|unbind|cat|concat|stack|flip|roll|clone|contiguous|alias"
    r"|detach|resolve_conj|resolve_neg|neg|sum|mean|cumsum|fft_i?fftshift|(slice|select)_scatter|copy)(_copy)?"
)
_LINEAR_IN_THE_FIRST = {"index", "index_select", "gather"}


def _as_complex(x: Number, like: Expr) -> Complex:
    if isinstance(x, Complex):
        return x
    real = x.real() if isinstance(x, Expr) else like.builder.constant(x, DType.FP32)
    return Complex(real, real.constant(np.zeros(real.shape)))


def _both(a: Number, b: Number) -> tuple[Complex, Complex]:
    like = next(x.real for x in (a, b) if isinstance(x, Complex))
    return _as_complex(a, like), _as_complex(b, like)


def _product(a: Number, b: Number, times: Callable[[Expr, Expr], Expr] = Expr.__mul__) -> Complex:
    x, y = _both(a, b)
    if not isinstance(b, Complex):
        return x.map(lambda part: times(part, y.real))
    if not isinstance(a, Complex):
        return y.map(lambda part: times(x.real, part))
    real = times(x.real, y.real) - times(x.imaginary, y.imaginary)
    return Complex(real, times(x.real, y.imaginary) + times(x.imaginary, y.real))


def _sum(a: Number, b: Number, alpha: float = 1) -> Complex:
    x, y = _both(a, b)
    return Complex(x.real + y.real * alpha, x.imaginary + y.imaginary * alpha)


def _conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imaginary)


def _magnitude(x: Complex) -> Expr:
    return library_function(torch.ops.aten.hypot.default, x.real, x.imaginary)


def _quotient(a: Number, b: Number) -> Complex:
    if not isinstance(b, Complex):
        return _both(a, b)[0].map(lambda part: part / b)
    size = _magnitude(b)  # divided by twice, since its square may leave the range of a float
    return _product(a, _conjugate(b).map(lambda part: part / size)).map(lambda part: part / size)


def _power(x: Complex, exponent: Any) -> Complex:
    require(exponent == 2, "a complex power other than the square")
    return _product(x, x)


def _polar(size: Expr, angle: Expr) -> Complex:
    return Complex(size * angle.op(Kind.COS), size * angle.op(Kind.SIN))


def _from_parts(real: Expr, imaginary: Expr) -> Complex:
    shape = np.broadcast_shapes(real.shape, imaginary.shape)
    return Complex(real.broadcast(shape), imaginary.broadcast(shape))


def _padded(x: Complex, amounts: list[int], *rest: Any) -> Complex:
    require(not rest[-1], "complex padding with a value other than zero")
    op = torch.ops.aten.pad.default if len(rest) > 1 else torch.ops.aten.constant_pad_nd.default
    return x.map(lambda part: aten(op, part, amounts, *rest))


_MAKERS: dict[str, Callable[..., Held]] = {
    "complex": _from_parts,
    "polar": _polar,
    "view_as_complex": Complex.of_pairs,
    **spectra.TRANSFORMS,
}
_RULES: dict[str, Callable[..., Held]] = _MAKERS | {
    "view_as_real": Complex.as_real,
    "real": lambda x: x.real,
    "imag": lambda x: x.imaginary,
    "abs": _magnitude,
    "angle": lambda x: library_function(torch.ops.aten.atan2.default, x.imaginary, x.real),
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
    "add": _sum,
    "sub": lambda a, b, alpha=1: _sum(a, b, -alpha),
    "mul": _product,
    "div": _quotient,
    "pow": _power,
    "square": lambda x: _product(x, x),
    "exp": lambda x: _polar(x.real.op(Kind.EXP), x.imaginary),
    **dict.fromkeys(("matmul", "mm", "bmm"), lambda a, b: _product(a, b, matmul)),
    **dict.fromkeys(("pad", "constant_pad_nd"), _padded),
}


def _is_complex(leaf: Any) -> bool:
    return isinstance(leaf, Complex | complex) or (isinstance(leaf, torch.Tensor) and leaf.is_complex())


def takes(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> bool:
    return (op.namespace == "aten" and op._opname in _MAKERS) or any(map(_is_complex, leaves_of((args, kwargs))))


def import_complex(builder: CpuBuilder, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> list[Held]:
    def held(leaf: Any) -> Any:
        if _is_complex(leaf) and not isinstance(leaf, Complex):
            number = torch.as_tensor(leaf).resolve_conj()
            return Complex(as_expr(builder, number.real), as_expr(builder, number.imag))
        if isinstance(leaf, torch.Tensor):
            return as_expr(builder, leaf)
        return leaf.expr if isinstance(leaf, Typed) else leaf

    name = op._opname if op.namespace == "aten" else ""
    positional, named = by_schema(op, replaced(args, held), replaced(kwargs, held))
    if name in _RULES and named.keys() <= {"alpha"}:
        return [_RULES[name](*positional, **named)]
    if name not in _LINEAR_IN_THE_FIRST and not (_LINEAR.fullmatch(name) and not named and op._overloadname != "dtype"):
        raise Unsupported("tosac cannot compute it on complex numbers")

    def on(part: str) -> list[Expr]:
        def pick(leaf: Any) -> Any:
            is_data = isinstance(leaf, Complex) or (isinstance(leaf, Expr) and name not in _LINEAR_IN_THE_FIRST)
            return getattr(_as_complex(leaf, leaf), part) if is_data else leaf

        return [each.expr for each in import_plain(builder, op, *replaced(positional, pick)) if each]

    return list(map(Complex, on("real"), on("imaginary")))
