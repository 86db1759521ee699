"""Find the data files in a folder, and say which files were passed over."""

from collections.abc import Collection, Iterator
from pathlib import Path

from tosac.frontend.data.files import ARRAY_SUFFIXES
from tosac.frontend.data.image_files import image_formats
from tosac.frontend.data.reading import Reading
from tosac.frontend.data.series import AUDIO_SUFFIXES, listed
from tosac.frontend.data.tables import TABLE_SUFFIXES
from tosac.runtime.disk import as_path
from tosac_schemas.errors import TosacError

_LITTER = (".ds_store", "thumbs.db", "desktop.ini")  # which file managers write, as macOS does names with ._
_KINDS = "arrays (.npy, .npz, .pt), images, recordings (.wav, .flac) or tables (.csv, .tsv)"


def find_files(path: Path, takes_images: bool, reading: Reading) -> list[Path]:
    """The file itself, or the data files in and below a folder, in the order in which they are to be read."""
    if not path.exists():
        raise TosacError(f"There is no file or folder {path}. Check the path to the data.")
    every = list(_walk(path, {path.resolve()})) if path.is_dir() else [path]
    readable = [file for file in every if file.is_file() and (file is path or file.name[0] != ".")]
    images, lone_text = tuple(image_formats()), (".txt",) * path.is_file()
    # Beside arrays or images, a recording is their source and a table their labels.
    kinds = (*ARRAY_SUFFIXES, *images * takes_images), AUDIO_SUFFIXES, (*TABLE_SUFFIXES, *lone_text), images
    files = next(filter(None, ([file for file in readable if file.suffix.lower() in kind] for kind in kinds)), None)
    names = {file: file.relative_to(path).as_posix() if file is not path else file.name for file in sorted(every)}
    if not files:
        found = f", only {listed(list(names.values()), 3)}" if every and path.is_dir() else ""
        raise TosacError(f"Found no data in {path}{found}. Give a file, or a folder of files, with {_KINDS}.")
    used = set(files)
    if skipped := [name for file, name in names.items() if file not in used]:
        reading.remark(f"In the data's folder, these were not read as samples: {listed(skipped, 5)}.")
    if reading.is_streaming:
        from natsort import natsorted

        return natsorted(sorted(files), key=lambda file: file.with_suffix("").parts)
    return sorted(files)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Through links too. A hidden folder, and a link to one that is read anyway, come out as they are."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise TosacError(f"Cannot read {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.name.lower() in _LITTER or entry.name.startswith("._"):
            continue
        if not entry.is_dir() or entry.name[0] == ".":
            yield entry
        elif (real := entry.resolve()) == folder.resolve() / entry.name:
            yield from _walk(entry, visited)
        elif any(real.is_relative_to(each) or each.is_relative_to(real) for each in visited):
            yield entry
        else:
            visited.add(real)
            yield from _walk(entry, visited)


def by_method(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """Each method's data is a file or a folder of its name."""
    layout = f"a file or a folder for each method, named {' and '.join(names)}"
    if not (folder := as_path(folder)).is_dir():
        raise TosacError(f"{folder} is not a folder. The data for several methods is a folder with {layout}.")
    found: dict[str, Path] = {}
    for path in sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in _LITTER):
        if path.stem not in names or path.stem in found:
            raise TosacError(f"{path} is the data of no method, or a second one's. {folder} must hold only {layout}.")
        found[path.stem] = path
    return found
