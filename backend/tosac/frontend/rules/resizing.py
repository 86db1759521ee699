"""Interpolation. PyTorch's own kernel is asked how it samples, so fractional factors and rounding come out the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.registry import rule
from tosac.ir.compose import check_matrix_size, mix, resize_positions
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Array, TensorType

_NEAREST = " ".join(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3))
_SMOOTH = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
_MODES = [("nearest", False), ("nearest-exact", False), ("bilinear", False), ("bilinear", True)]


@rule(f"{_NEAREST} {_SMOOTH} _upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _upsample(x: Expr, *options: Any, like: TensorType, op: OpOverload) -> Expr:
    require(x.dtype.is_float, f"resizing a {x.dtype} tensor", "cast it to float")
    sizes, counts = x.shape[2:], like.shape[2:]
    # PyTorch picks among kernels by size, and they do not always agree, so every form is checked at the real size.
    probe = torch.rand(1, min(x.shape[1], 4), *sizes, generator=torch.Generator().manual_seed(0)).numpy()
    expected = op(torch.from_numpy(probe), *options).numpy()
    for mode, align_corners in _MODES if len(sizes) < 3 and sizes != counts else ():
        if np.allclose(_resized(probe, counts, mode, align_corners), expected, atol=1e-4 + 1e-7 * max(sizes)):
            image = x.move(1, -1).reshape(x.shape[0], -1, sizes[-1], x.shape[1])
            resized = image.op(Kind.RESIZE, size=(1, *counts)[-2:], mode=mode, align_corners=align_corners)
            return resized.move(-1, 1).reshape(*like.shape)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True), 2):
        check_matrix_size(size, count)
        matrix = _sampling(op, options, sizes, axis - 2)
        x, probe = mix(x, axis, matrix), np.moveaxis(np.moveaxis(probe, axis, -1) @ matrix.T, -1, axis)
    if not np.allclose(probe, expected, atol=1e-4):
        raise Unsupported("PyTorch's kernels sample this scale factor inconsistently", "pass size= instead")
    return x


def _resized(image: Array, counts: Sequence[int], mode: str, align_corners: bool) -> Array:
    for axis, count in enumerate(counts, 2):
        positions = resize_positions(image.shape[axis], count, mode, align_corners)
        below, above = (image.take(rounded(positions).astype(int), axis) for rounded in (np.floor, np.ceil))
        image = below + (above - below) * (positions % 1).astype(np.float32).reshape(-1, *[1] * (image.ndim - axis - 1))
    return image


def _sampling(op: OpOverload, options: Sequence[Any], sizes: Sequence[int], axis: int) -> Array:
    """The matrix that `op` applies along one axis: its answer to each unit impulse, with the other axes cut to 2."""
    alone = [
        [n if i == axis else 2 if isinstance(n, int) else 1.0 for i, n in enumerate(v)]
        if isinstance(v, list | tuple)
        else v
        for v in options
    ]
    if op._overloadname != "vec":
        alone[-len(sizes) :] = [scale if i == axis else None for i, scale in enumerate(options[-len(sizes) :])]
    impulses = torch.eye(sizes[axis]).reshape(-1, 1, *(size if i == axis else 1 for i, size in enumerate(sizes)))
    impulses = impulses.repeat(1, 1, *(1 if i == axis else 2 for i in range(len(sizes))))
    return np.asarray(op(impulses, *alone).movedim(2 + axis, 1).flatten(2)[..., 0].T.numpy())
