"""Find and read data files. Nothing here unpickles."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tosac.frontend.silence import silenced
from tosac_schemas.errors import TosacError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
_SUFFIXES = (".npy", ".npz", ".pt", ".pth", *IMAGE_SUFFIXES)


def find_files(path: Path) -> list[Path]:
    """The file itself, or the data files in and below a folder, sorted and without hidden ones."""
    if not path.exists():
        raise TosacError(f"There is no file or folder {path}. Check the path to the data.")
    candidates = [path]
    if path.is_dir():
        candidates = [f for f in path.rglob("*") if not any(part[0] == "." for part in f.relative_to(path).parts)]
    files = sorted(file for file in candidates if file.suffix.lower() in _SUFFIXES and file.is_file())
    if not files:
        raise TosacError(f"Found no data in {path}. Give a file, or a folder of files, of type {', '.join(_SUFFIXES)}.")
    return files


def read_file(file: Path) -> Any:
    """An image, an array, or arrays in lists, tuples and dicts."""
    suffix = file.suffix.lower()
    try:
        if suffix in IMAGE_SUFFIXES:
            with Image.open(file, formats=("JPEG", "PNG", "WEBP", "BMP", "GIF")) as image:  # extensions can lie
                return image.copy()
        if suffix == ".npy":
            return np.load(file, mmap_mode="r", allow_pickle=False)
        if suffix == ".npz":
            with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
                unnamed = archive.files == [f"arr_{index}" for index in range(len(archive.files))]
                return tuple(archive.values()) if unnamed else dict(archive)
        with silenced():
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # each decoder has errors of its own for damaged bytes
        if isinstance(error, OSError) and error.strerror:
            raise TosacError(f"Cannot read {file}: {error.strerror}.") from error
        if suffix in IMAGE_SUFFIXES:
            raise TosacError(f"{file} is damaged, too large or not an image. Replace or remove it.") from error
        raise TosacError(
            f"{file} is damaged, or holds Python objects, which are never unpickled. "
            f"Save it again with only {'numeric arrays' if suffix.startswith('.np') else 'tensors'} in it."
        ) from error


def by_method(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """Each method's data is a file or a folder of its name."""
    layout = f"a file or a folder for each method, named {' and '.join(names)}"
    if not (folder := folder.expanduser()).is_dir():
        raise TosacError(f"{folder} is not a folder. The data for several methods is a folder with {layout}.")
    found: dict[str, Path] = {}
    for path in sorted(path for path in folder.iterdir() if path.name[0] != "."):
        if path.stem not in names or path.stem in found:
            raise TosacError(f"{path} is the data of no method, or a second one's. {folder} must hold only {layout}.")
        found[path.stem] = path
    return found
