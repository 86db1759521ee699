"""Resizing as ONNX and TFLite define it. Each axis is a matrix, which PyTorch's own resize replaces where it can."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tosac_schemas.errors import require
from tosac_schemas.graph import Array

_MOST_ENTRIES = 1 << 26
_PYTORCHS = (("nearest", None), ("nearest-exact", None), ("bilinear", False), ("bilinear", True))
ROUNDINGS: Mapping[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
}


class Filter(NamedTuple):
    weight: Callable[[Array], Array]  # by distance
    reach: int


LINEAR = Filter(lambda distance: np.maximum(1 - distance, 0), 1)


def cubic(a: float) -> Filter:
    def weight(d: Array) -> Array:
        return np.where(
            d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0)
        )

    return Filter(weight, 2)


def picking(size: int, indices: Array) -> Array:
    require(
        size * len(indices) <= _MOST_ENTRIES, f"resizing {size} positions to {len(indices)} takes too large a matrix"
    )
    return np.asarray(np.clip(indices, 0, size - 1)[:, None] == np.arange(size), np.float32)


def blending(size: int, positions: Array, filter: Filter, width: float = 1, only_inside: bool = False) -> Array:
    """`width` stretches the filter, against aliasing. A tap beyond the edge reads the edge, or is left out."""
    reach, matrix = math.ceil(filter.reach * width), 0 * picking(size, positions)
    taps = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
    weights = filter.weight(abs(taps - positions[:, None]) / width) * (
        ((taps >= 0) & (taps < size)) | (not only_inside)
    )
    weights /= np.where(weights.sum(1) == 0, 1, weights.sum(1))[:, None]
    np.add.at(matrix, (np.arange(len(positions))[:, None], taps.clip(0, size - 1).astype(int)), weights)
    return matrix


class Resizing:
    """Made from constants, and then applied to the tensor."""

    def __init__(self, matrices: Mapping[int, Array]) -> None:
        unchanged = (axis for axis, each in matrices.items() if np.array_equal(each, np.eye(each.shape[1])))
        self._matrices = {axis: matrices[axis] for axis in sorted(matrices.keys() - set(unchanged))}
        modes = (mode for mode in _PYTORCHS if all(_is_pytorchs(each, *mode) for each in self._matrices.values()))
        self._mode = next(modes, None) if 1 <= len(self._matrices) <= 2 else None

    def __call__(self, x: Tensor) -> Tensor:
        axes, counts = list(self._matrices), [len(matrix) for matrix in self._matrices.values()]
        if self._mode and x.ndim == 4 and x.is_floating_point() and 0 not in axes:
            channels = next(axis for axis in itertools.chain((1, 3), (2,)) if axis not in axes)
            sizes = [
                dict(zip(axes, counts, strict=True)).get(a, n) for a, n in enumerate(x.shape) if a not in (0, channels)
            ]
            mode, align_corners = self._mode
            return F.interpolate(x.movedim(channels, 1), sizes, None, mode, align_corners).movedim(1, channels)
        for axis, matrix in self._matrices.items():
            if ((matrix == 1).sum(1) == 1).all() and (matrix != 0).sum() == len(matrix):
                x = x.index_select(axis, torch.tensor(matrix.argmax(1)))
            else:
                require(x.is_floating_point(), f"it blends {x.dtype} values", "cast them to float first")
                weights = torch.tensor(matrix).to(x.dtype).to_sparse()  # so that no zero multiplies an infinity
                rows = x.movedim(axis, -1)
                mixed = F.linear(rows.reshape(-1, rows.shape[-1]), weights)
                x = mixed.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
        return x


def _is_pytorchs(matrix: Array, mode: str, align_corners: bool | None) -> bool:
    count, size = matrix.shape
    impulses = torch.eye(size).reshape(1, size, 1, size)
    return np.allclose(F.interpolate(impulses, (1, count), None, mode, align_corners)[0, :, 0].T, matrix, atol=1e-5)


def resize(x: Tensor, resizing: Resizing) -> Tensor:
    return resizing(x)
