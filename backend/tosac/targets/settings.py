"""What a target is configured with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tosac.targets.boards import Board


@dataclass(frozen=True)
class VelaOptions:
    """`config` is an .ini file to use instead of Arm's, `flags` go to Vela as they are, and `timeout` is in seconds."""

    system_config: str | None = None
    memory_mode: str | None = None
    config: str | Path | None = None
    flags: Sequence[str] = ()
    timeout: float = 600


@dataclass(frozen=True)
class Settings:
    npu_compiler: bool = True
    formats: Sequence[str] = ()
    vela: VelaOptions = field(default_factory=VelaOptions)
    optimize: str | None = None
    board: Board | None = None
    fetch_constants_to_sram: bool = False
