"""A quantized model file is compiled for reals, so that its ports have scales. It still takes the file's integers."""

from typing import Any

import torch

from tosac.ir.arrays import dtype_name, is_array, to_tensor
from tosac_schemas.manifest import FileGrid


def is_stored(value: Any, grid: FileGrid | None) -> bool:
    return grid is not None and is_array(value) and dtype_name(value.dtype) == grid.dtype


def as_reals(value: Any, grid: FileGrid | None) -> Any:
    """Anything but the grid's own integers stays as it is."""
    if grid is None or not is_stored(value, grid):
        return value
    return (to_tensor(value, torch.float32).float() - grid.zero_point) * grid.scale


def as_stored(reals: torch.Tensor, grid: FileGrid | None) -> torch.Tensor:
    if grid is None:
        return reals
    dtype = getattr(torch, grid.dtype)
    limits = torch.iinfo(dtype)
    return ((reals / grid.scale).round() + grid.zero_point).clamp(limits.min, limits.max).to(dtype)
