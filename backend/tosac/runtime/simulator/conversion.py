"""Kernels that change the element type."""

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, register_kernel
from tosac.runtime.simulator.numerics import fitting, require, within
from tosac_schemas.graph import Array, DType, Op

_BLOCK = 1 << 15  # elements; their 64-bit products stay in the cache from one pass to the next


@register_kernel("CAST")
def cast(op: Op) -> KernelFunction:
    dtype = op.output.dtype

    def saturate(x: Array) -> Array:
        rounded = np.rint(x.astype(np.float64))
        require(not np.isnan(rounded).any(), f"NaN has no {dtype} value")
        return np.asarray(rounded.clip(*dtype.limits))

    return saturate if op.inputs[0].dtype.is_float and not dtype.is_float else lambda x: x.astype(dtype.numpy)


def _read_as(array: Array, unsigned: bool) -> Array:
    return array.view(f"u{array.itemsize}") if unsigned else array


@register_kernel("RESCALE")
def rescale(op: Op) -> KernelFunction:
    attrs, dtype = op.attrs, op.output.dtype
    multiplier = within(op.inputs[1].data, 0, 2**31 - 1, "the multiplier").astype(np.int64)
    shift = within(op.inputs[2].data, 2, 62, "the shift").astype(np.int64)
    input_zp = _read_as(op.inputs[3].data, attrs["input_unsigned"]).item()
    output_zp = _read_as(op.inputs[4].data, attrs["output_unsigned"]).item()
    least, greatest = (0, 2**dtype.bits - 1) if attrs["output_unsigned"] else dtype.limits
    half = 1 << shift - 1
    second_round = (shift > 31) << 30 if attrs["rounding_mode"] == "DOUBLE_ROUND" else None
    offset, safe = half - input_zp * multiplier, int(half.min())

    def check_input(x: Array) -> None:
        if -safe <= int(x.min()) - input_zp and int(x.max()) - input_zp < safe:
            return
        for extremes in (x.min(0), x.max(0)):
            for value, limit, amount in zip(extremes.tolist(), half.tolist(), shift.tolist(), strict=True):
                require(-limit <= value - input_zp < limit, f"{value - input_zp} is too large for the shift {amount}")

    def run(x: Array, *_: Array) -> Array:
        rows = _read_as(x, attrs["input_unsigned"]).reshape(-1, len(shift))
        if attrs["scale32"]:
            check_input(rows)
        result, step = np.empty(rows.shape, dtype.numpy), _BLOCK // len(shift) + 1
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            wide = block.astype(np.int64)
            wide *= multiplier
            wide += offset
            if second_round is not None:
                wide += np.where(block >= input_zp, second_round, -second_round)
            wide >>= shift
            if not attrs["scale32"]:
                fitting(fitting(wide, DType.INT32) + output_zp, DType.INT32)
            narrow = wide.astype(np.int32)
            narrow += output_zp
            result[start : start + step] = narrow.clip(least, greatest, out=narrow)
        return result.reshape(x.shape)

    return run
