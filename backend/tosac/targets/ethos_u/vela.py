"""Run Arm's Vela compiler and read what it wrote. It runs in a child process, because it can crash or hang."""

import csv
import importlib.util
import re
import textwrap
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tosac.runtime.child import ChildFailed, borrowed
from tosac.runtime.disk import in_temporary_files, temporary_folder
from tosac.targets.base import CompilerFault, CompilerTimeout
from tosac.targets.boards import Board
from tosac.targets.ethos_u.vela_config import check_section, read_config
from tosac.targets.settings import VelaOptions
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import LayerEstimate
from tosac_serializer.ethos_u import VelaPort, VelaRaw

_READING = threading.Lock()  # NumPy parses headers with `ast`, which in Python 3.11 can fail in two threads at once.
_RUNS_PER_PROCESS = 100  # Vela keeps a little memory from each run.
_PROGRAM = "ethosu.vela.vela:main"
_DEFAULTS = {
    "ethos-u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "ethos-u85": ("Ethos_U85_SYS_DRAM_Mid", "Shared_Sram"),
}
_WITHOUT_VELA = "npu_compiler=False gives the file that Vela was handed"


class VelaError(TosacError):
    """Vela refused a model, crashed or did not finish."""


class VelaFault(VelaError, CompilerFault):
    """It crashed or gave up while compiling."""


class VelaTimeout(VelaError, CompilerTimeout):
    """It did not finish in time."""


@dataclass(frozen=True)
class VelaResult:
    """Vela's estimates and its output.

    `flash_bytes` is all memory outside SRAM, so in the Dedicated_Sram modes it includes the arena in DRAM.
    In Sram_Only the constants count twice: they are stored in flash, and the NPU reads a copy in SRAM. So it does
    with the command stream. Neither is copied on a board whose SRAM port reaches its flash.
    """

    cycles: int
    seconds: float
    macs: int
    sram_bytes: int
    flash_bytes: int
    cpu_ops: int
    system_config: str
    memory_mode: str
    layers: tuple[LayerEstimate, ...] = field(repr=False)
    flags: Sequence[str]  # those that this run added
    tflite: bytes | None = field(repr=False)
    raw: VelaRaw | None


