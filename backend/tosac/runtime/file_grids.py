"""A quantized model file is compiled for reals, so that its ports have scales. It still takes the file's integers."""

from typing import Any

import numpy as np
import torch

from tosac.ir.arrays import dtype_name, is_array, to_tensor
from tosac_schemas.graph import Array
from tosac_schemas.manifest import FileGrid

# The reals that black and white stand for, where a file's bytes are plain pixels.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))


def is_stored(value: Any, grid: FileGrid | None) -> bool:
    return grid is not None and is_array(value) and dtype_name(value.dtype) == grid.dtype


def as_reals(value: Any, grid: FileGrid | None) -> Any:
    """Anything but the grid's own integers stays as it is."""
    if grid is None or not is_stored(value, grid):
        return value
    return (to_tensor(value, torch.float32).float() - grid.zero_point) * grid.scale


def holds_pixels(grid: FileGrid) -> bool:
    """A uint8 input of another range was calibrated on images with some other normalization."""
    ends = (np.array([0, 255]) - grid.zero_point) * grid.scale
    return any(np.allclose(ends, each, rtol=0, atol=1.5 * grid.scale) for each in _PIXEL_RANGES)


def normalization_to_bytes(grid: FileGrid, mean: Any, std: Any) -> tuple[Array, Array]:
    """The mean and std with which (pixels / 255 - mean) / std is already quantized, but for rounding."""
    step = np.asarray(std, np.float64) * grid.scale
    return np.asarray(mean, np.float64) - grid.zero_point * step, step


def as_stored(reals: torch.Tensor, grid: FileGrid | None) -> torch.Tensor:
    if grid is None:
        return reals
    dtype = getattr(torch, grid.dtype)
    limits = torch.iinfo(dtype)
    return ((reals / grid.scale).round() + grid.zero_point).clamp(limits.min, limits.max).to(dtype)
