"""Dilations above 2, which NPUs lack.

An image that is reshaped to rows `gap` times as long has the taps of a column one above the other, and that is free.
"""

import math
from dataclasses import replace

import numpy as np

from tosac.ir.expr import Expr, concat
from tosac.ir.layer import Layer
from tosac.ir.regions import Apply, by_regions, copies_by_regions, subsampled
from tosac_schemas.shapes import window_counts

# A depthwise layer on long rows pads its image, convolves it and crops it, each about as dear as a copy.
_PASSES = 3


def undilated(apply: Apply, layer: Layer, x: Expr) -> Expr:
    """A plain or a depthwise layer, as one with no dilation."""
    if _has_cheaper_regions(layer, x):
        return by_regions(apply, layer, x)
    form = _with_gathered_taps if layer.groups == 1 else _with_phases_as_channels
    return subsampled(form(apply, replace(layer, stride=(1, 1)), x), layer.stride)


def _has_cheaper_regions(layer: Layer, x: Expr) -> bool:
    """Long rows also compute their margins, and the results that a stride skips."""
    if (copies := copies_by_regions(layer, x)) is None:
        return False
    if layer.groups == 1:
        return layer.stride != (1, 1)
    return copies < _PASSES * (x.shape[1] + sum(_row_padding(layer, x))) * _row_length(layer, x)


def _with_gathered_taps(apply: Apply, layer: Layer, x: Expr) -> Expr:
    """The taps of a row are copied side by side into the channels."""
    height, width = window_counts(x.shape, layer.kernel, layer.stride, layer.pad, layer.dilation)
    padded, (rows, columns) = x.pad({1: _row_padding(layer, x), 2: (layer.pad[2], layer.pad[3])}), layer.kernel
    taps = [padded.narrow(2, column * layer.dilation[1], width) for column in range(columns)]
    weight = layer.weight.reshape(len(layer.weight), rows, 1, -1)
    upright = replace(layer, weight=weight, dilation=(1, 1), pad=(0, 0, 0, 0))
    return _on_long_rows(apply, layer, upright, concat(taps, 3), height).narrow(1, 0, height)


def _with_phases_as_channels(apply: Apply, layer: Layer, x: Expr) -> Expr:
    """A depthwise layer has few weights, so they are repeated for each phase of a row."""
    gap, left, (batch, _, columns, channels) = layer.dilation[1], layer.pad[2], x.shape
    height, width = window_counts(x.shape, layer.kernel, layer.stride, layer.pad, layer.dilation)
    padded = x.pad({1: _row_padding(layer, x), 2: (left, _row_length(layer, x) - left - columns)})
    repeated = replace(layer.with_outputs(np.tile(np.arange(channels), gap)), groups=gap * channels, dilation=(1, 1))
    y = _on_long_rows(apply, layer, replace(repeated, pad=(0, 0, 0, layer.kernel[1] - 1)), padded, height, gap)
    return y.slice((0, 0, 0, 0), (batch, height, width, channels))


def _row_length(layer: Layer, x: Expr) -> int:
    """A row's last windows run on into the next, so one margin serves both. A long row must hold whole phases."""
    width = window_counts(x.shape, layer.kernel, (1, 1), layer.pad, layer.dilation)[1]
    length, multiple = max(x.shape[2] + max(layer.pad[2:]), width), layer.dilation[1] // math.gcd(*layer.dilation)
    return length + -length % multiple


def _row_padding(layer: Layer, x: Expr) -> tuple[int, int]:
    """What must be added by hand. Whole multiples of the dilation are left to the convolution."""
    gap, top = layer.dilation[0], layer.pad[0]
    return top % gap, -(top % gap + x.shape[1]) % gap


def _on_long_rows(apply: Apply, written: Layer, layer: Layer, x: Expr, height: int, phases: int = 1) -> Expr:
    gap, (batch, rows, width, channels) = written.dilation[0], x.shape
    top = written.pad[0] // gap
    bottom = max(-(-height // gap) + layer.kernel[0] - 1 - top - rows // gap, 0)
    long_rows = x.reshape(batch, -1, gap * width // phases, phases * channels)
    y = apply(replace(layer, pad=(top, bottom, *layer.pad[2:])), long_rows)
    return y.reshape(batch, -1, width, len(layer.weight) // phases)
