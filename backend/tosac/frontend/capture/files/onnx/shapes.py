"""ONNX's operators that move data, or make it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tosac.frontend.capture.files import common
from tosac.frontend.capture.files.onnx import OPERATORS as operator
from tosac.frontend.capture.files.onnx.types import dtype_of
from tosac.frontend.capture.files.source import check_size
from tosac.frontend.capture.files.tape import Ints
from tosac_schemas.errors import require
from tosac_schemas.graph import Array

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
operator.update(GatherND=common.gather_nd, Range=common.arange, Tile=common.tile, Expand=common.expand)


@operator("ConstantOfShape")
def _filled(shape: Ints, *, value: Array | None = None) -> Tensor:
    check_size("its result", shape, 8)
    return torch.zeros(shape) if value is None else torch.tensor(value).reshape(()).expand(shape)


@operator("EyeLike")
def _eye(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return torch.tensor(np.eye(x.shape[0], x.shape[1], k)).to(x.dtype if dtype is None else dtype_of(dtype))


@operator("NonZero")
def _non_zero(values: Array) -> Tensor:
    return torch.tensor(values).nonzero().T


@operator("Reshape")
def _reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@operator("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


@operator("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def _transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@operator("Concat")
def _concatenate(*xs: Tensor, axis: int) -> Tensor:
    return torch.cat([x for x in xs if x.numel()] or xs, axis)


@operator("Split")
def _split(x: Tensor, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    return x.split(list(split) if split else math.ceil(x.shape[axis] / (num_outputs or outputs)), axis)


_WITHOUT_END = (2**31 - 1, 2**63 - 1)  # ONNX Runtime takes these for the far end in either direction.


@operator("Slice")
def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis]
        if step < 0 and end in _WITHOUT_END:
            end = -size - 1
        x = common.sliced(x, axis % x.ndim, range(size)[max(start, -size) : end : max(min(step, size + 1), -size - 1)])
    return x


@operator("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return common.take(x, common.from_the_start(indices, x.shape[axis]), axis)


@operator("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, common.from_the_start(indices, x.shape[axis]))


@operator("ScatterElements Scatter")
def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    places = common.from_the_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    return x.scatter_reduce(axis, places, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"it combines its updates by {reduction}")
    return x.index_put(indices.long().unbind(-1), updates, accumulate=reduction == "add")


@operator("Pad")
def _pad(
    x: Tensor, pads: Ints, value: float | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    count = len(pads) // 2
    given = {axis % x.ndim: (pads[i], pads[count + i]) for i, axis in enumerate(axes or range(count))}
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    check_size("its result", [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)], x.dtype.itemsize)
    if mode == "constant":
        return common.padded(x, pairs, value or 0)
    # ONNX Runtime cuts first, and then repeats what is left.
    x = common.padded(x, [(min(before, 0), min(after, 0)) for before, after in pairs])
    return common.mirrored(x, [(max(before, 0), max(after, 0)) for before, after in pairs], mode)


@operator("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return common.depth_to_space(x, blocksize, channels_vary_last=mode == "DCR")


@operator("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    return common.space_to_depth(x, blocksize)


@operator("Trilu")
def _triangle(x: Tensor, k: int | None = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)


@operator("OneHot")
def _one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    hits = common.from_the_start(indices.long(), int(depth))[..., None] == torch.arange(int(depth))
    return torch.where(hits, values[1], values[0]).movedim(-1, axis)
