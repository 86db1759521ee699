"""ONNX's Resize and Upsample, in every mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tosac.frontend.capture.files import resampling
from tosac.frontend.capture.files.source import check_size
from tosac.frontend.capture.files.tape import Known, Tape, Taped, known
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Array


def resize(tape: Tape, operands: Sequence[Taped | None], attributes: Mapping[str, Any], opset: int) -> Taped:
    x, *others = operands
    assert x is not None
    is_old = opset < 11
    given = [None if each is None else known(each, "size") for each in ([None, *others] if is_old else others)]
    region, scales, sizes = (
        each if each is not None and each.size else None for each in (*given, None, None, None)[:3]
    )
    scales = np.array(attributes["scales"]) if "scales" in attributes else scales
    axes = [axis % x.example.ndim for axis in attributes.get("axes", range(x.example.ndim))]
    shape = np.array([x.example.shape[axis] for axis in axes])
    scales, counts = _scales_and_counts(shape, scales, sizes, attributes.get("keep_aspect_ratio_policy", "stretch"))
    check_size("its result", [x.example.numel() // max(shape.prod(), 1), *counts], 4)
    transform = attributes.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    regions = (
        region.reshape(2, -1).T if region is not None and transform == "tf_crop_and_resize" else [(0, 1)] * len(axes)
    )
    matrices, inside = dict[int, Array](), np.ones([1] * x.example.ndim, bool)
    for axis, size, count, scale, span in zip(axes, shape, counts, scales, regions, strict=True):
        positions = _positions(transform, size, count, scale, span)
        usual_rounding = ("floor" if scale >= 1 else "ceil") if is_old else "round_prefer_floor"
        matrices[axis] = _matrix(size, positions, scale, {"nearest_mode": usual_rounding, **attributes})
        if transform == "tf_crop_and_resize":
            is_inside = (positions >= 0) & (positions <= size - 1)
            inside = inside & np.expand_dims(is_inside, [each for each in range(inside.ndim) if each != axis])
    y = tape.one(resampling.resize, x, resampling.Resizing(matrices))
    return y if inside.all() else tape.one(_filled, y, Known.of(~inside), attributes.get("extrapolation_value", 0.0))


def _filled(x: Tensor, outside: Tensor, value: float) -> Tensor:
    return x.masked_fill(outside, value)


def _scales_and_counts(shape: Array, scales: Array | None, sizes: Array | None, policy: str) -> tuple[Array, Array]:
    if sizes is None:
        assert scales is not None, "it has neither scales nor sizes"
        return scales.astype(np.float64), np.floor(scales.astype(np.float32) * shape.astype(np.float32)).astype(int)
    if policy == "stretch":
        return sizes / shape, sizes
    scale = (min if policy == "not_larger" else max)(sizes / shape)
    return np.full(len(shape), scale), np.floor(scale * shape + 0.5).astype(int)


def _positions(transform: str, size: int, count: int, scale: float, region: Any) -> Array:
    """Where in the input each result lies."""
    places, length = np.arange(count, dtype=np.float64), scale * size
    match transform:
        case "half_pixel":
            return (places + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / length) + (places + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (places + 0.5) / scale - 0.5 if count > 1 else places
        case "align_corners":
            reason = "ONNX and ONNX Runtime align its corners differently, as its scale gives no whole size"
            require(abs(length - count) < 1e-3, reason, "give it sizes in place of scales")
            return places * (size - 1) / (count - 1) if count > 1 else places
        case "asymmetric":
            return places / scale
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "tf_crop_and_resize":
            first, last = map(float, region)
            return (size - 1) * (first + (last - first) * (places / (count - 1) if count > 1 else places + 0.5))
    raise Unsupported(f"tosac does not know the transformation {transform}")


def _matrix(size: int, positions: Array, scale: float, attributes: Mapping[str, Any]) -> Array:
    mode = attributes.get("mode", "nearest")
    if mode == "nearest":  # A position that should be whole must not fall a hair short of that.
        return resampling.picking(size, resampling.ROUNDINGS[attributes["nearest_mode"]](positions.round(6)))
    filter = resampling.cubic(attributes.get("cubic_coeff_a", -0.75)) if mode == "cubic" else resampling.LINEAR
    width = max(1 / scale, 1) if attributes.get("antialias") else 1
    return resampling.blending(size, positions, filter, width, bool(attributes.get("exclude_outside")))
