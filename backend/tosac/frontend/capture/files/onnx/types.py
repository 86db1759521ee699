"""ONNX's element types in PyTorch."""

import torch
from onnx import TensorProto

from tosac_schemas.errors import require

_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}
_NAMES |= {name: name.lower() for name in "FLOAT16 BFLOAT16 BOOL INT8 UINT8 INT16 INT32 INT64".split()}  # noqa: SIM905


def dtype_of(number: int) -> torch.dtype:
    name = TensorProto.DataType.Name(number) if number in TensorProto.DataType.values() else str(number)
    require(name in _NAMES, f"tosac has no tensors of the type {name}")
    dtype: torch.dtype = getattr(torch, _NAMES[name])
    return dtype
