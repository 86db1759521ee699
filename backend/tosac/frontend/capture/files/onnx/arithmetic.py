"""ONNX's element-wise operators and reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tosac.frontend.capture.files import common
from tosac.frontend.capture.files.onnx import OPERATORS as operator
from tosac.frontend.capture.files.onnx.types import dtype_of
from tosac.frontend.capture.files.tape import Ints, Operator
from tosac_schemas.errors import require

_AS_IN_PYTORCH = "Abs Neg Exp Log Sqrt Reciprocal Floor Ceil Round Sign Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh"
_AS_IN_PYTORCH += " Asinh Acosh Atanh Erf Sigmoid Relu IsNaN"
operator.unary({name: getattr(torch, name.lower()) for name in _AS_IN_PYTORCH.split()})
operator.unary({name: getattr(F, name.lower()) for name in ("Softplus", "Softsign", "HardSwish", "Mish")})
operator.unary({"Not": torch.logical_not, "BitwiseNot": torch.bitwise_not, "Identity": lambda x: x, "Det": torch.det})
operator.binary({"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul, "Div": common.divide, "MatMul": torch.matmul})
operator.binary({name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor")})
operator.binary({f"Bitwise{name}": getattr(torch, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor")})
operator.binary(
    {"Equal": torch.eq, "Greater": torch.gt, "Less": torch.lt, "GreaterOrEqual": torch.ge, "LessOrEqual": torch.le}
)
operator.update(CumSum=common.running_sum, PRelu=common.prelu)


def _variadic(function: Operator) -> Operator:
    def variadic(*xs: Tensor) -> Tensor:
        return functools.reduce(function, xs)

    return variadic


operator.update({"Sum": _variadic(torch.add), "Max": _variadic(torch.maximum), "Min": _variadic(torch.minimum)})


@operator("Mean")
def _mean(*xs: Tensor) -> Tensor:
    return functools.reduce(torch.add, xs) / len(xs)


@operator("Pow")
def _power(x: Tensor, exponent: Tensor) -> Tensor:
    return (x**exponent).to(x.dtype)


def fixed_power(x: Tensor, exponent: float) -> Tensor:
    """The importer finds squares and roots by a plain number."""
    return (x**exponent).to(x.dtype)


@operator("Mod")
def _modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return a.fmod(b) if fmod else a.remainder(b)


@operator("BitShift")
def _shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return x << amount if direction == "LEFT" else x >> amount


@operator("Where")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two are for floats of 8 bits, which are refused."""
    return x.to(dtype_of(to))


@operator("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@operator("Clip")
def _clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def clip_between_tensors(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    return x.clamp(min, max)


@operator("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Selu")
def _selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (
        F.hardsigmoid(x) if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5 else (x * alpha + beta).clamp(0, 1)
    )


@operator("Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


def _along_rows(function: Operator) -> Operator:
    def along_rows(x: Tensor, *, opset: int, axis: int | None = None) -> Any:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return along_rows


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return F.one_hot(x.argmax(axis), x.shape[axis]).movedim(-1, axis).to(x.dtype)


operator.update(
    Softmax=_along_rows(torch.softmax), LogSoftmax=_along_rows(torch.log_softmax), Hardmax=_along_rows(_hardmax)
)


def _reduction(function: Operator) -> Operator:
    def reduction(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return reduction


_REDUCTIONS: dict[str, Operator] = {
    "Sum": torch.sum,
    "Mean": lambda x, *how: (x if x.is_floating_point() else x.float()).mean(*how),
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": common.product,
    "L1": lambda x, *how: x.abs().sum(*how),
    "L2": lambda x, *how: x.square().sum(*how).sqrt(),
    "SumSquare": lambda x, *how: x.square().sum(*how),
    "LogSum": lambda x, *how: x.sum(*how).log(),
    "LogSumExp": torch.logsumexp,
}
operator.update({f"Reduce{name}": _reduction(function) for name, function in _REDUCTIONS.items()})


def _position(function: Operator) -> Operator:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        found = function(x.flip(axis) if select_last_index else x, axis, bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return position


operator.update(ArgMax=_position(torch.argmax), ArgMin=_position(torch.argmin))


@operator("TopK")
def _top(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    require(k, "it keeps no value")
    return tuple(x.topk(k, axis, bool(largest)))
