"""Norms and lengths in int16 operators, whose scales span all that the operand allows and need no calibration."""

import math

import numpy as np

from tosac.ir.grids import peak_of, range_of, scale_of
from tosac.ir.lowering import SPARSE_PEAK, check_rough_eps, lazy
from tosac.ir.primitives import Kind
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.lowering import lowers
from tosac.tflite.plain import as_int32, binary
from tosac.tflite.quantized import arithmetic, convert, exactly, finer, grid_for_sum, in_int16
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType, Op, Quant, TensorType, Value, constant
from tosac_serializer.tflite_format import VALID

_FULL = 32767
_LONGEST_MEAN = 65535  # of int16 values, whose sum has 32 bits
_LONGEST_PIECE = 32767  # a pool's window is held in 16 bits
_MOST_PIECES = 256
_LEAST_PEAK = 8  # in steps. A row's gain is a whole number of eighths.
_BAND = 128  # Each band holds mean squares that are this many times smaller than those of the band before it.
_LONGEST_IN_TWO_BANDS = 4096
_SLACK = 1.05


class _NeedsFloats(Unsupported):
    """Spelled out, a norm would get calibrated ranges, and fail on a row that is quieter than the samples."""

    expandable = False


def _spanning(like: Value, reach: float) -> TensorType:
    return in_int16(like.type, reach / _FULL)


def _over_rows(b: TfliteBuilder, kind: str, x: Value, result: TensorType) -> Value:
    return b.emit(kind, result.with_shape((x.shape[0], 1)), x, b.ints([1]), keep_dims=True)


def _inverse_root(b: TfliteBuilder, squares: Value, least: int) -> Value:
    """1 / sqrt(squares), which count as no fewer than `least` steps."""
    floor = least * scale_of(squares.type)
    result = _spanning(squares, 1 / math.sqrt(floor))
    if b.micro:
        return b.emit("RSQRT", result, binary(b, "MAXIMUM", squares, floor))
    # LiteRT's kernel interpolates, far too coarsely near zero. Scales cancel out, so norms share this table.
    table = lazy(result.with_shape([32768]), lambda: np.rint(_FULL * np.sqrt(least / np.arange(32768).clip(least))))
    return b.emit("GATHER", result, table, as_int32(b, squares))


# Rows of int8 values. Their squares in int16 add less error than the operand's own rounding.


def _by_rounded_squares(b: TfliteBuilder, x: Value, reach: float, centered: bool, eps: float) -> tuple[Value, Value]:
    """The deviations, which are within `reach`, and each row's factor."""
    if centered:
        x = arithmetic(b, "SUB", _spanning(x, reach), x, _over_rows(b, "MEAN", x, x.type))
    squares = arithmetic(b, "MUL", _spanning(x, reach**2), x, x)
    top = reach**2 / (4 if centered else 1) + eps
    mean = _over_rows(b, "MEAN", squares, _spanning(x, top))
    if eps > scale_of(squares.type) / 8:
        mean = arithmetic(b, "ADD", mean.type, mean, exactly(eps, x))
    return x, _inverse_root(b, mean, 1)


# Any rows. Each is lifted until its peak fills int16, and a matrix product then sums its squares without rounding.


def _pieces_of(count: int) -> int:
    """The fewest equal pieces of a row that the kernels take."""
    for pieces in range(1, _MOST_PIECES + 1):
        if count % pieces == 0 and count // pieces <= _LONGEST_PIECE:
            return pieces
    raise _NeedsFloats(f"a norm over {count} values does not divide into pieces that TFLite's integer kernels can sum")


def _in_pieces(b: TfliteBuilder, x: Value) -> Value:
    return b.reshape(x, (x.shape[0] * _pieces_of(x.shape[1]), -1))


def _means(b: TfliteBuilder, x: Value) -> Value:
    if x.shape[1] > _LONGEST_MEAN:
        x = b.reshape(_means(b, _in_pieces(b, x)), (x.shape[0], -1))
    return _over_rows(b, "MEAN", x, x.type)


def _maxima(b: TfliteBuilder, x: Value) -> Value:
    """By a pool, because TFLite Micro has no REDUCE_MAX of int16."""
    if x.shape[1] > _LONGEST_PIECE:
        x = b.reshape(_maxima(b, _in_pieces(b, x)), (x.shape[0], -1))
    rows, count = x.shape
    window = {"filter_height": 1, "filter_width": count, "stride_h": 1, "stride_w": 1}
    image = b.reshape(x, (1, rows, count, 1))
    pooled = b.emit("MAX_POOL_2D", x.type.with_shape((1, rows, 1, 1)), image, padding=VALID, **window)
    return b.reshape(pooled, (rows, 1))


