"""VGF files for Arm's neural GPUs, made from `.tosa` files by Arm's own converter."""

import importlib.util
import shutil
from pathlib import Path

from tosac.targets.outside_programs import result_of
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
    try:
        return result_of("Arm's model converter", command, {"model.tosa": tosa}, "model.vgf", _SECONDS)
    except TosacError as error:
        raise TosacError(f"{error}. Without the vgf format, you get the file that it was handed, {name}.") from None