class Vela:
    """For one NPU, with its system configuration and memory mode spelt as the .ini file has them."""

    def __init__(self, accelerator: str, options: VelaOptions, board: Board | None = None) -> None:
        family = accelerator.rpartition("-")[0]
        path = _arm_config() if options.config is None else Path(options.config).expanduser().absolute()
        self._accelerator, self._options, self._config = accelerator, options, read_config(path)
        self.weights_in_flash = board is not None and board.weights_in_flash
        sections = self._config.sections()

        def choose(what: str, section: str, wanted: str | None, default: str, prefix: str = "") -> str:
            names = [name.removeprefix(section) for name in sections if name.startswith(section + prefix)]
            wanted = wanted or (names[0] if len(names) == 1 else default)
            for name in names:
                if name.lower() == wanted.lower():
                    return name
            advice = f"Choose one of: {', '.join(names)}" if names else f"Add a [{section}NAME] section to it"
            raise TosacError(f"{path.name} has no {what} {wanted!r} for {accelerator}. {advice}.")

        system, memory = _DEFAULTS[family]
        # Vela would accept another NPU's system, and estimate with the wrong clock and memories.
        prefix = family.replace("ethos-u", "Ethos_U") if options.config is None else ""
        board_decides = board is not None and options.system_config is None and options.config is None
        wanted = board.system_config if board and board_decides else options.system_config
        self.system_config = choose("system configuration", "System_Config.", wanted, system, prefix)
        mode = options.memory_mode or (board.memory_mode if board else None)
        self.memory_mode = choose("memory mode", "Memory_Mode.", mode, memory)
        for section in (f"System_Config.{self.system_config}", f"Memory_Mode.{self.memory_mode}"):
            check_section(self._config, section, path.name)
        if board and board_decides and (board.system or board.clock_mhz):
            self._describe(board, prefix)
            self._check_system_of(board)

    def _describe(self, board: Board, prefix: str) -> None:
        """Vela's estimates change if a system's name does not start with its NPU's."""
        keys = {key: str(value) for key, value in board.system.items()}
        clock = board.clock_mhz and 1e6 * board.clock_mhz
        keys["core_clock"] = str(clock or self._setting(f"System_Config.{self.system_config}", "core_clock"))
        is_complete = all(f"{keys.get(port)}_clock_scale" in keys for port in ("axi0_port", "axi1_port"))
        if board.system_config or not is_complete:
            keys = {"inherit": f"System_Config.{self.system_config}", **keys}  # It overwrites the keys before it.
        self.system_config = "_".join([prefix, *re.findall("[A-Za-z0-9]+", board.name), "Board"])
        self._config[f"System_Config.{self.system_config}"] = keys

    def _check_system_of(self, board: Board) -> None:
        section = f"System_Config.{self.system_config}"
        attached = [self._setting(section, port) for port in ("axi0_port", "axi1_port")]
        for key in board.system:
            memory = key.partition("_")[0]
            if not key.startswith("axi") and memory not in attached:
                raise TosacError(
                    f"The system of {board.name} has {key}, but its AXI ports are {attached[0]} and {attached[1]}, "
                    "so Vela would ignore it. Set system.axi1_port, or name one of those memories."
                )
        check_section(self._config, section, f"the system of {board.name}")

    def _setting(self, section: str, key: str) -> str | None:
        for _ in self._config.sections():  # which bounds a circle of sections that inherit from each other
            if self._config.has_option(section, key):
                return self._config.get(section, key)
            section = self._config.get(section, "inherit", fallback="")
        return None

    @property
    def has_memory_flags(self) -> bool:
        """Of the user's own."""
        return bool(re.search("--(opt|arena)", "".join(self._options.flags)))

    @property
    def axi_ports(self) -> tuple[int, int, int]:
        """Which of the NPU's two ports reaches the constants, the arena and the fast memory."""
        areas = (
            self._setting(f"Memory_Mode.{self.memory_mode}", f"{each}_mem_area") for each in ("const", "arena", "cache")
        )
        constants, arena, cache = (int(area == "Axi1") for area in areas)
        return constants, arena, cache

    @property
    def weights_in_sram(self) -> bool:
        return self.axi_ports == (0, 0, 0) and not self.weights_in_flash

    def run(self, model: bytes, extra: Sequence[str] = (), output: str = "raw", suffix: str = ".tosa") -> VelaResult:
        """`output` is "raw" or "tflite"."""
        flags = (*self._options.flags, *extra)
        with temporary_folder("vela") as temporary, in_temporary_files():
            folder = Path(temporary)
            (folder / f"model{suffix}").write_bytes(model)
            # Without its comments: Vela's own reader stops at the first letter that is not ASCII.
            with (folder / "vela.ini").open("w", encoding="utf-8", newline="\n") as copy:
                self._config.write(copy, space_around_delimiters=False)
            arguments = [
                f"model{suffix}",  # a fixed, relative name, so that no path can reach the output
                *flags,  # before ours, because the last of a repeated flag wins
                f"--accelerator-config={self._accelerator}",
                f"--config={folder / 'vela.ini'}",
                f"--system-config={self.system_config}",
                f"--memory-mode={self.memory_mode}",
                f"--output-format={output}",
                "--output-dir=.",
                "--verbose-performance",
            ]
            log = _execute(arguments, folder, self._options.timeout)
            summaries = list(folder.glob("model_summary_*.csv"))
            on_cpu = re.search(r"^CPU operators = (\d+)", log, re.MULTILINE)
            if not summaries or not on_cpu:
                raise VelaError(f"Vela compiled nothing. Check its extra flags: {' '.join(flags)}")
            (summary,) = csv.DictReader(summaries[0].read_text("utf-8").splitlines())

            def used(*memories: str) -> int:
                return sum(round(float(summary[f"{memory}_memory_used"]) * 1024) for memory in memories)

            raw = _read_raw(folder / "model_vela.npz") if output == "raw" else None
            sram_bytes = used("sram")
            if self.weights_in_sram:
                sram_bytes += used("on_chip_flash")  # Vela books the constants there, although they share the SRAM.
                sram_bytes += len(raw.command_stream) if raw else 0
            return VelaResult(
                cycles=int(float(summary["cycles_total"])),
                seconds=float(summary["inference_time"]),
                macs=int(float(summary["nn_macs"])),
                sram_bytes=sram_bytes,
                flash_bytes=used("on_chip_flash", "off_chip_flash", "dram"),
                cpu_ops=int(on_cpu[1]),
                system_config=self.system_config,
                memory_mode=self.memory_mode,
                layers=_read_layers(folder / "model_per-layer.csv"),
                flags=extra,
                tflite=(folder / "model_vela.tflite").read_bytes() if output == "tflite" else None,
                raw=raw,
            )


