"""How TOSA 1.0 numbers its operators and types, orders attributes, and stores constants."""

from typing import Any

import numpy as np

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType, TensorType

_OPERATORS = """
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D
    CLAMP ERF SIGMOID TANH
    ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT
    LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE
    ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN
    SELECT EQUAL GREATER GREATER_EQUAL
    REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM
    CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE CONST IDENTITY
    CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
"""

# In each enumeration the first member is number 1.
OPERATORS = tuple(_OPERATORS.split())
OPCODES = {kind: code for code, kind in enumerate(OPERATORS, 1)}
DTYPES = tuple(DType[name] for name in ("BOOL", "INT4", "INT8", "INT16", "INT32", "INT48", "FP32", "FP16", "BF16"))
_HELD_AS = {dtype: dtype.numpy for dtype in DTYPES}
ENUMS: dict[str, tuple[Any, ...]] = {
    "acc_type": DTYPES,
    "mode": ("NEAREST", "BILINEAR"),
    "nan_mode": ("PROPAGATE", "IGNORE"),
    "rounding_mode": ("SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"),
}
LISTS = ("dilation", "kernel", "out_pad", "pad", "perms", "stride")
BOUNDS = ("min_val", "max_val")

# The fields of each operator's attribute table. What is not an enumeration, a list, a bound or `axis` is a flag.
ATTRIBUTES = {
    kind: tuple(fields.split())
    for kinds, fields in {
        "ARGMAX REDUCE_MAX REDUCE_MIN": "axis nan_mode",
        "ARITHMETIC_RIGHT_SHIFT": "round",
        "AVG_POOL2D": "kernel stride pad acc_type",
        "CLAMP": "min_val max_val nan_mode",
        "CONCAT REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM REVERSE": "axis",
        "CONV2D CONV3D DEPTHWISE_CONV2D": "pad stride dilation local_bound acc_type",
        "FFT2D": "inverse local_bound",
        "MAX_POOL2D": "kernel stride pad nan_mode",
        "MAXIMUM MINIMUM": "nan_mode",
        "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
        "RESIZE": "mode",
        "RFFT2D": "local_bound",
        "TRANSPOSE": "perms",
        "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
    }.items()
    for kind in kinds.split()
}

# Attributes in our graph that are operands in a file, where they follow the first tensor.
SHAPE_OPERANDS = {
    "PAD": ("padding",),
    "RESHAPE": ("shape",),
    "RESIZE": ("scale", "offset", "border"),
    "SLICE": ("start", "size"),
    "TILE": ("multiples",),
}


def checked_int4(array: Array) -> Array:
    """TOSA's int4 has no -8. Given one, the reference model reports success with a wrong result."""
    if array.min() < -7 or array.max() > 7:
        raise TosacError(f"an int4 constant must be from -7 to 7, but spans {array.min()} to {array.max()}")
    return array


def pack(array: Array, dtype: DType) -> memoryview:
    """The bytes of a constant, without a copy where the array already has their layout."""
    array = np.asarray(array, _HELD_AS[dtype])
    raw = array.ravel().view(np.uint8)
    if dtype is DType.INT4:
        nibbles = np.pad(checked_int4(array).ravel().view(np.uint8) & 0xF, (0, array.size % 2))
        raw = nibbles[::2] | nibbles[1::2] << 4
    elif dtype is DType.INT48:
        raw = raw.reshape(-1, 8)[:, :6].ravel()
    return raw.data


def pack_bound(bound: float, dtype: DType) -> bytes:
    with np.errstate(over="ignore"):  # a bound beyond a float type's range means infinity
        return bytes(pack(np.array(bound), dtype))


def unpack(data: bytes | memoryview, type: TensorType) -> Array:
    """The inverse of `pack`. Other writers pad `data`, so it may be longer than needed."""
    if len(data) < type.nbytes:
        raise TosacError(f"a constant of type {type} has only {len(data)} of its {type.nbytes} bytes")
    raw: Array = np.frombuffer(data, np.int8, type.nbytes)
    if type.dtype is DType.INT4:
        raw = checked_int4(np.stack([raw << 4, raw], axis=1).ravel()[: type.size] >> 4)
    elif type.dtype is DType.INT48:
        raw = np.pad(raw.reshape(-1, 6), ((0, 0), (2, 0))).view(np.int64) >> 16
    elif type.dtype is DType.BOOL:
        raw = raw != 0
    return np.require(raw.view(type.dtype.numpy), requirements="A").reshape(type.shape)
