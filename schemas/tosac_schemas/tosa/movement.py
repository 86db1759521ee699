"""Operators that move elements without changing them."""

import math
from collections.abc import Sequence

from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import DType, Shape, TensorType, Value
from tosac_schemas.shapes import resized
from tosac_schemas.tosa import checks
from tosac_schemas.tosa.checks import ALL_SPECS, MOVABLE, ProfileByType
from tosac_schemas.tosa.library import register_fake_tosa_op

_CONCATENATED: ProfileByType = {**MOVABLE, DType.INT16: "int16"}
_INDEXED: ProfileByType = {**checks.INTEGERS, **checks.FLOATS}


def _check_per_axis(input: Value, name: str, values: Shape, least: int, per_axis: int = 1) -> None:
    checks.check_type(input.dtype, MOVABLE)
    if not input.rank:
        raise TosaValueError(f"the input must have rank 1 or more, not {input.type}")
    if len(values) != per_axis * input.rank or min(values) < least:
        raise TosaValueError(
            f"{name} {list(values)} must be {per_axis * input.rank} values of {least} or more for {input.type}"
        )


@register_fake_tosa_op("CONCAT(Tensor[] input1, int axis) -> Tensor", ALL_SPECS)
def concat(inputs: Sequence[Value], axis: int) -> TensorType:
    checks.check_range("the number of inputs", (len(inputs),), 1, checks.level().max_tensor_list_size)
    first = inputs[0]
    checks.check_type(first.dtype, _CONCATENATED)
    checks.check_axis(first, axis)
    across = resized(first.shape, axis)
    for other in inputs[1:]:
        if other.dtype is not first.dtype or other.rank != first.rank or resized(other.shape, axis) != across:
            raise TosaValueError(f"{first.type} and {other.type} may differ only along axis {axis}")
    return TensorType(resized(first.shape, axis, sum(value.shape[axis] for value in inputs)), first.dtype)


@register_fake_tosa_op("PAD(Tensor input1, Tensor pad_const, int[] padding) -> Tensor", ALL_SPECS)
def pad(input1: Value, pad_const: Value, padding: Shape) -> TensorType:
    _check_per_axis(input1, "padding", padding, 0, per_axis=2)
    checks.check_constant("pad_const", pad_const, input1.dtype)
    return TensorType(tuple(map(sum, zip(padding[::2], input1.shape, padding[1::2], strict=True))), input1.dtype)


@register_fake_tosa_op("RESHAPE(Tensor input1, int[] shape) -> Tensor", ALL_SPECS)
def reshape(input1: Value, shape: Shape) -> TensorType:
    checks.check_type(input1.dtype, MOVABLE)
    if math.prod(shape) != input1.type.size:
        raise TosaValueError(f"{input1.type} does not have the {math.prod(shape)} elements of shape {list(shape)}")
    return TensorType(shape, input1.dtype)


@register_fake_tosa_op("REVERSE(Tensor input1, int axis) -> Tensor", ALL_SPECS)
def reverse(input1: Value, axis: int) -> TensorType:
    checks.check_type(input1.dtype, MOVABLE)
    checks.check_axis(input1, axis)
    return TensorType(input1.shape, input1.dtype)


@register_fake_tosa_op("SLICE(Tensor input1, int[] start, int[] size) -> Tensor", ALL_SPECS)
def slice_(input1: Value, start: Shape, size: Shape) -> TensorType:
    _check_per_axis(input1, "start", start, 0)
    _check_per_axis(input1, "size", size, 1)
    if any(first + count > extent for first, count, extent in zip(start, size, input1.shape, strict=True)):
        raise TosaValueError(f"start {list(start)} and size {list(size)} reach outside {input1.type}")
    return TensorType(size, input1.dtype)


@register_fake_tosa_op("TILE(Tensor input1, int[] multiples) -> Tensor", ALL_SPECS)
def tile(input1: Value, multiples: Shape) -> TensorType:
    _check_per_axis(input1, "multiples", multiples, 1)
    return TensorType(tuple(size * times for size, times in zip(input1.shape, multiples, strict=True)), input1.dtype)


@register_fake_tosa_op("TRANSPOSE(Tensor input1, int[] perms) -> Tensor", ALL_SPECS)
def transpose(input1: Value, perms: Shape) -> TensorType:
    _check_per_axis(input1, "perms", perms, 0)
    if sorted(perms) != list(range(input1.rank)):
        raise TosaValueError(f"perms {list(perms)} is not a permutation of the axes of {input1.type}")
    return TensorType(tuple(input1.shape[axis] for axis in perms), input1.dtype)


@register_fake_tosa_op("GATHER(Tensor values, Tensor indices) -> Tensor", ALL_SPECS)
def gather(values: Value, indices: Value) -> TensorType:
    checks.check_type(values.dtype, _INDEXED)
    checks.check_dtype("indices", indices, DType.INT32)
    if values.rank != 3 or indices.rank != 2 or values.shape[0] != indices.shape[0]:
        raise TosaValueError(f"values and indices must be [N, K, C] and [N, W], not {values.type} and {indices.type}")
    return TensorType((*indices.shape, values.shape[2]), values.dtype)


@register_fake_tosa_op("SCATTER(Tensor values_in, Tensor indices, Tensor input) -> Tensor", ALL_SPECS)
def scatter(values_in: Value, indices: Value, input: Value) -> TensorType:
    expected = gather(values_in, indices)
    if (input.shape, input.dtype) != (expected.shape, expected.dtype):
        raise TosaValueError(f"input must be {expected}, not {input.type}")
    if indices.shape[1] > values_in.shape[1]:
        raise TosaValueError(f"{indices.shape[1]} indices into {values_in.shape[1]} rows must repeat one")
    return TensorType(values_in.shape, values_in.dtype)
