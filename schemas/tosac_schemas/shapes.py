"""Arithmetic on shapes."""

import math
from collections.abc import Sequence

from tosac_schemas.graph import Shape


def around(shape: Sequence[int], first: int, last: int | None = None) -> tuple[int, int, int]:
    """As [everything before, the axis or run of axes, everything after]."""
    end = 1 + (first if last is None else last)
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """With no size, the axis is dropped."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def permuted(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


def window_counts(image: Shape, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape = (1, 1)) -> Shape:
    return tuple(
        (image[1 + i] + pad[2 * i] + pad[2 * i + 1] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1
        for i in (0, 1)
    )
