"""Boards as data: tosac's own in boards.toml, and a user's in a file of the same keys."""

import functools
import importlib.resources
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from tosac.targets.cpus import Core
from tosac.targets.ethos_u.vela_config import SYSTEM_KEYS, external_clock_scales, fault_in_setting
from tosac.targets.sizes import parse_size
from tosac_schemas.errors import TosacError, did_you_mean

_Size = Annotated[int, BeforeValidator(parse_size)]
_Clock = Annotated[float, Field(gt=0, lt=1e5)]


def _as_section(name: str) -> str:
    """It goes into C and assembly as it is."""
    if not re.fullmatch(r"[\w.$]+", name, re.ASCII):
        raise ValueError(f"{name!r} is no section's name, which has letters, digits, dots, _ and $")
    return name


_Section = Annotated[str, AfterValidator(_as_section)]


class Sections(BaseModel):
    """Of the linker script of the board's kit."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    weights: _Section | None = None
    weights_in_sram: _Section | None = None
    cpu_constants: _Section | None = None
    arena: _Section | None = None


class Board(BaseModel):
    """docs/boards.md describes each key."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    name: str
    base: str | None = None
    target: str
    description: str = ""
    clock_mhz: _Clock | None = None
    cpu: Core | None = None
    cpu_clock_mhz: _Clock | None = None
    system_config: str | None = None
    system: dict[str, str | int | float] = {}
    memory_mode: str | None = None
    weights_in_flash: bool = False
    sram: _Size | None = None
    flash: _Size | None = None
    sections: Sections = Sections()
    sources: dict[str, str] = {}

    @field_validator("sections", mode="before")
    @classmethod
    def _has_known_sections(cls, sections: object) -> object:
        known = Sections.model_fields
        for key in sections if isinstance(sections, Mapping) else ():
            if key not in known:
                hint = did_you_mean(str(key), known) or f" Its keys are {', '.join(known)}."
                raise ValueError(f"it cannot have the key {key!r}.{hint}")
        return sections

    @field_validator("system")
    @classmethod
    def _has_known_keys(cls, system: dict[str, str | int | float]) -> dict[str, str | int | float]:
        """Vela would ignore a misspelt one."""
        for key, value in system.items():
            if key == "core_clock":
                raise ValueError("give clock_mhz in place of core_clock")
            if fault := fault_in_setting(key, str(value), SYSTEM_KEYS):
                raise ValueError(f"{key} cannot be {value!r}. {fault}")
        return system

    @field_validator("system")
    @classmethod
    def _has_its_memories_speeds(
        cls, system: dict[str, str | int | float], info: ValidationInfo
    ) -> dict[str, str | int | float]:
        """The estimate would be for the memory of Arm's reference system, which the board did not ask for."""
        if info.data.get("system_config"):
            return system
        for key in external_clock_scales(system):
            if key not in system:
                raise ValueError(
                    f"it names a memory without its speed. Add system.{key}, or a system_config that has it"
                )
        return system


@functools.cache
def known_boards() -> dict[str, Board]:
    tables = tomllib.loads(importlib.resources.files(__package__).joinpath("boards.toml").read_text("utf-8"))
    boards: dict[str, Board] = {}
    for name, keys in tables.items():
        boards[name] = Board(name=name, **_with_its_base(keys, boards))
    return boards


def _with_its_base(keys: Mapping[str, Any], boards: Mapping[str, Board]) -> dict[str, Any]:
    """A key replaces the base's whole, but for `sections` and `sources`, which are added to it."""
    if "base" not in keys:
        return dict(keys)
    name = str(keys["base"]).strip().lower()
    if name not in boards:
        raise _no_such_board(keys["base"], boards)
    inherited = boards[name].model_dump(exclude_unset=True, exclude={"name"})
    merged = inherited | dict(keys) | {"base": name}
    for key in ("sections", "sources"):
        if isinstance(keys.get(key), Mapping):
            merged[key] = inherited.get(key, {}) | dict(keys[key])
    return merged


def _no_such_board(given: object, boards: Mapping[str, Board]) -> TosacError:
    hint = did_you_mean(str(given).strip().lower(), boards, 0.4)
    return TosacError(f"There is no board {given!r}.{hint} `tosac boards` lists them.")


def checked_when_linking(models_section: str) -> list[str]:
    """The sections whose lack in the linker script fails the link of a model that lies in this one.

    Only the kits' are checked, since a user's own script may give its output section the name that tosac_kit.h takes
    for a lack. The arena's is checked only if it is an identifier: the scripts' own `.bss*` takes most others.
    """
    for board in known_boards().values():
        kit = board.sections
        # On an Ethos-U, weights in SRAM lie only where the firmware puts them.
        if models_section == (kit.weights or kit.weights_in_sram) and (kit.weights or "neutron" in board.target):
            return [models_section, kit.arena] if kit.arena and kit.arena.isidentifier() else [models_section]
    return []


def with_more_flash(board: Board, nbytes: int) -> Board | None:
    """The same board with a flash that holds that much, which is an external one."""
    for other in known_boards().values():
        if other.base == (board.base or board.name) and (other.flash or 0) >= nbytes > (board.flash or 0):
            return other
    return None


def find_board(given: object) -> Board:
    """From a name, the path of a TOML file, or that file's keys."""
    if isinstance(given, Board):
        return given
    if isinstance(given, Mapping):
        return _checked({"name": "your board", **given}, "The board")
    if not isinstance(given, str | Path):
        raise TosacError(
            f"board= takes a name, a dict, or the path of a .toml or .cbuild-mlops.yml file, not {given!r}."
        )
    name, path = str(given).strip().lower(), Path(given).expanduser()
    if name in known_boards():
        return known_boards()[name]
    if not path.suffix and not path.is_file():
        raise _no_such_board(given, known_boards())
    try:
        keys = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TosacError(f"Cannot read the board in {path}: {error}. It must be TOML, saved as UTF-8.") from None
    return _checked({"name": path.stem, **keys}, f"The board in {path}")


def _checked(keys: Mapping[str, Any], subject: str) -> Board:
    for key in keys.keys() - Board.model_fields.keys():
        hint = did_you_mean(str(key), Board.model_fields) or f" Its keys are {', '.join(Board.model_fields)}."
        raise TosacError(f"{subject} cannot have the key {key!r}.{hint}")
    try:
        return Board.model_validate(_with_its_base(keys, known_boards()))
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not reason.endswith((".", "?")):
            reason += "."
        raise TosacError(f"{subject} is wrong at {first['loc'][0]}: {reason}") from None
