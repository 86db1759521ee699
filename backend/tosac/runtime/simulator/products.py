"""Kernels made of dot products: convolutions and MATMUL.

Integers go through floating-point BLAS, which is exact as long as every partial sum fits the significand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, register_kernel
from tosac.runtime.simulator.numerics import fitting, once_if_constant, padded
from tosac_schemas.graph import Array, Op, Shape, Value

_FLOAT32_EXACT = 2**24


class _WeightMatrix(NamedTuple):
    matrix: Array  # [..., terms, outputs], less the zero point, in a float type that makes integer sums exact
    bound: float  # no partial sum is larger, in whatever order the terms are added


def _centred(array: Array, zero_point: Value, dtype: Any) -> Array:
    offset = zero_point.data.item()
    return np.subtract(array, offset, dtype=dtype) if offset else array.astype(dtype, copy=False)


def _weights(op: Op, as_matrix: Callable[[Array], Array]) -> Callable[[Array], _WeightMatrix]:
    input, weight, *_, input_zp, weight_zp = op.inputs

    def prepare(array: Array) -> _WeightMatrix:
        matrix = _centred(as_matrix(array), weight_zp, np.float32)
        if input.dtype.is_float:
            return _WeightMatrix(matrix, 0)
        below, above = (abs(limit - input_zp.data.item()) for limit in input.dtype.limits)
        magnitude, total = np.abs(matrix).sum(-2, np.float64), matrix.sum(-2, np.float64)
        # The worst input meets each weight with whichever of its two extremes pushes the sum the same way.
        bound = float((magnitude * (above + below) + np.abs(total) * abs(above - below)).max()) / 2
        return _WeightMatrix(matrix if bound <= _FLOAT32_EXACT else matrix.astype(np.float64), bound)

    return once_if_constant(weight, prepare)


def _product(op: Op, rows: Array, weights: _WeightMatrix) -> Array:
    dtype = op.output.dtype
    if not dtype.is_float and weights.bound > dtype.limits[1]:
        for column in np.moveaxis(weights.matrix, -1, 0):  # even an overflow that later terms undo counts
            fitting((rows * column[..., None, :]).cumsum(-1), dtype)
    return np.asarray(rows @ weights.matrix)


def _add_bias(op: Op, sums: Array, bias: Array, weights: _WeightMatrix) -> Array:
    dtype, sums = op.output.dtype, sums.reshape(op.output.shape)
    if dtype.is_float:
        return np.asarray(np.add(sums, bias.astype(np.float32), out=sums))
    if weights.bound + max(int(bias.max()), -int(bias.min())) > dtype.limits[1]:
        return fitting(fitting(sums, dtype).astype(np.int64) + bias, dtype)
    result = sums.astype(dtype.numpy)
    result += bias
    return result


def _patches(op: Op, x: Array, kernel: Shape, weights: _WeightMatrix) -> Array:
    """What the kernel sees, as a view with the axes [batch, *positions, *kernel, channels]."""
    image = padded(_centred(x, op.inputs[3], weights.matrix.dtype), (0, 0, *op.attrs["pad"], 0, 0), 0)
    batch, *spatial, channel = image.strides
    steps = np.multiply(spatial * 2, (*op.attrs["stride"], *op.attrs["dilation"]))
    shape = (*op.output.shape[:-1], *kernel, image.shape[-1])
    return np.lib.stride_tricks.as_strided(image, shape, (batch, *steps, channel), writeable=False)


@register_kernel("MATMUL")
def matmul(op: Op) -> KernelFunction:
    prepare = _weights(op, lambda b: b)

    def run(a: Array, b: Array, *_: Array) -> Array:
        weights = prepare(b)
        return _product(op, np.ascontiguousarray(_centred(a, op.inputs[2], weights.matrix.dtype)), weights)

    return run


@register_kernel("CONV2D")
@register_kernel("CONV3D")
def conv(op: Op) -> KernelFunction:
    prepare = _weights(op, lambda weight: weight.reshape(len(weight), -1).T)

    def run(x: Array, weight: Array, bias: Array, *_: Array) -> Array:
        weights = prepare(weight)
        rows = np.ascontiguousarray(_patches(op, x, weight.shape[1:-1], weights)).reshape(-1, len(weights.matrix))
        return _add_bias(op, _product(op, rows, weights), bias, weights)

    return run


@register_kernel("DEPTHWISE_CONV2D")
def depthwise_conv2d(op: Op) -> KernelFunction:
    height, width, _, multiplier = op.inputs[1].shape
    prepare = _weights(op, lambda weight: np.ascontiguousarray(weight).reshape(height * width, -1))

    def run(x: Array, weight: Array, bias: Array, *_: Array) -> Array:
        weights = prepare(weight)
        patches = _patches(op, x.repeat(multiplier, -1) if multiplier > 1 else x, (height, width), weights)
        sums = np.einsum("nyxijc,ijc->nyxc", patches, weights.matrix.reshape(height, width, -1))
        return _add_bias(op, sums, bias, weights)

    return run


@register_kernel("TRANSPOSE_CONV2D")
def transpose_conv2d(op: Op) -> KernelFunction:
    batch, height, width, depth = op.inputs[0].shape
    channels, kernel_y, kernel_x, _ = op.inputs[1].shape
    (stride_y, stride_x), out_pad = op.attrs["stride"], op.attrs["out_pad"]
    span_y, span_x = (height - 1) * stride_y + 1, (width - 1) * stride_x + 1
    grow = (0, 0, *(max(pad, 0) for pad in out_pad), 0, 0)
    top, left = max(-out_pad[0], 0), max(-out_pad[2], 0)
    prepare = _weights(op, lambda weight: weight.reshape(channels, -1).T)

    def run(x: Array, weight: Array, bias: Array, *_: Array) -> Array:
        weights = prepare(weight)
        rows = _centred(x, op.inputs[3], weights.matrix.dtype).reshape(-1, depth)
        sums = np.zeros((batch, span_y + kernel_y - 1, span_x + kernel_x - 1, channels), rows.dtype)
        for (i, j), tap in zip(
            np.ndindex(kernel_y, kernel_x), weights.matrix.reshape(-1, depth, channels), strict=True
        ):
            sums[:, i : i + span_y : stride_y, j : j + span_x : stride_x] += (rows @ tap).reshape(*x.shape[:3], -1)
        cropped = padded(sums, grow, 0)[:, top : top + op.output.shape[1], left : left + op.output.shape[2]]
        return _add_bias(op, cropped, bias, weights)

    return run
