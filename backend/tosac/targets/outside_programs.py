"""Running a vendor's program that turns files into a file."""

import subprocess
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from tosac.runtime.disk import in_temporary_files, temporary_folder
from tosac_schemas.errors import TosacError


def result_of(title: str, command: Sequence[str], files: Mapping[str, bytes], result: str, timeout: float) -> bytes:
    """Runs it in a folder of its own that holds `files`, and returns the file `result`.

    An error begins with `title`, and has no full stop.
    """
    with temporary_folder("program") as folder:
        with in_temporary_files():
            for name, data in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(data)
        try:
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise TosacError(f"{title} did not finish in {timeout:g} s") from None
        except OSError as error:
            raise TosacError(f"{title} cannot be started: {error.strerror}") from None
        path = Path(folder, result)
        written = path.read_bytes() if path.is_file() else b""
    if written and not done.returncode:  # A program that reaps its children sees no exit code.
        return written
    last_lines = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()[-3:]
    reason = textwrap.shorten("; ".join(last_lines), 500).rstrip(".") or "it gave no reason"
    how = f"failed with exit code {done.returncode}" if done.returncode else "wrote no result"
    raise TosacError(f"{title} {how}: {reason}")
