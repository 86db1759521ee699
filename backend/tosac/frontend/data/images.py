"""Turn a picture into a model's input."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from tosac.ir.arrays import dtype_name
from tosac.ir.signature import InputTensor
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array

PerChannel = float | Sequence[float] | None
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def image_to_array(image: Image.Image, wanted: InputTensor, mean: PerChannel, std: PerChannel) -> Array:
    """Upright, stretched to the input's size, and as (pixels / 255 - mean) / std. A uint8 input gets the pixels."""
    shape, takes_pixels = wanted.shape[-3:], dtype_name(wanted.dtype) == "uint8"
    has_channels = len(wanted.shape) in (3, 4) and (shape[0] in _MODES or shape[2] in _MODES)
    if not has_channels or not (takes_pixels or wanted.dtype.is_floating_point):
        raise TosacError(f"The data has images, but the input {wanted} does not look like one. Give arrays instead.")
    channels_first = shape[0] in _MODES and not (takes_pixels and shape[2] in _MODES)
    channels, height, width = shape if channels_first else (shape[2], *shape[:2])
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # convert() would clip 16-bit grey, not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":  # Pillow warns if a transparent palette goes straight to RGB
        image = image.convert("RGBA")
    resized = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    pixels: Array = np.asarray(resized).reshape(height, width, channels)
    if not takes_pixels:
        means, deviations = normalization(mean, std, channels)
        pixels = (pixels.astype(np.float32) / 255 - means) / deviations
    elif mean is not None or std is not None:
        raise TosacError(f"The input {wanted} takes raw pixels, so mean and std cannot apply. Leave them out.")
    return pixels.transpose(2, 0, 1) if channels_first else pixels


def normalization(mean: PerChannel, std: PerChannel, channels: int) -> tuple[Array, Array]:
    means, deviations = _per_channel("mean", mean, 0, channels), _per_channel("std", std, 1, channels)
    if not (deviations > 0).all() or not np.isfinite(means + deviations).all():
        raise TosacError(f"mean is {mean} and std is {std}. Give finite values, and for std values above 0.")
    return means, deviations


def _per_channel(name: str, given: PerChannel, default: float, channels: int) -> Array:
    values = np.asarray(default if given is None else given, np.float32).ravel()
    if values.size not in (1, channels):
        raise TosacError(f"{name} has {values.size} values for {channels} channels. Give one, or one for each channel.")
    return np.resize(values, channels)