def _around_zero(b: TfliteBuilder, x: Value, centered: bool) -> tuple[Value, Value]:
    """The rows and their peaks. Less the middle of its range, a row still fits its scale, so nothing is rounded."""
    highest = _maxima(b, x)
    minus_lowest = _maxima(b, arithmetic(b, "MUL", x.type, x, exactly(-1, x)))
    if not centered:
        return x, binary(b, "MAXIMUM", highest, minus_lowest)
    halves = [arithmetic(b, "MUL", each.type, each, exactly(0.5, x)) for each in (highest, minus_lowest)]
    middle = arithmetic(b, "SUB", highest.type, *halves)
    return arithmetic(b, "SUB", x.type, x, middle), arithmetic(b, "ADD", highest.type, *halves)


def _gains(b: TfliteBuilder, peaks: Value, eps: float) -> Value:
    """What brings each peak to just under 1. It also keeps `eps` from outgrowing the squares."""
    step = scale_of(peaks.type)
    least = min(max(math.ceil(4 * math.sqrt(eps) / step), _LEAST_PEAK), _FULL)
    divisors = binary(b, "MAXIMUM", as_int32(b, peaks, 2), least)  # A peak may have been rounded down.
    quotients = binary(b, "DIV", b.scalar(_FULL * least, divisors), divisors)
    return b.emit("CAST", _spanning(peaks, 1 / (least * step)), quotients)


def _mean_squares(b: TfliteBuilder, x: Value, top: float, is_first_band: bool) -> Value:
    """Of each row. They saturate at `top`."""
    rows, count = x.shape
    vectors = b.reshape(_in_pieces(b, x), (rows * _pieces_of(count), 1, -1))
    # In a later band one piece may hold all of a row's energy, and must not saturate before the row does.
    terms = vectors.shape[2] if is_first_band else count
    sums = _spanning(x, top * terms).with_shape((vectors.shape[0], 1, 1))
    totals = b.reshape(b.emit("BATCH_MATMUL", sums, vectors, vectors, adj_y=True), (rows, -1))
    if totals.shape[1] > 1:
        totals = _over_rows(b, "MEAN" if is_first_band else "SUM", totals, sums)
    return arithmetic(b, "MUL", _spanning(totals, top), totals, exactly(1 / terms, x))


