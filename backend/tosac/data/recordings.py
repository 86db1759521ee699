"""Read a recording, and bring it to the model's channels and sample rate."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tosac.data.reading import Reading
from tosac.data.series import Series
from tosac.frontend.capture.limits import check_data_bytes
from tosac.ir.signature import InputTensor
from tosac_schemas.errors import TosacError

_KILOHERTZ_RATIO = 500  # of 8000 Hz to a rate of 16, which can only have meant kHz


def is_recording(file: Path) -> bool:
    """Whether libsndfile knows its header. Given the name too, it would take any bytes in an .au file for sound."""
    import soundfile

    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream):
            return True
    except (soundfile.LibsndfileError, OSError):
        return False


def read_recording(file: Path) -> Series:
    """From -1 to 1 whatever the file's bit depth, as torchaudio and librosa give it."""
    import soundfile

    try:
        with file.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            check_data_bytes(file, sound.frames * sound.channels * np.float32().itemsize)
            values = sound.read(sound.frames, dtype="float32", always_2d=True)
            return Series(values, file.name, sample_rate=sound.samplerate)
    except (soundfile.LibsndfileError, ValueError) as error:
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise TosacError(f"{file} is damaged or not a recording ({reason}). Save it again as WAV or FLAC.") from error


def fit_recording(recording: Series, wanted: InputTensor, axes: list[int], place: str, reading: Reading) -> Series:
    """`axes` are the sizes above 1 of a frame."""
    import soxr

    assert recording.sample_rate
    values = recording.values
    channels = values.shape[1]
    if len(axes) > 2 or (len(axes) == 2 and channels not in axes):
        raise TosacError(
            f"{place} has {channels} channel{'s' if channels > 1 else ''}, which the input {wanted} has no axis for. "
            "Save it with the model's channels. If the model takes features such as MFCCs, give those as arrays."
        )
    if reading.sample_rate is None:
        raise TosacError(
            f"{place} was recorded at {recording.sample_rate} Hz, and the sample rate that the model was trained on "
            f"is not known. {reading.asking_for('sample_rate')}"
        )
    if recording.sample_rate >= _KILOHERTZ_RATIO * reading.sample_rate:
        raise TosacError(
            f"{place} was recorded at {recording.sample_rate} Hz, and sample_rate is only {reading.sample_rate}. "
            "Give it in hertz, such as 16000."
        )
    takes_one_step = axes == [channels]
    if len(axes) < 2 and not takes_one_step:
        values = values.mean(axis=1, keepdims=True)
    if recording.sample_rate != reading.sample_rate:
        check_data_bytes(place, values.nbytes * reading.sample_rate // recording.sample_rate)
        values = soxr.resample(values, recording.sample_rate, reading.sample_rate)
    return replace(recording, values=values, sample_rate=reading.sample_rate)
