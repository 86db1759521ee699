"""Read Vela's .ini file. Vela itself fails on a wrong value without naming the file or the key."""

import configparser
import math
import re
from pathlib import Path

from tosac_schemas.errors import TosacError

_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_CHOICES = {r"axi\d_port": _MEMORIES, r"(const|arena|cache)_mem_area": ("Axi0", "Axi1")}
_REAL = r"core_clock|\w+_clock_scale"
_WHOLE = r"arena_cache_size|\w+_(ports_used|burst_length|read_latency|write_latency|max_reads|max_writes)"


class Config(configparser.RawConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr  # Vela minds the case of a key


def read_config(path: Path) -> Config:
    config = Config(inline_comment_prefixes=(";", "#"))
    try:
        config.read_string(path.read_text("utf-8-sig"), path.name)
    except UnicodeError as error:
        raise TosacError(f"Save the Vela configuration as UTF-8: {path} has another encoding.") from error
    except (OSError, configparser.Error) as error:
        raise TosacError(f"Cannot read the Vela configuration {path}: {error}. Pass an .ini file.") from error
    return config


def check_section(config: Config, section: str, file: str) -> None:
    """And those that it inherits from."""
    seen = []
    while section:
        seen.append(section)
        for key, value in config.items(section):
            wanted = _wanted(key, value)
            if key == "inherit" and (value in seen or not config.has_section(value)):
                wanted = "another section of the file, which does not lead back to this one"
            if wanted:
                raise TosacError(f"In {file}, [{section}] has {key}={value}. It must be {wanted}.")
        section = config.get(section, "inherit", fallback="")


def _wanted(key: str, value: str) -> str:
    """Nothing if the value is right."""
    for pattern, choices in _CHOICES.items():
        if re.fullmatch(pattern, key) and value not in choices:
            return f"one of {', '.join(choices)}"
    if re.fullmatch(_WHOLE, key) and not value.isdecimal():
        return "a whole number"
    try:
        is_right = not re.fullmatch(_REAL, key) or 0 < float(value) < math.inf
    except ValueError:
        is_right = False
    return "" if is_right else "a number above 0, such as 0.5 or 500e6"