def _inverse_rms(b: TfliteBuilder, x: Value, top: float, eps_root: Value | None) -> Value:
    """Of rows whose peak is near 1, and whose mean square m is at most `top`. A sparse row's is far less.

    So m is taken in bands that meet at a bound: 1 / m = 1 / max(m, bound) * bound / min(m, bound).
    """
    count = x.shape[1]
    greatest = 3 * math.sqrt(count)  # as for one value among zeros, which the lift has left short of 1

    def in_band(top: float, is_first: bool) -> Value:
        squares = _mean_squares(b, x, top, is_first)
        if eps_root is not None:
            root = convert(b, eps_root, _spanning(eps_root, math.sqrt(top)))
            squares = arithmetic(b, "ADD", squares.type, squares, arithmetic(b, "MUL", squares.type, root, root))
        return _inverse_root(b, squares, 32768 // _BAND)

    inverse = in_band(top, True)
    for _ in range(1 if count <= _LONGEST_IN_TWO_BANDS else 2):
        top /= _BAND
        factor = in_band(top, False)
        reach = math.sqrt(top) * peak_of(factor.type)
        factor = arithmetic(b, "MUL", _spanning(factor, reach), factor, exactly(math.sqrt(top), factor))
        inverse = arithmetic(
            b, "MUL", _spanning(inverse, min(peak_of(inverse.type) * reach, greatest)), inverse, factor
        )
    return inverse


def _by_lifted_rows(b: TfliteBuilder, x: Value, centered: bool, eps: float) -> tuple[Value, Value]:
    """The deviations, each row's times a gain of its own, and each row's factor."""
    x, peaks = _around_zero(b, x, centered)
    gains = _gains(b, peaks, eps)
    lifted = arithmetic(b, "MUL", _spanning(x, 2 if centered else 1), x, gains)
    if centered:
        lifted = arithmetic(b, "SUB", lifted.type, lifted, _means(b, lifted))
    greatest_root = math.sqrt(eps) * peak_of(gains.type)
    eps_root = None
    if greatest_root * math.sqrt(x.shape[1]) > 1e-3:
        eps_root = arithmetic(b, "MUL", _spanning(gains, greatest_root), gains, exactly(math.sqrt(eps), gains))
    return lifted, _inverse_rms(b, lifted, _SLACK + greatest_root**2, eps_root)


def _as_int16(b: TfliteBuilder, x: Value) -> Value:
    return convert(b, x, finer(x.type)) if x.dtype is DType.INT8 else x


def _deviations_and_factors(
    b: TfliteBuilder, rows: Value, source: TensorType, peak: float, centered: bool, eps: float
) -> tuple[Value, Value]:
    """Of int16 rows that hold the values of `source`. Their product is the norm, which stays within `peak`."""
    assert source.quant
    if source.dtype is DType.INT8 and peak <= SPARSE_PEAK and rows.shape[1] <= _LONGEST_MEAN:
        low, high = range_of(source.quant, source.dtype)
        reach = high - low if centered else max(-low, high)
        return _by_rounded_squares(b, rows, reach, centered, eps)
    return _by_lifted_rows(b, rows, centered, eps)


@lowers(Kind.NORMALIZE, quantized=True)
def _normalize(b: TfliteBuilder, op: Op, x: Value) -> Value:
    check_rough_eps(op)
    result = op.output.type
    gains = np.array(op.attrs.get("gains", (1,)))
    rows = _as_int16(b, b.reshape(x, (-1, x.shape[-1])))
    source = x.type
    if gains.max() > 1:
        factors = constant(gains[None] * 256, DType.INT16, Quant(1 / 256))
        rows = arithmetic(b, "MUL", _spanning(rows, peak_of(x.type) * int(gains.max())), rows, factors)
        source = rows.type
    terms = _deviations_and_factors(b, rows, source, peak_of(result), op.attrs["center"], op.attrs["eps"])
    product = arithmetic(b, "MUL", finer(result) if result.dtype is DType.INT8 else result, *terms)
    return b.reshape(convert(b, product, result), x.shape)


# Roots of sums of squares. A row's length is its product with its own direction, so no square needs a range.


def _lengths(b: TfliteBuilder, op: Op, x: Value) -> Value:
    """Of the rows of a matrix."""
    root_of_eps = math.sqrt(op.attrs["eps"])
    require(root_of_eps < peak_of(x.type), "its epsilon dwarfs its operands")
    rows = _as_int16(b, x)
    if root_of_eps > scale_of(x.type) / 2:
        rows = b.pad(rows, [(0, 0), (0, 1)], root_of_eps)
    peak = math.sqrt(rows.shape[1])
    terms = _deviations_and_factors(b, rows, x.type, peak, centered=False, eps=0.0)
    directions = arithmetic(b, "MUL", _spanning(rows, _SLACK * peak), *terms)

    result = op.output.type
    wide = finer(result) if result.dtype is DType.INT8 else result
    factor = op.attrs["gain"] / peak
    shape = (rows.shape[0] * _pieces_of(rows.shape[1]), 1, -1)
    sums = grid_for_sum(in_int16(wide, scale_of(wide) / factor), peak_of(rows.type) * rows.shape[1])
    vectors = (b.reshape(each, shape) for each in (rows, directions))
    totals = b.emit("BATCH_MATMUL", sums.with_shape((shape[0], 1, 1)), *vectors, adj_y=True)
    totals = b.reshape(totals, (rows.shape[0], -1))
    if totals.shape[1] > 1:
        totals = _over_rows(b, "SUM", totals, sums)
    lengths = arithmetic(b, "MUL", wide, totals, exactly(factor, totals))
    return b.reshape(convert(b, lengths, result), result.shape)


@lowers(Kind.LENGTH, quantized=True)
def _length(b: TfliteBuilder, op: Op, x: Value) -> Value:
    return _lengths(b, op, b.reshape(x, (-1, x.shape[-1])))


@lowers(Kind.MAGNITUDE, quantized=True)
def _magnitude(b: TfliteBuilder, op: Op, *parts: Value) -> Value:
    require(all(x.shape == op.output.shape for x in parts), "its parts differ in shape")
    shared = parts[0].type
    if any(x.type != shared for x in parts):
        shared = _spanning(parts[0], max(peak_of(x.type) for x in parts))
    columns = [b.reshape(convert(b, x, shared), (-1, 1)) for x in parts]
    return _lengths(b, op, b.concat(columns, 1))
