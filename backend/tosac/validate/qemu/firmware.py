"""Building a saved bundle's C, as it lies in its folder, into firmware that serves `tosac validate`."""

import re
from pathlib import Path

from tosac.targets.cpus import WITH_HELIUM
from tosac.validate.qemu.board import BOARD_SOURCES, STAND_IN_DRIVER, START_UP, build_image
from tosac.validate.qemu.tools import ToolFailed
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import CpuEstimate, Manifest

_ETHOS_U = re.compile(r"ethos-u(\d+)-(\d+)")
_AS_IN_CMAKE = ("-ffp-contract=off", "-fno-fast-math")


def build_firmware(folder: Path, manifest: Manifest, image: Path) -> None:
    name = _name_of(manifest)
    operators = _operators_to_supply(manifest)
    arguments = [*model_arguments(folder, manifest), START_UP, BOARD_SOURCES / "qemu_main.c"]
    if operators:
        arguments += [f"./{file.name}" for file in sorted(folder.glob("*.c")) if file.name not in manifest.files]
    arguments += [
        f'-DQEMU_MODEL_HEADER="{name}_data.h"',
        f"-DQEMU_MODEL_VALIDATE={name}_validate",
        f"-DQEMU_MODEL_ARENA_BYTES={name.upper()}_ARENA_BYTES",
    ]
    if _ETHOS_U.match(manifest.target):
        arguments += [STAND_IN_DRIVER, f"-DQEMU_MODEL_FAST_MEMORY_BYTES={name.upper()}_FAST_MEMORY_BYTES"]
    try:
        build_image(arguments, folder, image)
    except ToolFailed as error:
        if missing := [each for each in operators if re.search(rf"undefined reference to .{each}\b", error.output)]:
            raise TosacError(
                f"The model has CPU operators that are yours to write: {', '.join(missing)}. {name}_data.h declares "
                f"them. Put a .c file that defines them in {folder}, and it is built with the rest."
            ) from None
        raise TosacError(f"The C in {folder} does not build. {error}") from None


def model_arguments(folder: Path, manifest: Manifest) -> list[str | Path]:
    """The bundle's sources and their flags, for a compiler that runs in its folder."""
    name = _name_of(manifest)
    has_helium = all(each.core in WITH_HELIUM for each in cpu_estimates(manifest))
    # A Cortex-M55 runs an M33's code too. So a core without Helium gets the kernels that it would ship with.
    core = "cortex-m55" if has_helium else "cortex-m33"
    arguments: list[str | Path] = [f"-mcpu={core}", "-mfloat-abi=hard", "-O2", "-g1", *_AS_IN_CMAKE, "-I."]
    arguments += ["-include", "qemu_board.h", "-DTOSAC_CPU_CYCLES()=qemu_instructions()"]
    arguments += ["-DTOSAC_NO_KIT_SECTIONS", f"-D{name.upper()}_DATA_ATTRIBUTES="]  # All of it is in RAM.
    arguments += [f"-D{name.upper()}_TYPED_PORTS="]
    if npu := _ETHOS_U.match(manifest.target):
        arguments += [f"-DETHOSU{npu[1]}", f"-DETHOSU_MACS={npu[2]}"]
    at_the_top = [file for file in manifest.files if re.fullmatch(r"\w+\.c", file)]
    return [*arguments, *at_the_top, f"validate/{name}_validate.c"]


def cpu_estimates(manifest: Manifest) -> list[CpuEstimate]:
    estimates = [manifest.cpu, *(method.cpu for method in manifest.methods.values())]
    return [each for each in estimates if each]


def _name_of(manifest: Manifest) -> str:
    if manifest.firmware is None:
        raise TosacError("The bundle has no C to validate. Compile it for an Ethos-U or a Cortex-M, with --format c.")
    return manifest.firmware.name


def _operators_to_supply(manifest: Manifest) -> list[str]:
    assert manifest.firmware
    return [name for method in manifest.firmware.methods.values() for name in method.users_operators]
