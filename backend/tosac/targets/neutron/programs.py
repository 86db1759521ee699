"""The programs of NXP's eIQ Neutron SDK."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from tosac.targets.outside_programs import result_of

# The present name first. The SDK's Python package spells its commands with an underscore.
COMPILERS = ("neutron-compiler", "neutron_compiler", "neutron-converter", "neutron_converter")
RUNNERS = ("neutron-runner", "neutron_runner")


def find_program(names: Sequence[str]) -> Path | None:
    found = next(filter(None, map(shutil.which, names)), None)
    return Path(found).absolute() if found else None


def run_program(
    program: Path, arguments: Sequence[str], files: Mapping[str, bytes], result: str, timeout: float
) -> bytes:
    return result_of(f"NXP's {program.name}", [str(program), *arguments], files, result, timeout)
