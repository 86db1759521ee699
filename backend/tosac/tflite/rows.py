"""Softmax, attention and normalization. Squares and small probabilities need more than eight bits, so they get 16."""

import math

import numpy as np

from tosac.ir.grids import peak_of, range_of, scale_of
from tosac.ir.lowering import check_sum_fits, first_of, lazy
from tosac.ir.primitives import Kind
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.kernels import FINE_SOFTMAX
from tosac.tflite.lowering import lowers
from tosac.tflite.plain import as_int32, binary
from tosac.tflite.quantized import arithmetic, convert, exactly, exponential, grid_for_sum
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType, Op, Quant, TensorType, Value, constant

# The int8 kernel's sum has 12 whole bits. The int16 one gives no value less than exp(-10), which adds up.
_LONGEST_SOFTMAX = {DType.INT8: 4095, DType.INT16: 256}
_LONGEST_INT8_RESULT = 511  # a longer row that is nearly flat aborts the kernel
_LEAST_PEAK = 1 / 16  # If no probability of a long row can reach this, every row is nearly flat.
_LONGEST_INT16_NORM = 2048  # one square can be as large as this many times their mean
_SPARSE_PEAK = 10  # in standard deviations, which only a row that is mostly flat can reach
_COARSE_STEPS = 64
_SLACK = 1.1
SHORT_ROW = 64  # up to here, steps of 1/256 resolve an average probability well enough


def _int16(like: TensorType, step: float) -> TensorType:
    return TensorType(like.shape, DType.INT16, Quant(float(np.float32(step))))


def _finer(type: TensorType) -> TensorType:
    """The int16 grid that holds every value of an int8 one, and the difference of any two."""
    return _int16(type, scale_of(type) / 128)


def _check_length(x: Value, longest: int) -> None:
    require(x.shape[-1] <= longest, f"an {x.dtype} SOFTMAX takes up to {longest} values, not {x.shape[-1]}")


def _fine_softmax(b: TfliteBuilder, x: Value) -> Value:
    """From int8 to int16."""
    return exponential(b, "SOFTMAX", TensorType(x.shape, DType.INT16, FINE_SOFTMAX), x, beta=1.0)


def _long_int8_softmax(b: TfliteBuilder, op: Op, x: Value) -> Value:
    can_stand_out = scale_of(x.type) * 255 > math.log(x.shape[-1] * _LEAST_PEAK)
    reason = f"the {x.shape[-1]} values of a row are so alike that int8 cannot hold their softmax"
    require(can_stand_out and not op.attrs.get("has_flat_rows"), reason)
    return exponential(b, "SOFTMAX", op.output.type, x, beta=1.0)


@lowers(Kind.SOFTMAX)
def _softmax(b: TfliteBuilder, op: Op, x: Value) -> Value:
    rows, result = x if x.rank <= 4 else b.reshape(x, (-1, x.shape[-1])), op.output.type
    if not result.quant:
        return b.reshape(b.emit("SOFTMAX", rows.type, rows, beta=1.0), x.shape)
    _check_length(x, _LONGEST_SOFTMAX[x.dtype])
    if x.shape[-1] <= _LONGEST_INT8_RESULT:
        y = exponential(b, "SOFTMAX", result, rows, beta=1.0)
    else:
        y = first_of(lambda: _fine_softmax(b, rows), lambda: _long_int8_softmax(b, op, rows))
    return b.reshape(convert(b, y, result), x.shape)


@lowers(Kind.ATTEND, quantized=True)
def _attend(b: TfliteBuilder, op: Op, scores: Value, values: Value) -> Value:
    require(scores.dtype is DType.INT8 and scores.shape[-1] > SHORT_ROW, "a softmax and a matrix product do as well")
    _check_length(scores, _LONGEST_SOFTMAX[DType.INT8])
    # The product takes no zero point, and LiteRT does not requantize one away within int16.
    halves = binary(b, "DIV", as_int32(b, _fine_softmax(b, scores), 32768), 2)
    weights = b.emit("CAST", _int16(scores.type, 1 / 32768), halves)
    sums = grid_for_sum(_finer(op.output.type), peak_of(values.type))  # The weights add up to one.
    product = b.emit("BATCH_MATMUL", sums, weights, convert(b, values, _finer(values.type)))
    return convert(b, product, op.output.type)


def _spanning(like: Value, reach: float) -> TensorType:
    return _int16(like.type, reach / 32767)


def _mean(b: TfliteBuilder, x: Value, result: TensorType) -> Value:
    return b.emit("MEAN", result.with_shape((x.shape[0], 1)), x, b.ints([1]), keep_dims=True)


def _mean_square(b: TfliteBuilder, x: Value, reach: float, top: float) -> Value:
    """Of each row. It saturates at `top`, and |x| at `reach`."""
    return _mean(b, arithmetic(b, "MUL", _spanning(x, reach**2), x, x), _spanning(x, top))


def _inverse_rms(b: TfliteBuilder, x: Value, reach: float, top: float, eps: Value | None, least: int) -> Value:
    """1 / sqrt(mean(x * x) + eps) for each row. |x| is within `reach`, and the sum from `least` steps up to `top`."""
    return _inverse_root(b, _mean_square(b, x, reach, top), eps, least)