def _arm_config() -> Path:
    package = importlib.util.find_spec("ethosu") and importlib.util.find_spec("ethosu.vela")
    if not package or not package.origin:
        raise VelaError(f"Vela is not installed. Run `pip install ethos-u-vela`, or note that {_WITHOUT_VELA}.")
    return Path(package.origin).parents[1] / "config_files" / "Arm" / "vela.ini"


def _execute(arguments: list[str], folder: Path, timeout: float) -> str:
    try:
        with borrowed("vela", _RUNS_PER_PROCESS) as child:
            code, log = child.call(_PROGRAM, arguments, folder=str(folder), timeout=timeout)
        if not code:
            return log
    except ChildFailed as failure:
        if failure.timed_out:
            raise VelaTimeout(
                f"Vela did not finish in {timeout:g} s and was stopped. Raise its timeout, or compile a smaller model."
            ) from None
        if "[Errno " in str(failure) and not failure.crash:  # The only files that Vela touches are in `folder`.
            raise OSError(str(failure)) from None
        if failure.crash:
            # A process is killed from outside, as for lack of memory, and no layer is to blame for that.
            has_crashed_itself = failure.crash.startswith("crashed") and "Killed" not in failure.crash
            raise (VelaFault if has_crashed_itself else VelaError)(
                f"Vela {failure.crash}. Try another NPU, memory mode or version of ethos-u-vela. "
                f"To report it to Arm, {_WITHOUT_VELA}."
            ) from None
        log = failure.log
    raise (VelaFault if "Compilation failed" in log else VelaError)(
        f"Vela refused the model: {_complaint(log)}. Check the Vela options or try another NPU; {_WITHOUT_VELA}."
    )


def _complaint(log: str) -> str:
    """Vela's own reasons, without its usage text."""
    errors = [line for line in log.splitlines() if line.lower().startswith("error")][:3]
    # An exception ends the log, and its text may run over several lines. Otherwise take the last line.
    raised = re.split(r"(?m)^(?:[\w.]+Error|[\w.]+: error): ", log)
    ending = raised[-1:] if len(raised) > 1 else log.strip().splitlines()[-1:]
    return textwrap.shorten("; ".join(dict.fromkeys(errors + ending)), 600).rstrip(".") or "it gave no reason"


def _read_layers(file: Path) -> tuple[LayerEstimate, ...]:
    """Each is named after its output tensor, and its `sram_bytes` is all that is in use while it runs."""
    if not file.exists():  # nothing was scheduled
        return ()
    # Vela quotes nothing, so csv would split a name that has a comma. The name is the last column.
    header, *lines = file.read_text("utf-8", errors="replace").splitlines()
    columns = header.split(",")
    cells = (line.split(",", len(columns) - 1) for line in lines)
    rows = (dict(zip(columns, row, strict=True)) for row in cells if len(row) == len(columns))
    figures = {"cycles": "Op Cycles", "sram_bytes": "Staging Usage", "macs": "MAC Count"}
    named = ((row["Name"], row["NNG Operator"], {key: int(row[name]) for key, name in figures.items()}) for row in rows)
    unnamed: dict[str, str] = {}

    def stable(name: str) -> str:
        """Vela numbers its own tensors with a counter that carries on from earlier runs in its process."""
        return re.sub(r"#\d+", lambda number: unnamed.setdefault(number[0], f"#{len(unnamed)}"), name)

    return tuple(
        LayerEstimate.model_validate({"name": stable(name), "op": op, "node": "", "module": "", **costs})
        for name, op, costs in named
    )


def _read_raw(file: Path) -> VelaRaw:
    with _READING, np.load(file, allow_pickle=False) as arrays:

        def ports(side: str) -> tuple[VelaPort, ...]:
            columns = (arrays[f"{side}_{key}"].tolist() for key in ("shape", "elem_size", "offset", "region"))
            return tuple(VelaPort(tuple(shape), *rest) for shape, *rest in zip(*columns, strict=True))

        return VelaRaw(
            command_stream=arrays["cmd_data"].tobytes(),
            weights=arrays["weight_data"].tobytes(),
            scratch_bytes=int(arrays["scratch_size"]),
            fast_scratch_bytes=int(arrays["scratch_fast_size"]),
            inputs=ports("input"),
            outputs=ports("output"),
        )
