"""The kernel for CAST."""

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, register_kernel
from tosac.runtime.simulator.numerics import require
from tosac_schemas.graph import Array, Op


@register_kernel("CAST")
def cast(op: Op) -> KernelFunction:
    dtype = op.output.dtype

    def saturate(x: Array) -> Array:
        rounded = np.rint(x.astype(np.float64))
        require(not np.isnan(rounded).any(), f"NaN has no {dtype} value")
        return np.asarray(rounded.clip(*dtype.limits))

    return saturate if op.inputs[0].dtype.is_float and not dtype.is_float else lambda x: x.astype(dtype.numpy)
