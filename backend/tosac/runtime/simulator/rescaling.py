"""The kernel for RESCALE, which takes the cheapest of three ways that are all exact."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, register_kernel
from tosac.runtime.simulator.numerics import extremes, fitting, require, row_length, within
from tosac_schemas.graph import Array, DType, Op

_BLOCK = 1 << 15  # elements; their 64-bit products stay in the cache from one pass to the next
_FLOAT64_BITS = 53

# From rows of whole pixels to their results, which have the output type's bits in their lowest bits.
_Way = Callable[[Array], Array]


def _read_as(array: Array, unsigned: bool) -> Array:
    return array.view(f"u{array.itemsize}") if unsigned else array


@dataclass(frozen=True, slots=True)
class _Scaling:
    multiplier: Array
    shift: Array
    input_zp: int
    output_zp: int
    least: int
    greatest: int
    scale32: bool
    rounds_twice: bool
    row: int  # elements, a multiple of the channels

    def along_row(self, per_channel: Array) -> Array:
        if len(per_channel) == 1:
            return per_channel.reshape(())
        return np.tile(per_channel, self.row // len(per_channel))


def _scaling(op: Op) -> _Scaling:
    attrs = op.attrs
    multiplier = within(op.inputs[1].data, 0, 2**31 - 1, "the multiplier").astype(np.int64)
    shift = within(op.inputs[2].data, 2, 62, "the shift").astype(np.int64)
    least, greatest = (0, 2**op.output.dtype.bits - 1) if attrs["output_unsigned"] else op.output.dtype.limits
    return _Scaling(
        multiplier=multiplier,
        shift=shift,
        input_zp=_read_as(op.inputs[3].data, attrs["input_unsigned"]).item(),
        output_zp=_read_as(op.inputs[4].data, attrs["output_unsigned"]).item(),
        least=least,
        greatest=greatest,
        scale32=attrs["scale32"],
        rounds_twice=attrs["rounding_mode"] == "DOUBLE_ROUND" and bool((shift > 31).any()),
        row=row_length(op.output.type.size, len(shift)),
    )


def _by_whole_number(op: Op, scaling: _Scaling) -> _Way | None:
    """Widening for an addition often multiplies by a whole number, which leaves nothing to round or to saturate."""
    if op.output.dtype is not DType.INT32 or scaling.output_zp or scaling.least == 0:
        return None
    whole = scaling.multiplier >> scaling.shift
    if (whole << scaling.shift != scaling.multiplier).any():
        return None
    factor = scaling.along_row(whole.astype(np.int32))
    input_zp = np.int32(scaling.input_zp)

    def run(rows: Array) -> Array:
        result = rows.astype(np.int32)
        if input_zp:
            result -= input_zp
        result *= factor
        return result

    return run


def _in_float64(op: Op, scaling: _Scaling) -> _Way | None:
    """Every value is a multiple of 2^-shift, so float64 rounds only those of 2^(53 - shift) or more.

    That is harmless where they all saturate. Results count up from the least, so that truncation rounds down.
    """
    span = scaling.greatest - scaling.least
    gain = np.ldexp(scaling.multiplier.astype(np.float64), -scaling.shift.astype(np.int32))
    offset = scaling.output_zp - scaling.least + 0.5 - scaling.input_zp * gain
    if (np.abs(offset) + span + 2 > 2.0 ** (_FLOAT64_BITS - scaling.shift)).any():
        return None
    if op.output.dtype is DType.INT32:
        return None
    gain = scaling.along_row(gain)
    offset = scaling.along_row(offset if scaling.input_zp else offset[:1])
    limits = np.int32(0), np.int32(span)
    least = np.array(scaling.least, op.output.dtype.numpy)

    def run(rows: Array) -> Array:
        real = rows.astype(np.float64)
        real *= gain
        real += offset
        whole = real.astype(np.int32)
        result: Array = whole.clip(*limits, out=whole).astype(least.dtype)
        result += least
        return result

    return run


def _in_int64(op: Op, scaling: _Scaling) -> _Way:
    multiplier = scaling.along_row(scaling.multiplier)
    shift = scaling.along_row(scaling.shift)
    offset = (1 << shift - 1) - scaling.input_zp * multiplier
    limits = np.int32(scaling.least), np.int32(min(scaling.greatest, DType.INT32.limits[1]))
    saturates = (scaling.least, scaling.greatest) != DType.INT32.limits

    def run(rows: Array) -> Array:
        wide = rows.astype(np.int64)
        wide *= multiplier
        wide += offset
        if scaling.rounds_twice:
            second_round = (shift > 31) << 30
            wide += np.where(rows >= scaling.input_zp, second_round, -second_round)
        wide >>= shift
        if not scaling.scale32:
            fitting(fitting(wide, DType.INT32) + scaling.output_zp, DType.INT32)
        narrow = wide.astype(np.int32)
        if scaling.output_zp:
            narrow += scaling.output_zp
        if saturates:
            narrow.clip(*limits, out=narrow)
        return narrow

    return run


def _cheapest_way(op: Op, scaling: _Scaling) -> _Way:
    """The first two rely on the check of the input, after which no result is beyond 2^30."""
    if not scaling.scale32 or scaling.rounds_twice:
        return _in_int64(op, scaling)
    return _by_whole_number(op, scaling) or _in_float64(op, scaling) or _in_int64(op, scaling)


@register_kernel("RESCALE")
def rescale(op: Op) -> KernelFunction:
    scaling = _scaling(op)
    way = _cheapest_way(op, scaling)
    dtype = op.output.dtype.numpy
    step = _BLOCK // scaling.row + 1
    safe = 1 << int(scaling.shift.min()) - 1
    needs_check = scaling.scale32 and 2 ** op.inputs[0].dtype.bits > safe

    def check_input(rows: Array) -> None:
        least, greatest = extremes(rows)
        if -safe <= least - scaling.input_zp and greatest - scaling.input_zp < safe:
            return
        pixels = rows.reshape(-1, len(scaling.shift))
        for values in (pixels.min(0), pixels.max(0)):
            for value, shift in zip(values.tolist(), scaling.shift.tolist(), strict=True):
                centred = value - scaling.input_zp
                require(-(1 << shift - 1) <= centred < 1 << shift - 1, f"{centred} is too large for the shift {shift}")

    def run(x: Array, *_: Array) -> Array:
        rows = _read_as(x, op.attrs["input_unsigned"]).reshape(-1, scaling.row)
        if needs_check:
            check_input(rows)
        if len(rows) <= step:
            return way(rows).astype(dtype, copy=False).reshape(x.shape)
        result = np.empty(rows.shape, dtype)
        for start in range(0, len(rows), step):
            result[start : start + step] = way(rows[start : start + step])
        return result.reshape(x.shape)

    return run
