"""VGF files for Arm's neural GPUs, made from `.tosa` files by Arm's own converter."""

import importlib.util
import shutil
import subprocess
import textwrap
from pathlib import Path

from tosac.runtime.disk import in_temporary_files, temporary_folder
from tosac_schemas.errors import TosacError

_SECONDS = 600


def find_converter() -> str:
    """The program itself. The package's script would run it as a grandchild, which a timeout could not end."""
    package = importlib.util.find_spec("model_converter")
    folder = package and package.origin and Path(package.origin).parent / "binaries" / "bin"
    if not folder or not (program := shutil.which("model-converter", path=folder)):
        raise TosacError('The vgf format needs Arm\'s model converter. Run `pip install "tosac[vgf]"`.')
    return program


def vgf_of(tosa: bytes, name: str) -> bytes:
    """It has the same ports. `name` is that of the `.tosa` file, for an error."""
    command = [find_converter(), "--input", "model.tosa", "--output", "model.vgf"]
    advice = "Without the vgf format, you get the file that it was handed."
    with temporary_folder("vgf") as folder:
        with in_temporary_files():
            Path(folder, "model.tosa").write_bytes(tosa)
        try:
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise TosacError(f"Arm's model converter did not finish {name} in {_SECONDS} s. {advice}") from None
        except OSError as error:
            raise TosacError(f"Arm's model converter cannot be started: {error.strerror}. {advice}") from error
        result = Path(folder, "model.vgf")
        data = result.read_bytes() if result.exists() else b""
    if done.returncode or not data:  # A program that reaps its children sees no exit code.
        log = (done.stderr + done.stdout).decode(errors="replace")
        reason = textwrap.shorten(log, 400).rstrip(".") or f"exit code {done.returncode}"
        raise TosacError(f"Arm's model converter failed on {name}: {reason}. {advice}")
    return data
