"""What a target is configured with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tosac.targets.boards import Board
from tosac_schemas.errors import TosacError


@dataclass(frozen=True)
class VelaOptions:
    """`config` is an .ini file to use instead of Arm's, `flags` go to Vela as they are, and `timeout` is in seconds."""

    system_config: str | None = None
    memory_mode: str | None = None
    config: str | Path | None = None
    flags: Sequence[str] = ()
    timeout: float = 600

    def __post_init__(self) -> None:
        flags: object = [self.flags] if isinstance(self.flags, str) else self.flags
        if not isinstance(flags, Sequence) or not all(isinstance(flag, str) for flag in flags):
            raise TosacError(f'Vela\'s flags are a list of strings, such as ["--optimise=Size"], not {self.flags!r}.')
        if isinstance(self.flags, str):
            object.__setattr__(self, "flags", (self.flags,))
        if not isinstance(self.timeout, int | float) or not self.timeout >= 0:
            raise TosacError(f"Vela's timeout is a number of seconds, not {self.timeout!r}.")
        for name, kind in (("system_config", str), ("memory_mode", str), ("config", str | os.PathLike)):
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise TosacError(f"Vela's {name} is a string, not {value!r}.")


@dataclass(frozen=True)
class Settings:
    npu_compiler: bool = True
    formats: Sequence[str] = ()
    vela: VelaOptions = field(default_factory=VelaOptions)
    board: Board | None = None
    fetch_constants_to_sram: bool = False
