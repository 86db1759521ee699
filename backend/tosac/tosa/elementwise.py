"""Element-wise operators and casts."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.ir.grids import most_steps, scale_of, to_integers, to_reals, whole_part, zero_of
from tosac.ir.lowering import TABLE
from tosac.ir.primitives import Kind
from tosac.tosa.builder import TosaBuilder
from tosac.tosa.lowering import lowers
from tosac.tosa.rescaling import is_safe
from tosac_schemas.graph import Array, DType, Op, Quant, TensorType, Value

_NAMES: dict[str, str] = {Kind.EQ: "EQUAL", Kind.GT: "GREATER", Kind.GE: "GREATER_EQUAL", Kind.INT_DIV: "INTDIV"}
_ENTRIES, _NEAR_ZERO = np.arange(-32768, 32769, 128), np.arange(-256, 257)
_TOLERATED_STEPS = 128  # of int16: half a step of int8


def _name(op: Op) -> str:
    return _NAMES.get(op.kind, op.kind.upper())


# Plain tensors.


@lowers(Kind.ABS, Kind.EXP, Kind.LOG, Kind.RSQRT, Kind.RECIPROCAL, Kind.SIGMOID, quantized=False)
@lowers(Kind.TANH, Kind.ERF, Kind.SIN, Kind.COS, Kind.FLOOR, Kind.CEIL, quantized=False)
@lowers(Kind.LOGICAL_AND, Kind.LOGICAL_OR, Kind.LOGICAL_XOR, Kind.LOGICAL_NOT, quantized=False)
@lowers(Kind.BITWISE_AND, Kind.BITWISE_OR, Kind.BITWISE_XOR, quantized=False)
@lowers(Kind.SELECT)
def _as_it_is(b: TosaBuilder, op: Op, *operands: Value) -> Value:
    return b.emit(_name(op), *operands)


@lowers(Kind.NEG, quantized=False)
def _negate(b: TosaBuilder, _: Op, x: Value) -> Value:
    return b.emit("NEGATE", x, b.scalar(0, x.dtype), b.scalar(0, x.dtype))


@lowers(Kind.SQRT, quantized=False)
def _sqrt(b: TosaBuilder, _: Op, x: Value) -> Value:
    return b.emit("RECIPROCAL", b.emit("RSQRT", x))


@lowers(Kind.POW, quantized=False)
def _pow(b: TosaBuilder, op: Op, x: Value, exponent: Value) -> Value:
    """TOSA leaves a negative base undefined, so the sign is worked out apart, as is 0 to a power of 0 or less."""

    def number(value: float) -> Value:
        return b.scalar(value, x.dtype, x.rank)

    def is_whole(value: Value) -> Value:
        return b.emit("EQUAL", b.emit("FLOOR", value), value)

    is_zero = b.binary("EQUAL", x, 0)
    size = b.emit("POW", b.emit("SELECT", is_zero, number(1), b.emit("ABS", x)), exponent)
    odd_or_broken = b.emit("SELECT", is_whole(exponent), number(-1), number(math.nan))
    sign = b.emit("SELECT", is_whole(b.binary("MUL", exponent, 0.5)), number(1), odd_or_broken)
    signed = b.emit("SELECT", b.emit("GREATER", number(0), x), b.binary("MUL", size, sign), size)
    of_zero = b.emit("SELECT", b.binary("EQUAL", exponent, 0), number(1), number(math.inf))
    return b.emit("SELECT", is_zero, b.emit("SELECT", b.binary("GREATER", exponent, 0), number(0), of_zero), signed)


@lowers(Kind.ADD, Kind.SUB, Kind.MUL, Kind.INT_DIV, Kind.MAXIMUM, quantized=False)
@lowers(Kind.MINIMUM, Kind.EQ, Kind.GT, Kind.GE, quantized=False)
def _arithmetic(b: TosaBuilder, op: Op, x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return b.binary(_name(op), x, y)
    x, y = b.cast(x, DType.INT32), b.cast(y, DType.INT32)
    if op.output.dtype is DType.BOOL and not b.spec.support_integer():
        return b.binary(_name(op), _difference(b, x, y), 0)
    return b.cast(b.binary(_name(op), x, y), op.output.dtype)


def _difference(b: TosaBuilder, x: Value, y: Value) -> Value:
    """A float with the sign of x - y, for the float profile, which subtracts integers but does not compare them.

    The difference itself could overflow, so quarters and remainders are subtracted apart. Floats round only what is
    too far from zero for the remainders to change its sign.
    """
    quarters = [b.binary("INTDIV", each, 4) for each in (x, y)]
    rests = [b.emit("SUB", each, b.binary("MUL", quarter, 4)) for each, quarter in zip((x, y), quarters, strict=True)]
    coarse, fine = (b.cast(b.emit("SUB", *pair), DType.FP32) for pair in (quarters, rests))
    return b.emit("ADD", b.binary("MUL", coarse, 4), fine)


@lowers(Kind.CAST, quantized=False, unsigned=True)
def _cast(b: TosaBuilder, op: Op, x: Value) -> Value:
    dtype = op.output.dtype
    if op.inputs[0].dtype is DType.UINT8:
        return _from_unsigned(b, op, x)
    if x.dtype is DType.BOOL and (dtype.is_float or not b.spec.support_integer()):
        x = b.emit("SELECT", x, b.scalar(1, DType.FP32, x.rank), b.scalar(0, DType.FP32, x.rank))
    elif x.dtype.is_float and dtype.is_integer:  # TOSA rounds, and PyTorch truncates
        x = b.emit("SELECT", b.binary("GREATER", x, 0), b.emit("FLOOR", x), b.emit("CEIL", x))
    elif {x.dtype, dtype} == {DType.FP16, DType.BF16}:
        x = b.cast(x, DType.FP32)
    return _lowest_byte(b, x) if dtype is DType.UINT8 else b.cast(x, dtype)


def _lowest_byte(b: TosaBuilder, x: Value) -> Value:
    """Of whole numbers. A cast of an integer drops the other bits, but one of a float saturates."""
    if x.dtype.is_integer and b.spec.support_integer():
        return b.cast(x, DType.INT8)
    if x.dtype is DType.INT32:
        x = b.emit("SUB", x, b.binary("MUL", b.binary("INTDIV", x, 256), 256))
    x = b.cast(x, DType.FP32)
    wraps = b.emit("FLOOR", b.binary("MUL", b.binary("ADD", x, 128), 1 / 256))
    return b.cast(b.emit("SUB", x, b.binary("MUL", wraps, 256)), DType.INT8)


def _from_unsigned(b: TosaBuilder, op: Op, x: Value) -> Value:
    if b.spec.support_integer():
        return b.cast(b.binary("ADD", b.cast(b.signed(x), DType.INT32), 128), op.output.dtype)
    signed = b.cast(x, DType.FP32)
    unsigned = b.emit("SELECT", b.binary("GREATER_EQUAL", signed, 0), signed, b.binary("ADD", signed, 256))
    return b.cast(unsigned, op.output.dtype)


@lowers(Kind.CLAMP)
def _clamp(b: TosaBuilder, op: Op, x: Value) -> Value:
    bounds = op.attrs["low"], op.attrs["high"]
    if op.output.type.quant:
        bounds = tuple(to_integers(np.array(bounds), op.output.type).tolist())
        if bounds == x.dtype.limits:
            return x
    return b.emit("CLAMP", x, min_val=bounds[0], max_val=bounds[1])


# Quantized tensors.


def convert(b: TosaBuilder, x: Value, source: TensorType, result: TensorType, factor: float = 1.0) -> Value:
    """From one grid to another, multiplied by `factor`."""
    scale = factor * scale_of(source) / scale_of(result)
    if x.dtype is result.dtype and zero_of(source) == zero_of(result) and abs(scale - 1) < 2.0**-x.dtype.bits / 4:
        return x
    if x.dtype is DType.INT8 and scale * 256 > 2**29:  # one table does what would take several stages
        return tabulate(b, x, source, result, lambda reals: reals * factor)
    greatest = 256 if x.dtype is DType.INT8 else 2 ** (x.dtype.bits - 1)
    if x.dtype is DType.INT32 and not is_safe(scale, x.dtype, greatest):
        greatest = math.ceil(2**result.dtype.bits / scale) + 1
        x = b.binary("MINIMUM", b.binary("MAXIMUM", x, -greatest), greatest - 1)
    return b.saturate(x, greatest, scale, result.dtype, (zero_of(source), zero_of(result)))


def to_int32(b: TosaBuilder, x: Value, type: TensorType, multiplier: float = 1) -> Value:
    """To int32 without the zero point. Each reader needs its own, as Vela fuses only a RESCALE that has one."""
    return b.rescale(x, multiplier, DType.INT32, zero_of(type))


def settle(b: TosaBuilder, x: Value, greatest: float | Array, scale: float | Array, result: TensorType) -> Value:
    """From an accumulator whose steps are `scale`, and which holds no more than `greatest` of them on any input."""
    return b.saturate(x, greatest, scale / scale_of(result), result.dtype, (0, zero_of(result)))


@lowers(Kind.REQUANTIZE, quantized=True)
def _requantize(b: TosaBuilder, op: Op, x: Value) -> Value:
    return convert(b, x, op.inputs[0].type, op.output.type)


@lowers(Kind.QUANTIZE, Kind.DEQUANTIZE, quantized=True)
def _reinterpret(b: TosaBuilder, op: Op, x: Value) -> Value:
    source, result = (TensorType(v.shape, v.dtype, v.type.quant or op.attrs["quant"]) for v in (*op.inputs, op.output))
    return convert(b, x, source, result)


@lowers(Kind.CAST, quantized=True, unsigned=True)
def _cast_quantized(b: TosaBuilder, op: Op, x: Value) -> Value:
    source, result = op.inputs[0].type, op.output.type
    if source.quant and result.quant:
        return convert(b, x, source, result)
    if source.quant:
        return (
            _as_bytes(b, x, source) if result.dtype is DType.UINT8 else b.cast(_truncated(b, x, source), result.dtype)
        )
    if source.dtype is DType.UINT8:
        return convert(b, b.signed(x), TensorType(x.shape, DType.INT8, Quant(1.0, -128)), result)
    x = b.cast(x, DType.INT8) if x.dtype is DType.BOOL else x
    return convert(b, x, TensorType(x.shape, x.dtype, Quant(1.0)), result)


def _truncated(b: TosaBuilder, x: Value, source: TensorType) -> Value:
    if scale_of(source) >= 1:
        return to_int32(b, x, source, scale_of(source))
    fine = to_int32(b, x, source, 256 * scale_of(source))  # just under a half towards zero makes rounding truncate
    nudge = b.binary("MAXIMUM", b.binary("MINIMUM", fine, 127), -127)
    return b.rescale(b.emit("SUB", fine, nudge), 1 / 256, DType.INT32)


def _as_bytes(b: TosaBuilder, x: Value, source: TensorType) -> Value:
    """They saturate, so that one step of noise on white does not give black."""
    if x.dtype is not DType.INT8:
        return b.cast(b.binary("MINIMUM", b.binary("MAXIMUM", _truncated(b, x, source), 0), 255), DType.INT8)
    table = whole_part(to_reals(np.arange(-128, 128), source)).clip(0, 255).astype(np.uint8)
    return b.emit("TABLE", x, b.lazy([256], DType.INT8, lambda: table.view(np.int8)))


def tabulate(
    b: TosaBuilder, x: Value, source: TensorType, result: TensorType, function: Callable[[Array], Array]
) -> Value:
    """`function` of the real values, by table."""
    if x.dtype is DType.INT8 and result.dtype is DType.INT8:
        levels = np.arange(-128, 128)
        table = to_integers(function(to_reals(levels, source)), result)
        return x if np.array_equal(table, levels) else b.emit("TABLE", x, b.lazy([256], DType.INT8, lambda: table))
    has_every_level = x.dtype is DType.INT8
    if has_every_level:  # each then falls on an entry
        x = b.rescale(x, 128, DType.INT16, zero_of(source))
        source = TensorType(x.shape, DType.INT16, Quant(scale_of(source) / 128))
    fine = result if result.dtype is DType.INT16 else TensorType(x.shape, DType.INT16, Quant(scale_of(result) / 128))

    def at(levels: Array) -> Array:
        return to_integers(function(to_reals(levels, source)), fine).astype(np.int32)

    def look_up(indices: Value, table: Array) -> Value:
        return b.rescale(b.emit("TABLE", indices, b.lazy([513], DType.INT16, table.copy)), 2.0**-7, DType.INT16)

    coarse = _without_leaps(at(_ENTRIES))
    y = look_up(x, coarse)
    # A root or a logarithm bends most between the entries next to zero, where a quiet signal lies whole. A second
    # table has an entry for each level there, and holds what the first one misses.
    missed = at(_NEAR_ZERO) - np.rint(np.interp(_NEAR_ZERO, _ENTRIES, coarse)).astype(np.int32)
    if not has_every_level and abs(missed).max() > _TOLERATED_STEPS:
        missed[[0, -2, -1]] = 0  # every level outside reads these
        correction = look_up(b.rescale(x, 128, DType.INT16), _without_leaps(missed.clip(*DType.INT16.limits)))
        y = b.rescale(b.emit("ADD", b.rescale(y, 1, DType.INT32), b.rescale(correction, 1, DType.INT32)), 1, y.dtype)
    return convert(b, y, fine, result)


def _without_leaps(table: Array) -> Array:
    """Neighbours must differ by an int16."""
    for index in np.flatnonzero(abs(np.diff(table)) > 32767):
        table[index : index + 2] = table[index : index + 2].clip(-16383, 16383)
    return table


@lowers(TABLE, quantized=True)
def _table(b: TosaBuilder, op: Op, *operands: Value) -> Value:
    index = next(index for index, value in enumerate(op.inputs) if not value.is_constant)
    x, source, function = operands[index], op.inputs[index].type, scalar_function(op)
    assert function
    if op.kind == Kind.AFFINE and op.inputs[1].data.item() > 0 and not op.inputs[2].data.item():
        return convert(b, x, source, op.output.type, op.inputs[1].data.item())
    return tabulate(b, x, source, op.output.type, function)


def _on_one_grid(b: TosaBuilder, op: Op, x: Value, y: Value) -> tuple[Value, Value, float, Sequence[float]]:
    """Both in int32 steps of one size, that size, and what each was multiplied by.

    An Ethos-U55 scales only the finer operand of a sum, and shifts the other left by a fixed count. Vela also fuses
    other pairs of unequal multipliers, and then loses the larger one.
    """
    first, second = (value.type for value in op.inputs)
    fine, coarse = sorted((scale_of(first), scale_of(second)))
    if math.isclose(fine, coarse, rel_tol=2.0**-24):
        return to_int32(b, x, first), to_int32(b, y, second), coarse, (1, 1)
    fixed_gain = 2**19 if x.dtype is y.dtype is DType.INT8 else 2**14
    # Beside a mask's huge steps the other operand would be lost. Shrunk, they still outweigh it.
    longest_step = max(scale_of(op.output.type) / 2, fine / 8) if op.output.type.quant else fine
    step = min(coarse / fixed_gain, longest_step)

    def gain(type: TensorType) -> float:
        return fixed_gain if scale_of(type) == coarse else fine / step

    gains = gain(first), gain(second)
    return to_int32(b, x, first, gains[0]), to_int32(b, y, second, gains[1]), step, gains


@lowers(Kind.ADD, Kind.SUB, Kind.MAXIMUM, Kind.MINIMUM, quantized=True)
def _add(b: TosaBuilder, op: Op, x: Value, y: Value) -> Value:
    x, y, step, gains = _on_one_grid(b, op, x, y)
    greatest = sum(map(operator.mul, gains, (most_steps(value.type) for value in op.inputs)))
    return settle(b, b.emit(_name(op), x, y), greatest, step, op.output.type)


@lowers(Kind.MUL, quantized=True)
def _mul(b: TosaBuilder, op: Op, x: Value, y: Value) -> Value:
    first, second = (value.type for value in op.inputs)
    product = b.binary("MUL", to_int32(b, x, first), to_int32(b, y, second))
    greatest = most_steps(first) * most_steps(second) + 1
    return settle(b, product, greatest, scale_of(first) * scale_of(second), op.output.type)


@lowers(Kind.EQ, Kind.GT, Kind.GE, quantized=True)
def _compare(b: TosaBuilder, op: Op, x: Value, y: Value) -> Value:
    if not any(value.dtype.is_float for value in op.inputs):
        return b.emit(_name(op), *_on_one_grid(b, op, x, y)[:2])
    order = 1 if op.inputs[1].dtype.is_float else -1
    (tensor, _), (mid, number) = (x, y)[::order], op.inputs[::order]
    # In half steps, a number between two levels gets a place of its own.
    steps = float(np.clip(np.nan_to_num(number.data.item() / scale_of(mid.type)), -(2**17), 2**17))
    on_a_level = abs(steps - round(steps)) < (0.5 if op.kind == Kind.EQ else 1e-4)
    level = b.scalar(2 * round(steps) if on_a_level else 2 * math.floor(steps) + 1, DType.INT32, tensor.rank)
    return b.emit(_name(op), *(to_int32(b, tensor, mid.type, 2), level)[::order])
