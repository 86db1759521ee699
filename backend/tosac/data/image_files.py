"""Read the pictures in a file, upright and with all their bits."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from tosac.data.deep_colour import read_deep_colour
from tosac.frontend.capture.silence import silenced
from tosac_schemas.errors import TosacError, is_out_of_memory
from tosac_schemas.graph import Array

# Keys of an image's `info`.
DEEP_PLANES = "tosac_deep_planes"  # red, green, blue and any alpha, as images of 16 bits
WHITE = "tosac_white"

# Pillow only recognizes these, or for EPS runs the file as a program.
_UNREAD = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_ONE_PICTURE = ("MPO", "PSD")  # Their other frames are previews, depth maps or layers.
_SIGNED = 2  # TIFF's sample format


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _UNREAD]


@functools.cache
def image_suffixes() -> set[str]:
    return {suffix for suffix, name in Image.registered_extensions().items() if name in _formats()}


def is_image(file: Path) -> bool:
    """Whatever its suffix. Any bytes may pass for a format that has no signature, so those do not count."""
    with_signatures = [name for name in _formats() if Image.OPEN[name][1]]
    with suppress(Exception), silenced(), Image.open(file, formats=with_signatures):
        return True
    return False


def read_images(file: Path) -> Iterator[Image.Image]:
    """Each page or frame. A suffix can lie, so the format comes from the bytes."""
    try:
        with file.open("rb") as stream:
            with silenced():
                image = Image.open(stream, formats=_formats())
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
    deep_colour = read_deep_colour(image, file)
    if deep_colour is not None:
        planes = _upright_planes(deep_colour, image)  # before loading, at which a TIFF forgets its orientation
        picture = upright(image)
        picture.info[DEEP_PLANES] = planes
        return picture
    picture = upright(image)
    if picture.mode.startswith("I"):
        picture.info[WHITE] = _white(image)
    return picture


def _white(image: Image.Image) -> float:
    """Of a grey image of integers."""
    tags = getattr(image, "tag_v2", {})
    if _SIGNED in tags.get(Tag.SampleFormat, ()):
        return math.inf
    bits: int = tags.get(Tag.BitsPerSample, (16,))[0]
    return (1 << bits) - 1


def upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # Viewers too show a photograph whose EXIF block is damaged.
        return ImageOps.exif_transpose(image)
    return image.copy()


def _upright_planes(pixels: Array, image: Image.Image) -> list[Image.Image]:
    planes = [Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[-1])]
    with suppress(Exception):  # It has no orientation, or a damaged EXIF block.
        for plane in planes:
            plane.getexif()[Tag.Orientation] = image.getexif()[Tag.Orientation]
    return [upright(plane) for plane in planes]
