"""Dilations above 2, which NPUs lack.

An image that is reshaped to rows `gap` times as long has the taps of a column one above the other, and that is free.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tosac.ir.expr import Expr, concat
from tosac.ir.layer import Layer
from tosac.ir.primitives import Kind
from tosac_schemas.shapes import window_counts

Apply = Callable[[Layer, Expr], Expr]


def undilated(apply: Apply, layer: Layer, x: Expr) -> Expr:
    """A plain or a depthwise layer, as one with no dilation."""
    form = _with_gathered_taps if layer.groups == 1 else _with_phases_as_channels
    y = form(apply, replace(layer, stride=(1, 1)), x)
    return y if layer.stride == (1, 1) else y.op(Kind.MAX_POOL, kernel=(1, 1), stride=layer.stride, pad=(0, 0, 0, 0))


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
    gap, (left, right), channels = layer.dilation[1], layer.pad[2:], x.shape[3]
    height, width = window_counts(x.shape, layer.kernel, layer.stride, layer.pad, layer.dilation)
    padded = x.pad({1: _row_padding(layer, x), 2: (left, right + -(left + x.shape[2] + right) % gap)})
    repeated = replace(layer.with_outputs(np.tile(np.arange(channels), gap)), groups=gap * channels, dilation=(1, 1))
    phases = padded.reshape(*padded.shape[:2], -1, gap * channels)
    # The last windows of a row run on into the next, and their results are dropped.
    y = _on_long_rows(apply, layer, replace(repeated, pad=(0, 0, 0, layer.kernel[1] - 1)), phases, height)
    return y.reshape(*y.shape[:2], -1, channels).slice((0, 0, 0, 0), (x.shape[0], height, width, channels))


def _row_padding(layer: Layer, x: Expr) -> tuple[int, int]:
    """What must be added by hand. Whole multiples of the dilation are left to the convolution."""
    gap, top = layer.dilation[0], layer.pad[0]
    return top % gap, -(top % gap + x.shape[1]) % gap


def _on_long_rows(apply: Apply, written: Layer, layer: Layer, x: Expr, height: int) -> Expr:
    gap, (batch, rows, width, channels) = written.dilation[0], x.shape
    top = written.pad[0] // gap
    bottom = max(-(-height // gap) + layer.kernel[0] - 1 - top - rows // gap, 0)
    y = apply(replace(layer, pad=(top, bottom, *layer.pad[2:])), x.reshape(batch, -1, gap * width, channels))
    return y.reshape(batch, -1, width, len(layer.weight))
