"""Colour of 16 bits in PNG and TIFF files, of which Pillow keeps only eight."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from tosac_schemas.graph import Array

_PNG_BIT_DEPTH = 24  # the byte of the header that holds it
_PREMULTIPLIED_ALPHA = 1  # as TIFF numbers these
_SEPARATE_PLANES = 2


def read_deep_colour(image: Image.Image, file: Path) -> Array | None:
    """The page that `image` is at, as it is stored: [height, width, RGB or RGBA]. None if it has no such colour."""
    if image.mode not in ("RGB", "RGBA"):
        return None
    if image.format == "PNG":
        return _from_png(image, file)
    if image.format == "TIFF":
        return _from_tiff(image, file)
    return None


def _from_png(image: Image.Image, file: Path) -> Array | None:
    data = file.read_bytes()
    if data[_PNG_BIT_DEPTH] != 16 or getattr(image, "is_animated", False):
        return None
    from imagecodecs import png_decode

    pixels: Array = png_decode(data)
    if pixels.shape[-1] == 2:  # grey with alpha
        return pixels[..., [0, 0, 0, 1]]
    return pixels


def _from_tiff(image: Image.Image, file: Path) -> Array | None:
    tags = getattr(image, "tag_v2", {})
    if 16 not in tags.get(Tag.BitsPerSample, ()) or _PREMULTIPLIED_ALPHA in tags.get(Tag.ExtraSamples, ()):
        return None
    from imagecodecs import tiff_decode

    pixels: Array = tiff_decode(file.read_bytes(), index=image.tell())
    if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES:
        pixels = np.moveaxis(pixels, 0, -1)
    return pixels[..., : len(image.getbands())]
