"""Interpolation. PyTorch's own kernel is asked how it samples, so fractional factors and rounding come out the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tosac.frontend.registry import rule
from tosac.ir.compose import check_matrix_size, mix, resize_matrix
from tosac.ir.expr import Expr
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Array, TensorType

_NEAREST = " ".join(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3))
_SMOOTH = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
_MODES = [("nearest", False), ("nearest-exact", False), ("bilinear", False), ("bilinear", True)]


@rule(f"{_NEAREST} {_SMOOTH} _upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def _upsample(x: Expr, *options: Any, like: TensorType, op: OpOverload) -> Expr:
    if not x.dtype.is_float:
        raise Unsupported(f"resizing a {x.dtype} tensor", "cast it to float")
    sizes, counts = x.shape[2:], like.shape[2:]
    for size, count in zip(sizes, counts, strict=True):
        check_matrix_size(size, count)
    matrices = [_sampling(op, options, sizes, axis) for axis in range(len(sizes))]
    _confirm(op, options, x.shape, matrices)
    for mode, align_corners in _MODES if len(sizes) < 3 and sizes != counts else ():
        exact = (resize_matrix(size, count, mode, align_corners) for size, count in zip(sizes, counts, strict=True))
        if all(np.allclose(ours, theirs, atol=1e-4) for ours, theirs in zip(exact, matrices, strict=True)):
            image = x.move(1, -1).reshape(x.shape[0], -1, sizes[-1], x.shape[1])
            resized = image.op("resize", size=(1, *counts)[-2:], mode=mode, align_corners=align_corners)
            return resized.move(-1, 1).reshape(*like.shape)
    for axis, matrix in enumerate(matrices, 2):
        x = mix(x, axis, matrix)
    return x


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


def _confirm(op: OpOverload, options: Sequence[Any], shape: Sequence[int], matrices: Sequence[Array]) -> None:
    """PyTorch picks among kernels by size, and they do not always agree."""
    probe = torch.rand(1, min(shape[1], 4), *shape[2:], generator=torch.Generator().manual_seed(0))
    expected = op(probe, *options)
    for axis, matrix in enumerate(matrices, 2):
        probe = (probe.movedim(axis, -1) @ torch.from_numpy(matrix).T).movedim(-1, axis)
    if not torch.allclose(probe, expected, atol=1e-4):
        raise Unsupported("PyTorch's kernels sample this scale factor inconsistently", "pass size= instead")
