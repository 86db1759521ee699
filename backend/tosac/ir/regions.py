"""A convolution as regions of its result, in each of which the same taps lie inside the image.

Each region copies only what it reads: no padding, and nothing that a stride skips. Each has weights of its own.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tosac.ir.expr import Expr, concat
from tosac.ir.layer import Layer
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Shape
from tosac_schemas.shapes import window_counts

Apply = Callable[[Layer, Expr], Expr]

_MOST_TAPS = 49  # over all regions, as a padded 3x3 layer has; each is an operator
_COMMAND_BYTES = 128  # of such an operator, roughly
_LONGEST_ROW = 32_767
_READ, _STRIDED_READ = 1.2, 1.9  # a tap's copy and its product, fitted to Vela's estimates


class _Stretch(NamedTuple):
    """Neighbouring results along one axis, for which the same taps lie inside the image."""

    results: int
    taps: list[int]
    starts: list[int]  # where each of them reads for the first result


def _stretches(layer: Layer, x: Expr, axis: int) -> list[_Stretch]:
    """`axis` is 0 for the rows and 1 for the columns."""
    count = window_counts(x.shape, layer.kernel, layer.stride, layer.pad, layer.dilation)[axis]
    offsets = np.arange(layer.kernel[axis]) * layer.dilation[axis] - layer.pad[2 * axis]
    places = np.arange(count)[:, None] * layer.stride[axis] + offsets
    is_inside, found = (places >= 0) & (places < x.shape[1 + axis]), []
    for taps, run in itertools.groupby(range(count), lambda result: np.flatnonzero(is_inside[result]).tolist()):
        results = list(run)
        found.append(_Stretch(len(results), taps, places[results[0], taps].tolist()))
    return found


def copies_by_regions(layer: Layer, x: Expr) -> float | None:
    """The cost of `by_regions` in copies of a pixel, or None if the layer does not suit it."""
    regions = list(itertools.product(_stretches(layer, x, 0), _stretches(layer, x, 1)))
    taps = [len(rows.taps) * len(columns.taps) for rows, columns in regions]
    pixels = [rows.results * columns.results for rows, columns in regions]
    repeated_weights = layer.weight.size * (sum(taps) / math.prod(layer.kernel) - 1)
    added_bytes = repeated_weights + _COMMAND_BYTES * sum(taps) * x.shape[0]
    if not all(taps) or sum(taps) > _MOST_TAPS or max(pixels) > _LONGEST_ROW or added_bytes > x.type.size:
        return None
    cost_of_a_read = _READ if layer.stride == (1, 1) else _STRIDED_READ
    return cost_of_a_read * float(np.dot(taps, pixels)) + sum(pixels)


def by_regions(apply: Apply, layer: Layer, x: Expr) -> Expr:
    """A plain or a depthwise layer, for which `copies_by_regions` is not None."""
    rows, columns = _stretches(layer, x, 0), _stretches(layer, x, 1)
    return concat([concat([_region(apply, layer, x, row, column) for column in columns], 2) for row in rows], 1)


def _region(apply: Apply, layer: Layer, x: Expr, rows: _Stretch, columns: _Stretch) -> Expr:
    batch, channels, counts = x.shape[0], x.shape[3], (rows.results, columns.results)
    spans = [(count - 1) * step + 1 for count, step in zip(counts, layer.stride, strict=True)]
    steps = tuple(step if count > 1 else 1 for count, step in zip(counts, layer.stride, strict=True))
    corners = itertools.product(rows.starts, columns.starts)
    taps = [subsampled(x.slice((0, *corner, 0), (batch, *spans, channels)), steps) for corner in corners]
    weight = layer.weight[:, rows.taps][:, :, columns.taps]
    bare = replace(layer, stride=(1, 1), pad=(0, 0, 0, 0), dilation=(1, 1))
    if layer.groups == 1:
        return apply(replace(bare, weight=weight.reshape(len(weight), 1, 1, -1)), concat(taps, 3))
    one_row_each = concat(taps, 1).reshape(batch, len(taps), -1, channels)
    return apply(replace(bare, weight=weight.reshape(channels, -1, 1, 1)), one_row_each).reshape(batch, *counts, -1)


def subsampled(x: Expr, stride: Shape) -> Expr:
    return x if stride == (1, 1) else x.op(Kind.MAX_POOL, kernel=(1, 1), stride=stride, pad=(0, 0, 0, 0))
