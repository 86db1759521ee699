"""Kernels made of dot products: convolutions and MATMUL.

Integers go through floating-point BLAS, which is exact as long as every partial sum fits the significand.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, register_kernel
from tosac.runtime.simulator.numerics import extremes, fitting, once_if_constant, padded, row_length
from tosac_schemas.graph import Array, Op, Shape, Value

_FLOAT32_EXACT = 2**24
_INT32_GREATEST = 2**31 - 1
_BLOCK = 1 << 16  # elements of patches, which stay in the cache until they are multiplied
_FEWEST_ROWS = 256  # in a block, because BLAS packs the weights anew for each


class _WeightMatrix(NamedTuple):
    matrix: Array  # [..., terms, outputs], less the zero point, in a float type that makes integer sums exact
    bound: float  # no partial sum is larger, in whatever order the terms are added


def _centred(array: Array, zero_point: Value, dtype: Any) -> Array:
    offset = zero_point.data.item()
    if not offset:
        return array.astype(dtype, copy=False)
    result = array.astype(dtype)
    result -= offset
    return result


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


def _product(op: Op, rows: Array, weights: _WeightMatrix, out: Array | None = None) -> Array:
    if weights.bound > _INT32_GREATEST and weights.bound > op.output.dtype.limits[1]:
        for column in np.moveaxis(weights.matrix, -1, 0):  # even an overflow that later terms undo counts
            fitting((rows * column[..., None, :]).cumsum(-1), op.output.dtype)
    return np.asarray(np.matmul(rows, weights.matrix, out=out))


def _bias_adder(op: Op) -> Callable[[Array, Array, _WeightMatrix], Array]:
    dtype = op.output.dtype
    shape = op.output.shape
    if dtype.is_float:
        return lambda sums, bias, _: sums.reshape(shape) + bias.astype(np.float32)
    held_as = dtype.numpy
    greatest = dtype.limits[1]
    row = row_length(op.output.type.size, op.inputs[2].type.size)
    along_row = once_if_constant(op.inputs[2], lambda bias: np.tile(bias, row // len(bias)))
    magnitude = once_if_constant(op.inputs[2], lambda bias: max(map(abs, extremes(bias))))

    def add(sums: Array, bias: Array, weights: _WeightMatrix) -> Array:
        if weights.bound + magnitude(bias) > greatest:
            return fitting(fitting(sums.reshape(shape), dtype).astype(np.int64) + bias, dtype)
        result = sums.astype(held_as, order="C").reshape(-1, row)
        result += along_row(bias)
        return result.reshape(shape)

    return add


def _patches(op: Op, x: Array, kernel: Shape, weights: _WeightMatrix) -> Array:
    """What the kernel sees, as a view with the axes [batch, *positions, *kernel, channels]."""
    zero_point = op.inputs[3]
    surrounded = padded(x, (0, 0, *op.attrs["pad"], 0, 0), zero_point.data.item())
    image = np.ascontiguousarray(_centred(surrounded, zero_point, weights.matrix.dtype))
    batch, *spatial, channel = image.strides
    steps = map(operator.mul, spatial * 2, (*op.attrs["stride"], *op.attrs["dilation"]))
    shape = (*op.output.shape[:-1], *kernel, image.shape[-1])
    return np.ndarray(shape, image.dtype, image, strides=(batch, *steps, channel))


@register_kernel("MATMUL")
def matmul(op: Op) -> KernelFunction:
    prepare = _weights(op, lambda b: b)

    def run(a: Array, b: Array, *_: Array) -> Array:
        weights = prepare(b)
        return _product(op, np.ascontiguousarray(_centred(a, op.inputs[2], weights.matrix.dtype)), weights)

    return run


def _blocks(positions: Shape, rows: int) -> list[tuple[int | slice, ...]]:
    """Indices that cut `positions` into contiguous parts of about `rows` each: whole images, or else lines of one."""
    batch, lines, *line = positions
    step = math.ceil(rows / math.prod(line))
    if step < lines:
        return [(image, slice(start, start + step)) for image in range(batch) for start in range(0, lines, step)]
    images = step // lines
    return [(slice(start, start + images),) for start in range(0, batch, images)]


@register_kernel("CONV2D")
@register_kernel("CONV3D")
def conv(op: Op) -> KernelFunction:
    prepare = _weights(op, lambda weight: weight.reshape(len(weight), -1).T)
    add_bias = _bias_adder(op)
    channels = op.output.shape[-1]
    terms = math.prod(op.inputs[1].shape[1:])
    blocks = _blocks(op.output.shape[:-1], max(_BLOCK // terms, _FEWEST_ROWS))

    def run(x: Array, weight: Array, bias: Array, *_: Array) -> Array:
        weights = prepare(weight)
        patches = _patches(op, x, weight.shape[1:-1], weights)
        sums = np.empty(op.output.shape, patches.dtype)
        for block in blocks:
            rows = np.ascontiguousarray(patches[block]).reshape(-1, terms)
            _product(op, rows, weights, out=sums[block].reshape(-1, channels))
        return add_bias(sums, bias, weights)

    return run


@register_kernel("DEPTHWISE_CONV2D")
def depthwise_conv2d(op: Op) -> KernelFunction:
    height, width, _, multiplier = op.inputs[1].shape
    prepare = _weights(op, lambda weight: np.ascontiguousarray(weight).reshape(height * width, -1))
    add_bias = _bias_adder(op)
    batch, lines, columns, _ = op.output.shape

    def run(x: Array, weight: Array, bias: Array, *_: Array) -> Array:
        weights = prepare(weight)
        patches = _patches(op, x.repeat(multiplier, -1) if multiplier > 1 else x, (height, width), weights)
        taps = weights.matrix.reshape(height, width, -1)
        if op.attrs["stride"][1] == 1 and lines > 1:
            # A whole line is then contiguous, and one long inner loop is twice as fast as many short ones.
            by_line = patches.transpose(0, 1, 3, 4, 2, 5).reshape(batch, lines, height, width, -1)
            sums = np.einsum("nyijc,ijc->nyc", by_line, np.tile(taps, columns))
        else:
            sums = np.einsum("nyxijc,ijc->nyxc", patches, taps)
        return add_bias(sums, bias, weights)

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
    add_bias = _bias_adder(op)

    def run(x: Array, weight: Array, bias: Array, *_: Array) -> Array:
        weights = prepare(weight)
        rows = _centred(x, op.inputs[3], weights.matrix.dtype).reshape(-1, depth)
        sums = np.zeros((batch, span_y + kernel_y - 1, span_x + kernel_x - 1, channels), rows.dtype)
        for (i, j), tap in zip(
            np.ndindex(kernel_y, kernel_x), weights.matrix.reshape(-1, depth, channels), strict=True
        ):
            sums[:, i : i + span_y : stride_y, j : j + span_x : stride_x] += (rows @ tap).reshape(*x.shape[:3], -1)
        cropped = padded(sums, grow, 0)[:, top : top + op.output.shape[1], left : left + op.output.shape[2]]
        return add_bias(cropped, bias, weights)

    return run
