"""Kernels that move elements without changing them."""

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, register_kernel
from tosac.runtime.simulator.numerics import padded, require, within
from tosac_schemas.graph import Array, Op

register_kernel("CONCAT")(lambda op: lambda *parts: np.concatenate(parts, op.attrs["axis"]))
register_kernel("PAD")(lambda op: lambda x, fill: padded(x, op.attrs["padding"], fill[0]))
register_kernel("RESHAPE")(lambda op: lambda x: x.reshape(op.attrs["shape"]))
register_kernel("REVERSE")(lambda op: lambda x: np.flip(x, op.attrs["axis"]))
register_kernel("TILE")(lambda op: lambda x: np.tile(x, op.attrs["multiples"]))
register_kernel("TRANSPOSE")(lambda op: lambda x: x.transpose(op.attrs["perms"]))
register_kernel("GATHER")(lambda op: lambda values, indices: values[_rows(values, indices)])


def _rows(values: Array, indices: Array) -> tuple[Array, Array]:
    return np.arange(len(values))[:, None], within(indices, 0, values.shape[1] - 1, "the index")


@register_kernel("SLICE")
def slice_(op: Op) -> KernelFunction:
    index = tuple(slice(start, start + size) for start, size in zip(op.attrs["start"], op.attrs["size"], strict=True))
    return lambda x: x[index]


@register_kernel("SCATTER")
def scatter(op: Op) -> KernelFunction:
    def run(values: Array, indices: Array, updates: Array) -> Array:
        require(np.diff(np.sort(indices)).all(), "an index is repeated")
        result = values.copy()
        result[_rows(values, indices)] = updates
        return result

    return run
