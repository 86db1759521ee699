"""A .tflite file's tensors: their types, their grids and their stored values."""

import math
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from tosac.frontend.capture.files.grids import StoredGrid
from tosac.frontend.capture.files.source import check_size
from tosac.frontend.capture.files.tape import Known
from tosac_schemas.errors import require
from tosac_schemas.graph import Array

_PLAIN_TYPES = ("FLOAT16", "FLOAT32", "FLOAT64", "BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64", "COMPLEX64")


def names_of(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_TYPES = names_of(schema.TensorType)


def dtype_of(number: int) -> torch.dtype:
    name = _TYPES.get(number, str(number))
    require(name != "INT4", "only its constants may be int4", "quantize activations to 8 or 16 bits")
    require(name in _PLAIN_TYPES, f"tosac has no tensors of the type {name}")
    dtype: torch.dtype = getattr(torch, name.lower())
    return dtype


def _stored_dtype(tensor: Any) -> torch.dtype:
    return torch.int8 if tensor.type == schema.TensorType.INT4 else dtype_of(tensor.type)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(map(int, () if tensor.shape is None else tensor.shape))


def grid_of(tensor: Any) -> StoredGrid | None:
    quantization = None if tensor.type == schema.TensorType.RESOURCE else tensor.quantization
    if (
        quantization is None
        or quantization.scale is None
        or not len(quantization.scale)
        or not np.any(quantization.scale)
    ):
        require(quantization is None or not quantization.detailsType, "it has a scale for each block")
        return None
    dtype, scale = _stored_dtype(tensor), np.array(quantization.scale)
    zero_point = np.resize(np.array(0 if quantization.zeroPoint is None else quantization.zeroPoint), scale.shape)
    axis = (
        quantization.quantizedDimension if len(shape_of(tensor)) > 1 else 0
    )  # Some converters give a bias its weights' axis.
    if dtype not in (torch.int8, torch.uint8, torch.int16):  # Kernels take wider integers for plain ones.
        return None
    return StoredGrid(scale, zero_point, dtype, axis)


def constant_of(tensor: Any, data: bytes) -> Known:
    shape, dtype = shape_of(tensor), torch.zeros(0, dtype=_stored_dtype(tensor)).numpy().dtype
    check_size("a constant", shape, 4)
    values = np.frombuffer(data, dtype)
    if _TYPES[tensor.type] == "INT4":
        values = np.stack([values << 4 >> 4, values >> 4], 1).ravel()[: math.prod(shape)]
    stored = Known.of(values.reshape(shape) if tensor.sparsity is None else _dense(values, shape, tensor.sparsity))
    grid = grid_of(tensor)
    return Known.dequantized(stored.example, grid) if grid else stored


def _dense(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """Each level of the traversal is dense, or has compressed rows. The last levels are those within a block."""
    places = np.zeros((1, 0), np.int64)
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            counts, indices = np.full(len(places), level.denseSize), np.tile(np.arange(level.denseSize), len(places))
        else:
            counts, indices = (
                np.diff(np.array(level.arraySegments.values, np.int64)),
                np.array(level.arrayIndices.values),
            )
        places = np.column_stack([places.repeat(counts, 0), indices])
    levels = np.argsort(sparsity.traversalOrder)
    coordinates = [places[:, level] for level in levels[: len(shape)]]
    for axis, level in zip(() if sparsity.blockMap is None else sparsity.blockMap, levels[len(shape) :], strict=True):
        coordinates[axis] = coordinates[axis] * sparsity.dimMetadata[level].denseSize + places[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coordinates)] = values
    return dense
