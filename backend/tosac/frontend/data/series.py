"""Recordings and tables, and how they are cut into a model's frames."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tosac.frontend.data.reading import Reading
from tosac.frontend.limits import check_data_bytes
from tosac.ir.signature import InputTensor
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array

AUDIO_SUFFIXES = (".wav", ".wave", ".flac", ".aif", ".aiff", ".ogg", ".opus", ".mp3")


@dataclass(frozen=True)
class Series:
    values: Array  # [steps, channels]
    title: str  # for remarks, so without a folder
    names: tuple[str, ...] = ()  # of a table's columns, if it has a header
    left_out: tuple[str, ...] = ()  # its columns of text
    sample_rate: int | None = None  # of a recording


def read_recording(file: Path) -> Series:
    """From -1 to 1 whatever the file's bit depth, as torchaudio and librosa give it."""
    import soundfile

    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            check_data_bytes(file, sound.frames * sound.channels * np.float32().itemsize)
            values, rate = sound.read(sound.frames, dtype="float32", always_2d=True), sound.samplerate
    except (soundfile.LibsndfileError, ValueError) as error:
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise TosacError(f"{file} is damaged or not a recording ({reason}). Save it again as WAV or FLAC.") from error
    return Series(values, file.name, sample_rate=rate)


def long_array(array: Any, row: tuple[int, ...], is_streaming: bool) -> Series | None:
    """If it can only be several frames on end. Most arrays of a wrong shape are mistakes, and must stay errors."""
    found, frame = ([size for size in shape if size > 1] for shape in (array.shape, row))
    if len(found) == 1 and len(frame) <= 1 and (is_streaming or array.ndim == 1):
        channels, is_by_channel = 1, False
    elif is_streaming and len(found) == len(frame) == 2 and min(found) in frame:
        channels, is_by_channel = min(found), found[0] < found[1]
    else:
        return None
    if math.prod(found) < 2 * math.prod(frame):
        return None
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.dtype is torch.bfloat16 else array).detach().to_dense().cpu().numpy()
    return Series(array.reshape(channels, -1).T if is_by_channel else array.reshape(-1, channels), "the array")


def frames(series: Series, wanted: InputTensor, row: tuple[int, ...], place: str, reading: Reading) -> Iterator[Array]:
    """Each has the shape `row`. They follow each other without overlap."""
    if series.sample_rate:
        reading.check_rate(series.sample_rate, place)
    reading.check_columns(series.names, place)
    values = _with_channels_for(series, wanted, row, place)
    length, channels = math.prod(row) // values.shape[1], values.shape[1]
    if reading.is_streaming and 1 < length < math.prod(wanted.shape) // channels:
        raise TosacError(f"{place} is one stream, but the model takes a batch of them, {wanted}. Give arrays instead.")
    if len(values) < (1 if series.sample_rate else length):
        unit = "samples" if series.sample_rate else "rows"
        raise TosacError(f"{place} has {len(values)} {unit}, and the input {wanted} needs {length}. Give more.")
    if series.left_out:
        reading.remark(f"These columns of {series.title} hold no numbers and were left out: {listed(series.left_out)}.")
    rest = len(values) % length
    if rest and not series.sample_rate:  # Silence can fill a recording's last frame, but a sensor has no such value.
        reading.remark(f"The last {rest} rows of {series.title} do not fill a frame of {length} and were left out.")
        values = values[:-rest]
    is_by_channel = [size for size in row if size > 1] == [channels, length]
    for start in range(0, len(values), length):
        frame = values[start : start + length]
        frame = np.pad(frame, ((0, length - len(frame)), (0, 0))) if len(frame) < length else frame
        yield _typed(frame.T if is_by_channel else frame, wanted, bool(series.sample_rate)).reshape(row)


def _with_channels_for(series: Series, wanted: InputTensor, row: tuple[int, ...], place: str) -> Array:
    values, axes = series.values, [size for size in row if size > 1]
    channels = values.shape[1]
    if len(axes) == 2 and axes[0] == axes[1] == channels:
        raise TosacError(f"Either axis of the input {wanted} could be the time in {place}. Give arrays instead.")
    if (channels == 1 and len(axes) <= 1) or (channels in axes and len(axes) <= 2):
        return values
    if series.sample_rate and len(axes) <= 1 and (values == values[:, :1]).all():  # mono that was saved as stereo
        return values[:, :1]
    if series.sample_rate:
        raise TosacError(
            f"{place} has {channels} channel{'s' * (channels > 1)}, which the input {wanted} has no axis for. "
            "Save it with the model's channels. If the model takes features such as MFCCs, give those as arrays."
        )
    names = f" ({listed(series.names)})" if series.names else ""
    text = f" These hold no numbers: {listed(series.left_out)}." if series.left_out else ""
    hint = " With decimal commas, separate the columns by semicolons." if not series.names else ""
    raise TosacError(
        f"{place} has {channels} column{'s' * (channels > 1)} of numbers{names}, which the input {wanted} has no axis "
        f"for.{text} Keep only the model's own columns, with no time or label.{hint}"
    )


def _typed(frame: Array, wanted: InputTensor, is_audio: bool) -> Array:
    """Text has no types, so whole numbers suit an integer input. Anything else is refused later, by its type."""
    if is_audio:
        return np.rint(frame * 32768).clip(-32768, 32767).astype(np.int16) if wanted.dtype == torch.int16 else frame
    takes_integers = not wanted.dtype.is_floating_point and not wanted.dtype.is_complex
    is_whole = takes_integers and frame.dtype == np.float64 and ((frame == frame.round()) & (abs(frame) < 2**53)).all()
    return frame.astype(np.int64) if is_whole else frame


def listed(names: tuple[str, ...] | list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
