"""Single files and temporary folders, in ways that lose nothing when the disk is full or a file is in use."""

import contextlib
import ntpath
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from tosac.runtime.janitor import if_killed
from tosac_schemas.errors import TosacError

_IS_WINDOWS = os.name == "nt"
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)


def as_path(given: object) -> Path:
    """A user's path with ~ expanded, which need not exist but can be looked up."""
    if not isinstance(given, str | os.PathLike):
        raise TosacError(f"A path is needed here, not a {type(given).__name__}.")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's fails on a name such as ~old)
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError) as error:
        raise TosacError(f"Cannot use the path {str(path)!r}: {getattr(error, 'strerror', error)}.") from error
    return path


def refuse_to_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    """An input may be a folder, and then all its files count. A link is the file that it leads to."""
    if not output.exists():
        return
    for given in inputs:
        files = given.rglob("*") if given.is_dir() else [given]
        if any(file.is_file() and file.samefile(output) for file in files):
            raise TosacError(f"{output} is an input, and would be overwritten. Choose another path for the output.")


def write_file(path: str | Path, data: bytes, what: str) -> None:
    """Completely or not at all, so a failure leaves the earlier file as it was."""
    check_name(as_path(path).absolute())
    file = Path(os.path.realpath(as_path(path)))
    draft = file.parent / f".tosac-{uuid.uuid4().hex}"
    try:
        if file.exists() and not file.is_file():
            raise TosacError(f"{file} is not a regular file. Give {what} another name.")
        file.parent.mkdir(parents=True, exist_ok=True)
        with if_killed("os:unlink", draft):
            write_through(draft, data)
            with contextlib.suppress(OSError):  # there may be no earlier file
                shutil.copymode(file, draft)
            move(draft, file)
    except OSError as error:
        raise TosacError(f"Cannot write {what} to {file}: {reason(error)}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_through(file: Path, data: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())  # some file systems report a full disk only now


def move(source: Path, destination: Path) -> None:
    """Windows refuses while either file is open, as it is for a moment under a reader or a virus scanner."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(pause)
    source.replace(destination)


def reason(error: OSError) -> str:
    is_moving = isinstance(error, PermissionError) and error.filename2
    return f"{error.strerror or error}" + (f" ({error.filename} may be open in another program)" if is_moving else "")


def check_name(file: Path) -> None:
    """On Windows a write to aux.h or nul.npz would go to a device, and one to a:b into a hidden stream."""
    if not _IS_WINDOWS:
        return
    is_reserved = getattr(ntpath, "isreserved", lambda name: PureWindowsPath(name).is_reserved() or ":" in name)
    if names := [name for name in file.parts[1:] if is_reserved(name)]:
        raise TosacError(f"Windows reserves the name {names[0]}. Choose another path, or another name= (--name).")


@contextlib.contextmanager
def in_temporary_files() -> Iterator[None]:
    """Around writes to the system's temporary folder, which the user never named."""
    try:
        yield
    except OSError as error:
        raise TosacError(
            f"Cannot use the temporary folder: {reason(error)}. Free some space, or set TMPDIR to another folder."
        ) from error


@contextlib.contextmanager
def temporary_folder(purpose: str) -> Iterator[str]:
    with in_temporary_files():
        folder = Path(tempfile.gettempdir(), f"tosac-{purpose}-{uuid.uuid4().hex}")
    with if_killed("shutil:rmtree", folder, True):  # The janitor learns the name before the folder is there.
        try:
            with in_temporary_files():
                folder.mkdir(mode=0o700)
            yield str(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
