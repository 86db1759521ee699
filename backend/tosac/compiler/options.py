"""The keyword options of `tosac.compile`."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from tosac.compiler.metrics import METRICS, Metric
from tosac.targets.boards import Board, find_board
from tosac.targets.settings import Settings, VelaOptions
from tosac.targets.sizes import parse_size
from tosac_schemas.errors import TosacError, did_you_mean

Overrides = Mapping[str | type, str | Mapping[str, str]]
CHOICES = {
    "activations": ("int8", "int16"),
    "weights": ("int8", "int4"),
    "calibration_method": ("mse", "minmax", "percentile"),
    "layout": ("npu", "pytorch"),
    "fallback": ("host", "error"),
    "formats": ("mlir", "c", "tflite", "pte", "vgf"),
    "optimize": ("cycles", "sram", "flash"),
    "pte_ports": ("int8", "float"),
}
# Pixels run from 0 to 1, so values beyond these would flatten every image.
_GREATEST_MEAN = 2
_GREATEST_STD = 10


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/python.md describes each."""

    activations: str = "int8"
    weights: str = "int8"
    overrides: Overrides = field(default_factory=dict)
    calibration_method: str = "mse"
    equalize: bool = True
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    sample_rate: int | None = None
    layout: str = "npu"
    fallback: str = "host"
    formats: Sequence[str] = ()
    name: str = "model"
    npu_compiler: bool = True
    board: Board | None = None
    fetch_constants_to_sram: bool = False
    vela: VelaOptions = field(default_factory=VelaOptions)
    sram_budget: int | None = None
    flash_budget: int | None = None
    optimize: str | None = None
    pixel_input: bool = False
    tie: Mapping[str, str] = field(default_factory=dict)
    check: bool = True
    min_sqnr_db: float | None = None
    metric: Metric | str | None = None
    min_metric: float | None = None
    pte_ports: str = "int8"
    progress: Callable[[int, int | None], None] | None = None

    @property
    def settings(self) -> Settings:
        fetches = self.fetch_constants_to_sram
        return Settings(self.npu_compiler, self.formats, self.vela, self.optimize, self.board, fetches)

    @property
    def own_budgets(self) -> list[str]:
        """Those that are not simply the board's."""
        usual = _budgets_of(self.board)
        return [name for name in ("sram_budget", "flash_budget") if getattr(self, name) not in (None, usual.get(name))]

    @property
    def has_a_goal(self) -> bool:
        return self.min_sqnr_db is not None or self.metric is not None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        names = [each.name for each in fields(cls)]
        for name in given.keys() - set(names):
            raise TosacError(f"There is no option {name!r}." + (did_you_mean(name, names) or f" Use {names}."))
        values = dict(given)
        if isinstance(values.get("formats"), str):
            values["formats"] = (values["formats"],)
        if not isinstance(values.get("formats", ()), Collection):
            raise TosacError(f'formats= takes a list such as ["c"], not {values["formats"]!r}.')
        for name, value in values.items():
            if name in CHOICES and (name, value) != ("optimize", None):
                for each in value if name == "formats" else [value]:
                    check_choice(name, each)
            elif name.endswith("_budget") and value is not None:
                values[name] = parse_size(value)
        if not isinstance(values.get("vela", VelaOptions()), VelaOptions):
            raise TosacError("vela= takes a tosac.VelaOptions.")
        for name, kind in (("tie", Mapping), ("overrides", Mapping), ("name", str)):
            if name in values and not isinstance(values[name], kind):
                raise TosacError(f"{name}= takes a {'dict' if kind is Mapping else 'string'}, not {values[name]!r}.")
        if values.get("board") is not None:
            values["board"] = find_board(values["board"])
            values |= {name: values.get(name) or size for name, size in _budgets_of(values["board"]).items()}
        values["sample_rate"] = parse_sample_rate(values.get("sample_rate"))
        options = cls(**values)
        check_normalization(options.mean, options.std)
        check_decibels(options.min_sqnr_db)
        if options.progress is not None and not callable(options.progress):
            raise TosacError(
                f"progress= takes a function of the samples done and their total, not {options.progress!r}."
            )
        _check_metric(options.metric, options.min_metric)
        if not options.npu_compiler and options.own_budgets:
            raise TosacError("A budget cannot be checked without the NPU's compiler. Leave out one of the two options.")
        return options


def _budgets_of(board: Board | None) -> dict[str, int | None]:
    return {"sram_budget": board.sram, "flash_budget": board.flash} if board else {}


def check_choice(name: str, value: object) -> None:
    if value not in CHOICES[name]:
        raise TosacError(f"{name} cannot be {value!r}. Use one of: {', '.join(CHOICES[name])}.")


def check_normalization(mean: Any, std: Any) -> None:
    if (mean is None) != (std is None):
        raise TosacError("mean= (--mean) and std= (--std) go together. Give both: a mean of 0 or a std of 1 will do.")
    if mean is None:
        return
    import numpy as np  # The command line's help starts without it.

    try:
        means = np.asarray(mean, np.float64)
        deviations = np.asarray(std, np.float64)
    except (TypeError, ValueError):
        raise TosacError(f"mean and std take a number or one for each channel, not {mean!r} and {std!r}.") from None
    are_finite = np.isfinite(means).all() and np.isfinite(deviations).all()
    if not means.size or not deviations.size or not are_finite or (deviations <= 0).any():
        raise TosacError(f"mean is {mean} and std is {std}. Give finite values, and for std values above 0.")
    if abs(means).max() > _GREATEST_MEAN or deviations.max() > _GREATEST_STD:
        raise TosacError(
            f"mean is {mean} and std is {std}, which seem to be for pixels from 0 to 255. "
            "An image becomes (pixels / 255 - mean) / std, so divide both by 255."
        )


def parse_sample_rate(rate: Any) -> int | None:
    if rate is None:
        return None
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 1 <= float(rate) < 1e9 or rate % 1:
        raise TosacError(f"sample_rate takes a whole number of hertz, such as 16000, not {rate!r}.")
    return math.floor(rate)


def _is_a_number(figure: object) -> bool:
    return isinstance(figure, int | float) and type(figure) is not bool and math.isfinite(figure)


def _check_metric(metric: object, least: object) -> None:
    if (metric is None) != (least is None):
        raise TosacError("metric= (--metric) and min_metric= (--min-metric) go together. Give both, or neither.")
    if metric is None:
        return
    if not callable(metric) and not (isinstance(metric, str) and metric in METRICS):
        raise TosacError(
            f"metric cannot be {metric!r}. Use one of {', '.join(METRICS)}, or a function of two lists: "
            "the float model's results and the compiled model's."
        )
    if not _is_a_number(least):
        raise TosacError(f"min_metric takes a number, such as 0.98, not {least!r}.")


def check_decibels(figure: object) -> None:
    if figure is not None and not _is_a_number(figure):
        raise TosacError(f"min_sqnr_db takes a number of decibels, such as 20, not {figure!r}.")
