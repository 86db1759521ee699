"""Element-wise operators on floats, integers and booleans, and those that treat quantized tensors the same."""

import math
from dataclasses import replace

import numpy as np

from tosac.ir.grids import to_integers
from tosac.ir.primitives import Kind
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.lowering import lowers, signed
from tosac_schemas.errors import require
from tosac_schemas.graph import DType, Op, TensorType, Value

_NAMES: dict[str, str] = {Kind.SIGMOID: "LOGISTIC", Kind.HARDSWISH: "HARD_SWISH", Kind.LOGICAL_XOR: "NOT_EQUAL"}
_NAMES |= {Kind.INT_DIV: "DIV", Kind.EQ: "EQUAL", Kind.GT: "GREATER", Kind.GE: "GREATER_EQUAL"}
_ACTIVATIONS = {"RELU": (0, math.inf), "RELU6": (0, 6)}
# Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
_ERF_STEP, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def builtin_for(op: Op) -> tuple[str, dict[str, float]]:
    """The name and the options of the operator that does the same."""
    options = {"alpha": op.attrs["slope"]} if op.kind == Kind.LEAKY_RELU else {}
    if op.kind == Kind.GELU:
        options = {"approximate": op.attrs["approximate"] == "tanh"}
    return _NAMES.get(op.kind, op.kind.upper()), options


def binary(b: TfliteBuilder, kind: str, x: Value, other: Value | float) -> Value:
    """Of a tensor and a number or another tensor, with the type of the first."""
    return b.elementwise(kind, x.type, x, other if isinstance(other, Value) else b.scalar(other, x))


def as_int32(b: TfliteBuilder, x: Value, offset: int = 0) -> Value:
    """The stored numbers in int32, plus `offset`."""
    wide = b.cast(x, DType.INT32)
    return binary(b, "ADD", wide, offset) if offset else wide


@lowers(Kind.ABS, Kind.NEG, Kind.EXP, Kind.LOG, Kind.RSQRT, Kind.SQRT, Kind.SIGMOID, Kind.TANH, quantized=False)
@lowers(Kind.SIN, Kind.COS, Kind.FLOOR, Kind.CEIL, Kind.GELU, Kind.HARDSWISH, Kind.LEAKY_RELU, quantized=False)
@lowers(Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.INT_DIV, Kind.POW, quantized=False)
@lowers(Kind.MAXIMUM, Kind.MINIMUM, Kind.EQ, Kind.GT, Kind.GE, Kind.BITWISE_XOR, quantized=False)
@lowers(Kind.LOGICAL_AND, Kind.LOGICAL_OR, Kind.LOGICAL_XOR, Kind.LOGICAL_NOT, quantized=False)
def _as_it_is(b: TfliteBuilder, op: Op, *operands: Value) -> Value:
    """Narrow integers are widened, because their kernels are for quantized tensors."""
    (kind, options), result = builtin_for(op), op.output.type
    wide = [as_int32(b, x) if x.dtype.is_integer else x for x in operands]
    computed = TensorType(result.shape, DType.INT32) if result.dtype.is_integer else result
    return b.cast(b.elementwise(kind, computed, *wide, **options), result.dtype)


@lowers(Kind.RECIPROCAL, quantized=False)
def _reciprocal(b: TfliteBuilder, _: Op, x: Value) -> Value:
    return binary(b, "DIV", b.scalar(1, x), x)


@lowers(Kind.ERF, quantized=False)
def _erf(b: TfliteBuilder, op: Op, x: Value) -> Value:
    t = _reciprocal(b, op, binary(b, "ADD", binary(b, "MUL", b.elementwise("ABS", x.type, x), _ERF_STEP), 1))
    series = binary(b, "MUL", t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = binary(b, "MUL", binary(b, "ADD", series, term), t)
    bell = b.elementwise("EXP", x.type, binary(b, "MUL", binary(b, "MUL", x, -1), x))
    size = binary(b, "SUB", b.scalar(1, x), binary(b, "MUL", series, bell))
    positive = b.elementwise("GREATER", TensorType(x.shape, DType.BOOL), x, b.scalar(0, x))
    return b.elementwise("SELECT_V2", x.type, positive, size, binary(b, "MUL", size, -1))


@lowers(Kind.CAST, quantized=False, unsigned=True)
def _cast(b: TfliteBuilder, op: Op, x: Value) -> Value:
    if op.output.dtype is DType.UINT8:
        return b.emit("CAST", signed(op.output.type), as_int32(b, x, -128))
    return b.cast(as_int32(b, x, 128) if op.inputs[0].dtype is DType.UINT8 else x, op.output.dtype)


@lowers(Kind.QUANTIZE, quantized=False)
def _quantize(b: TfliteBuilder, op: Op, x: Value) -> Value:
    require(op.output.dtype.bits <= 16 and op.attrs["quant"].axis is None, "TFLite quantizes to 8 or 16 bits")
    return b.elementwise("QUANTIZE", replace(op.output.type, quant=op.attrs["quant"]), x)


@lowers(Kind.DEQUANTIZE, quantized=False)
def _dequantize(b: TfliteBuilder, op: Op, x: Value) -> Value:
    require(op.attrs["quant"].axis is None, "TFLite dequantizes with one scale")
    stored = replace(x.type, quant=op.attrs["quant"])
    return b.elementwise("DEQUANTIZE", op.output.type, x if x.type == stored else b.copy(x, stored))


@lowers(Kind.SELECT)
def _select(b: TfliteBuilder, op: Op, condition: Value, *choices: Value) -> Value:
    result = op.output.type
    if result.dtype.is_integer and not result.quant:
        choices, result = tuple(as_int32(b, x) for x in choices), TensorType(result.shape, DType.INT32)
    return b.cast(b.elementwise("SELECT_V2", result, condition, *choices), op.output.dtype)


@lowers(Kind.CLAMP)
def _clamp(b: TfliteBuilder, op: Op, x: Value) -> Value:
    """On a grid, a bound that saturation already enforces costs nothing."""

    def stored(*bounds: float) -> list[float]:
        return list(to_integers(np.array(bounds, float), x.type).tolist() if x.type.quant else bounds)

    bounds = op.attrs["low"], op.attrs["high"]
    wanted, free = stored(*bounds), stored(-math.inf, math.inf)
    for kind, ends in _ACTIVATIONS.items():
        if free != wanted == stored(*ends) and x.dtype is not DType.INT16 and x.rank <= 4:
            return b.emit(kind, x.type, x)
    for kind, bound, level, end in zip(("MAXIMUM", "MINIMUM"), bounds, wanted, free, strict=True):
        x = x if level == end else binary(b, kind, x, bound)
    return x
