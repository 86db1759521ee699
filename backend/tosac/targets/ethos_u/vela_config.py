"""Read Vela's .ini file. Vela ignores what it does not know, and fails on a wrong value without naming the key."""

import configparser
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from tosac_schemas.errors import TosacError, did_you_mean

_SYSTEM = "System_Config"
_MEMORY_MODE = "Memory_Mode"
_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_TIMINGS = ("clock_scale", "burst_length", "read_latency", "write_latency", "max_reads", "max_writes", "ports_used")
_PORTS = ("axi0_port", "axi1_port")
_AREAS = ("const_mem_area", "arena_mem_area", "cache_mem_area")
SYSTEM_KEYS = (*_PORTS, *(f"{memory}_{timing}" for memory in _MEMORIES for timing in _TIMINGS))
_KEYS = {
    _SYSTEM: ("inherit", "core_clock", *SYSTEM_KEYS),
    _MEMORY_MODE: ("inherit", "arena_cache_size", *_AREAS),
}
_CHOICES = dict.fromkeys(_PORTS, _MEMORIES) | dict.fromkeys(_AREAS, ("Axi0", "Axi1"))
_REAL = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class Config(configparser.RawConfigParser):
    def __init__(self) -> None:
        # No header can spell this default section. Vela gives [DEFAULT] no meaning, so it is one like any other.
        super().__init__(inline_comment_prefixes=(";", "#"), default_section="\n")

    def optionxform(self, optionstr: str) -> str:
        return optionstr  # Vela minds the case of a key


def read_config(path: Path) -> Config:
    config = Config()
    try:
        config.read_string(path.read_text("utf-8-sig"), path.name)
    except UnicodeError as error:
        raise TosacError(f"Save the Vela configuration as UTF-8: {path} has another encoding.") from error
    except (OSError, configparser.Error) as error:
        raise TosacError(f"Cannot read the Vela configuration {path}: {error}. Pass an .ini file.") from error
    for section in config.sections():
        kind, _, name = section.partition(".")
        if kind not in _KEYS or not name:
            hint = _nearest(section, [f"{each}.{name or 'NAME'}" for each in _KEYS])
            raise TosacError(
                f"{path.name} has the section [{section}], which Vela would ignore.{hint} "
                f"Name each [{_SYSTEM}.NAME] or [{_MEMORY_MODE}.NAME]."
            )
    return _in_reading_order(config)


def _in_reading_order(config: Config) -> Config:
    """Vela reads from the top: `inherit` overwrites the keys before it, and finds no section that comes later."""
    ordered = Config()
    for section in sorted(config.sections(), key=lambda each: len(_lineage(config, each))):
        ordered[section] = dict(sorted(config.items(section), key=lambda item: item[0] != "inherit"))
    return ordered


def _lineage(config: Config, section: str) -> list[str]:
    """The section and those that it inherits from, as far as they exist and do not repeat."""
    lineage: list[str] = []
    while config.has_section(section) and section not in lineage:
        lineage.append(section)
        section = config.get(section, "inherit", fallback="")
    return lineage


def check_section(config: Config, section: str, file: str) -> None:
    """And those that it inherits from."""
    kind = section.partition(".")[0]
    lineage = _lineage(config, section)
    for depth, each in enumerate(lineage, 1):
        for key, value in config.items(each):
            if key == "inherit":
                parents = [name for name in config.sections() if name.startswith(kind) and name not in lineage[:depth]]
                fault = _fault_in_parent(value, parents)
            else:
                fault = fault_in_setting(key, value, _KEYS[kind])
            if fault:
                raise TosacError(f"In {file}, [{each}] has {key}={value}. {fault}")
    if kind == _SYSTEM:
        _check_system(config, lineage, file)


def _fault_in_parent(parent: str, parents: Collection[str]) -> str:
    if parent in parents:
        return ""
    return f"It must be another section of its kind, which does not lead back to this one.{_nearest(parent, parents)}"


def fault_in_setting(key: str, value: str, keys: Collection[str]) -> str:
    """Sentences that say what is wrong, or nothing. `keys` are those that may stand here."""
    if key not in keys:
        homes = [kind for kind, known in _KEYS.items() if key in known]
        if homes:
            return f"That key belongs in a [{homes[0]}.NAME] section."
        return f"Vela has no key {key!r}, and would ignore it.{_nearest(key, keys)}"
    if key in _CHOICES:
        if value in _CHOICES[key]:
            return ""
        return f"It must be one of {', '.join(_CHOICES[key])}.{_nearest(value, _CHOICES[key])}"
    if "clock" in key:
        if _REAL.fullmatch(value) and 0 < float(value) < math.inf:
            return ""
        return "It must be a number above 0, such as 0.5 or 500e6."
    if value.isascii() and value.isdecimal():
        return ""
    return "It must be a whole number."


def _check_system(config: Config, lineage: list[str], file: str) -> None:
    """A timing under the name of another memory, such as OnChipFlash for OffChipFlash, is lost like a misspelt one.

    Where a clock is left out, Vela takes 1: an NPU of 1 Hz, or an external memory that keeps up with it.
    """
    settings = {key: value for section in reversed(lineage) for key, value in config.items(section)}
    attached = [settings[port] for port in _PORTS if port in settings]
    for key in config[lineage[0]]:
        memory, _, timing = key.partition("_")
        lacking = [f"{each}_{timing}" for each in attached if f"{each}_{timing}" not in settings]
        if memory in _MEMORIES and memory not in attached and lacking:
            raise TosacError(
                f"In {file}, [{lineage[0]}] has {key}, but neither AXI port is {memory}, so Vela would ignore it."
                f"{did_you_mean(key, lacking, 0)}"
            )
    for key in ("core_clock", *external_clock_scales(settings)):
        if key not in settings:
            raise TosacError(f"In {file}, [{lineage[0]}] has no {key}, and Vela would estimate with 1. Add it.")


def external_clock_scales(settings: Mapping[str, object]) -> list[str]:
    """The keys for the speed of each external memory that these settings put on an AXI port."""
    attached = [settings.get(port) for port in _PORTS]
    return [f"{memory}_clock_scale" for memory in attached if memory in ("Dram", "OffChipFlash")]


def _nearest(name: str, known: Collection[str]) -> str:
    in_another_case = [each for each in known if each.lower() == name.lower()]
    if in_another_case:
        return f" Did you mean {in_another_case[0]}?"
    return did_you_mean(name, known)