def _inverse_root(b: TfliteBuilder, squares: Value, eps: Value | None, least: int) -> Value:
    if eps is not None:
        squares = arithmetic(b, "ADD", squares.type, squares, eps)
    floor = least * scale_of(squares.type)
    result = _spanning(squares, 1 / math.sqrt(floor))
    if b.micro:
        return b.emit("RSQRT", result, binary(b, "MAXIMUM", squares, floor))
    # LiteRT's kernel interpolates, far too coarsely near zero. Scales cancel out, so norms share this table.
    table = lazy(result.with_shape([32768]), lambda: np.rint(32767 * np.sqrt(least / np.arange(32768).clip(least))))
    return b.emit("GATHER", result, table, as_int32(b, squares))


def _least_trusted_steps(count: int) -> int:
    """Of the mean square of a row that was brought near 1. Fewer would let quieter rows reach their full size.

    But under a quarter of `count` most squares have rounded to zero, and under 16 every row's gain is coarse.
    Each of the three costs LiteRT a table.
    """
    return 16 if count <= 64 else 64 if count <= 256 else 256


def _normalize_sparse(b: TfliteBuilder, d: Value, reach: float, top: float, eps: float, result: TensorType) -> Value:
    """A few large values among zeros have a mean square far below one step of a grid that reaches `top`.

    So the mean m is taken on two grids that meet at a bound: 1 / m = 1 / max(m, bound) * bound / min(m, bound).
    """
    squares, bound = arithmetic(b, "MUL", _spanning(d, reach**2), d, d), top * _COARSE_STEPS / 32767
    large, small = (_mean(b, squares, _spanning(d, end)) for end in (top, bound))
    # Those squares lose the operand's first step, and finer ones lose its peaks, so each mean can only be too low.
    small = b.elementwise("MAXIMUM", small.type, small, _mean_square(b, d, reach / 16, bound))
    coarse, fine = (
        _inverse_root(b, mean, exactly(eps, d) if eps > scale_of(mean.type) / 8 else None, least)
        for mean, least in ((large, _COARSE_STEPS), (small, 1))
    )
    # The second factor is at least 1, so what saturates after the first would do so anyway.
    part = arithmetic(b, "MUL", _finer(result), d, coarse)
    factor = arithmetic(b, "MUL", _int16(fine.type, scale_of(fine.type) * bound**0.5), fine, exactly(bound**0.5, fine))
    return arithmetic(b, "MUL", _finer(result), part, factor)


@lowers(Kind.NORMALIZE, quantized=True)
def _normalize(b: TfliteBuilder, op: Op, x: Value) -> Value:
    """The inner grids span all that the operand's grid allows, so they need no calibration."""
    assert x.type.quant
    (low, high), count, result = range_of(x.type.quant, x.dtype), x.shape[-1], op.output.type
    centered, eps, gains = op.attrs["center"], op.attrs["eps"], np.array(op.attrs.get("gains", (1,)))
    reach = (high - low if centered else max(-low, high)) * int(gains.max())
    if x.dtype is DType.INT16 and count > _LONGEST_INT16_NORM:
        raise Unsupported(f"the squares of {count} int16 values need a calibrated range")
    rows = b.reshape(x, (-1, count))
    d = convert(b, rows, _finer(x.type)) if x.dtype is DType.INT8 else rows
    check_sum_fits(count, d.type)
    if gains.max() > 1:
        d = arithmetic(b, "MUL", _spanning(d, reach), d, constant(gains[None] * 256, DType.INT16, Quant(1 / 256)))
    if centered:
        d = arithmetic(b, "SUB", _spanning(d, reach), d, _mean(b, d, d.type))

    step = reach**2 / 32767  # of the squares
    if x.dtype is DType.INT8 and gains.max() == 1:  # which then add less error than the operand's own rounding
        top = reach**2 / (4 if centered else 1) + eps
        is_sparse = result.dtype is DType.INT8 and peak_of(result) > _SPARSE_PEAK
        if is_sparse and eps < top * _COARSE_STEPS / 32767:
            return b.reshape(convert(b, _normalize_sparse(b, d, reach, top, eps, result), result), x.shape)
        inverse = _inverse_rms(b, d, reach, top, exactly(eps, d) if eps > step / 8 else None, 1)
    else:  # a first estimate, never too large, brings each row near 1, and a second is exact
        rough = _inverse_rms(b, d, reach, reach**2 + eps + step, exactly(eps + step, d), 1)
        reach = _SLACK * math.sqrt(count)
        d = arithmetic(b, "MUL", _spanning(d, reach), d, rough)
        scaled_eps = None
        if eps > step / 32767:
            once = arithmetic(b, "MUL", _int16(rough.type, scale_of(rough.type) * eps), rough, exactly(eps, rough))
            scaled_eps = arithmetic(b, "MUL", _spanning(rough, _SLACK), once, rough)
        inverse = _inverse_rms(b, d, reach, _SLACK, scaled_eps, _least_trusted_steps(count))
    product = arithmetic(b, "MUL", _finer(result) if result.dtype is DType.INT8 else result, d, inverse)
    return b.reshape(convert(b, product, result), x.shape)
