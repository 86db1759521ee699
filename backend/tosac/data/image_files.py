"""Read the pictures in a file, upright and with all their bits."""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageOps

from tosac.frontend.capture.silence import silenced
from tosac_schemas.errors import TosacError, is_out_of_memory

LOW_BYTES, WHITE = "tosac_low_bytes", "tosac_white"  # keys of an image's `info`
# Pillow only recognizes these, or for EPS runs the file as a program.
_UNREAD = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_ONE_PICTURE = ("MPO", "PSD")  # Their other frames are previews, depth maps or layers.
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _SIGNED = 258, 339, 2  # as TIFF numbers them


@functools.cache
def image_formats() -> dict[str, str]:
    """By suffix."""
    known = Image.registered_extensions() | {".mpo": "JPEG"}
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _UNREAD}


def read_images(file: Path) -> Iterator[Image.Image]:
    """Each page or frame. A suffix can lie, so the format comes from the bytes."""
    try:
        with file.open("rb") as stream:
            with silenced():
                image = Image.open(stream, formats=[name for name in Image.ID if name not in _UNREAD])
                count = 1 if image.format in _ONE_PICTURE else getattr(image, "n_frames", 1)
            for index in range(count):
                with silenced():
                    picture = _picture(image, file, index)
                yield picture
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise TosacError(f"{file} has more than {limit:,} pixels, the limit for an image. Scale it down.") from error
    except Exception as error:  # each decoder has errors of its own for damaged bytes
        if is_out_of_memory(error):
            raise
        if isinstance(error, OSError) and error.strerror:
            raise TosacError(f"Cannot read {file}: {error.strerror}.") from error
        raise TosacError(f"{file} is damaged or not an image. Replace or remove it.") from error


def _picture(image: Image.Image, file: Path, index: int) -> Image.Image:
    if index:
        image.seek(index)
    low_bytes = _low_bytes(file, index) if image.format in ("PNG", "TIFF") and _has_deep_colour(image) else None
    picture = upright(image)
    if low_bytes:
        picture.info[LOW_BYTES] = low_bytes
    if picture.mode.startswith("I"):
        tags = getattr(image, "tag_v2", {})
        is_signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
        picture.info[WHITE] = math.inf if is_signed else 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    return picture


def upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # Viewers too show a photograph whose EXIF block is damaged.
        return ImageOps.exif_transpose(image)
    return image.copy()


def _has_deep_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    return bool(tiles) and all(re.fullmatch("RGB[AX]?;16[BLN]", _raw_mode(tile[3])) for tile in tiles)


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _low_bytes(file: Path, index: int) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    with Image.open(file) as image:
        image.seek(index)
        for number, tile in enumerate(image.tile):
            mode = _raw_mode(tile.args)
            swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
            image.tile[number] = tile._replace(
                args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            )
        return upright(image)
