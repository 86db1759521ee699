"""Where a max pool found its results, and putting values back there."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from tosac.frontend.capture.program import operator_of
from tosac.frontend.importing.calls import by_schema
from tosac.frontend.importing.registry import rule
from tosac.frontend.importing.rules.convolution import per_axis
from tosac.ir.compose import in_range, take
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Array, DType, TensorType

_MOST_CELLS = 81


def needs_indices(node: Node) -> bool:
    """A call that stands alone, as a CPU operator does, has no readers to tell."""
    has_them = isinstance(node.meta["val"], list | tuple)
    return has_them and (not node.users or any(user.args[1:] == (1,) and user.users for user in node.users))


def _at(x: Expr, picks: Sequence[Array]) -> Expr:
    """Along each of the last axes."""
    for axis, each in enumerate(picks, -len(picks)):
        x = take(x, axis, each)
    return x


def places_of_maxima(x: Expr, maxima: Expr, cells: Sequence[Sequence[Sequence[int]]]) -> Expr | None:
    """The first in each window. `cells` are those of each window along each of the last axes."""
    sizes = x.shape[-len(cells) :]
    if [list(map(list, windows)) for windows in cells] == [[list(range(size))] for size in sizes]:
        return x.reshape(-1, math.prod(sizes)).op(Kind.ARGMAX, axes=(1,)).reshape(*maxima.shape)
    # A window that the edge cuts short repeats its last cell.
    taps = [
        [np.array([window[min(tap, len(window) - 1)] for window in windows]) for tap in range(max(map(len, windows)))]
        for windows in cells
        if all(windows)
    ]
    if len(taps) < len(cells) or math.prod(map(len, taps)) > _MOST_CELLS:
        return None
    positions = x.builder.constant(np.arange(math.prod(sizes)).reshape(sizes), DType.INT32)
    *earlier, last = itertools.product(*taps)
    places = _at(positions, last)
    for picks in reversed(earlier):
        places = _at(x, picks).eq(maxima).where(_at(positions, picks), places)
    return places.broadcast(maxima.shape)


def _pool_behind(indices: Any, sizes: Sequence[int]) -> list[tuple[int, ...]] | None:
    """For each axis, the kernel, stride, padding and dilation of the pool of such an image that gave these."""
    pool = indices.args[0] if indices.target is operator.getitem else None
    if pool is None or not str(operator_of(pool)).startswith(f"aten.max_pool{len(sizes)}d_with_indices"):
        return None
    x, kernel, stride, pad, dilation, _ = by_schema(operator_of(pool), pool.args, pool.kwargs)[0]
    if list(x.meta["val"].shape[-len(sizes) :]) != list(sizes):
        return None
    return list(
        zip(*(per_axis(each, len(sizes), "window") for each in (kernel, stride or kernel, pad, dilation)), strict=True)
    )


@rule("max_unpool2d max_unpool3d")
def _unpool(x: Expr, indices: Expr, sizes: Sequence[int], *_: Any, like: TensorType, node: Node) -> Expr:
    """If the pool is known, each position need only ask the few windows that cover it."""
    if not (windows := _pool_behind(node.args[1], sizes)):
        zeros = x.constant(np.zeros((like.size // math.prod(sizes), math.prod(sizes), 1)))
        indices = in_range(indices, 0, math.prod(sizes) - 1)
        places, rows = indices.reshape(zeros.shape[0], -1), x.reshape(zeros.shape[0], -1, 1)
        return zeros.op(Kind.SCATTER, places, rows).reshape(*like.shape)
    covering = []
    for (kernel, stride, pad, gap), size, count in zip(windows, sizes, x.shape[-len(sizes) :], strict=True):
        last, depth = (np.arange(size) + pad) // stride, gap * (kernel - 1) // stride + 1
        covering.append([(last - back).clip(0, count - 1) for back in reversed(range(depth))])
    positions, result = indices.constant(np.arange(math.prod(sizes)).reshape(sizes)), x.constant(0)
    for picks in itertools.product(*covering):
        result = _at(indices, picks).eq(positions).where(_at(x, picks), result)
    return result
