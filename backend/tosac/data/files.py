"""Read one data file. Nothing here unpickles."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from tosac.data.formats import DataKind, kind_of
from tosac.data.image_files import read_images
from tosac.data.recordings import read_recording
from tosac.data.tables import read_table
from tosac.frontend.capture.limits import check_data_bytes
from tosac.frontend.capture.silence import silenced
from tosac_schemas.errors import TosacError, is_out_of_memory


def read_file(file: Path) -> Any:
    """An iterator of images, a `Series`, an array, or arrays in lists, tuples and dicts."""
    suffix = file.suffix.lower()
    try:
        if suffix != ".npy":
            check_data_bytes(file, file.stat().st_size)
        match kind_of(file):
            case DataKind.ARRAYS:
                return _read_arrays(file, suffix)
            case DataKind.IMAGES:
                return read_images(file)
            case DataKind.RECORDINGS:
                return read_recording(file)
            case _:
                return read_table(file)
    except OSError as error:
        raise TosacError(f"Cannot read {file}: {error.strerror or error}.") from error


def _read_arrays(file: Path, suffix: str) -> Any:
    try:
        if suffix == ".npy":
            return np.load(file, mmap_mode="r", allow_pickle=False)
        if suffix == ".npz":
            with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
                check_data_bytes(file, sum(member.file_size for member in archive.zip.infolist()))
                unnamed = archive.files == [f"arr_{index}" for index in range(len(archive.files))]
                return tuple(archive.values()) if unnamed else dict(archive)
        with silenced():
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # each decoder has errors of its own for damaged bytes
        if isinstance(error, TosacError) or is_out_of_memory(error) or (isinstance(error, OSError) and error.strerror):
            raise
        raise TosacError(
            f"{file} is damaged, or holds Python objects, which are never unpickled. "
            f"Save it again with only {'numeric arrays' if suffix.startswith('.np') else 'tensors'} in it."
        ) from error
