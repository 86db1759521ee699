"""What `tosac.validate_on_device` returns."""

from collections.abc import Iterator
from dataclasses import dataclass

from tosac.runtime.units import milliseconds
from tosac.verify.verdict import Verdict


@dataclass
class OutputCheck:
    name: str
    is_exact: bool  # whether it must be, as no float arithmetic leads to it
    samples: int = 0
    equal_samples: int = 0  # bit for bit
    differing_samples: int = 0  # by more than rounding explains
    first_differing_sample: int | None = None
    most_steps: float = 0  # of its scale, or for floats thousandths of its largest value

    def __str__(self) -> str:
        steps = f"{self.most_steps:g} step{'s' * (self.most_steps != 1)}"
        if self.differing_samples:
            where = f"in {self.differing_samples} of {self.samples}, first in sample {self.first_differing_sample}"
            return f"{self.name}: DIFFERS {where}" + (f", by up to {steps}" if self.most_steps else "")
        if self.equal_samples == self.samples:
            return f"{self.name}: identical"
        size = f"up to {steps}" if self.most_steps else "under a step"
        return f"{self.name}: identical in {self.equal_samples} of {self.samples}, and else within rounding ({size})"


@dataclass(frozen=True)
class Score:
    """Of the device's results against Python's."""

    name: str
    score: float
    min_metric: float | None

    @property
    def passed(self) -> bool:
        return self.min_metric is None or self.score >= self.min_metric


@dataclass(frozen=True)
class Timing:
    """Medians over one method's calls. A figure that was not measured, or has no estimate, is None."""

    method: str
    npu_cycles: int | None
    npu_active_cycles: int | None
    estimated_npu_cycles: int | None
    cpu_cycles: int | None
    cpu_instructions: int | None  # under QEMU
    estimated_cpu_cycles: int | None
    npu_clock_mhz: float | None  # These two are the estimates', not the board's.
    cpu_clock_mhz: float | None

    def lines(self) -> Iterator[str]:
        prefix = f"{self.method}: " if self.method else ""
        if self.estimated_npu_cycles is not None:
            measured = _measured(self.npu_cycles, self.npu_clock_mhz)
            if self.npu_cycles and self.npu_active_cycles:
                measured += f", {self.npu_active_cycles:,} of them active"
            yield f"  {prefix}NPU  {measured}; {_estimated(self.estimated_npu_cycles, self.npu_cycles)}"
        measured = _measured(self.cpu_cycles, self.cpu_clock_mhz)
        if self.cpu_instructions is not None:
            measured = f"{self.cpu_instructions:,} instructions"
        if self.estimated_npu_cycles is None:
            yield f"  {prefix}CPU  {measured}; {_estimated(self.estimated_cpu_cycles, self.cpu_cycles)}"
        else:
            yield f"  {prefix}CPU  {measured}; {_estimated(self.estimated_cpu_cycles, None)} plus the driver's own"


def _measured(cycles: int | None, clock_mhz: float | None) -> str:
    if cycles is None:
        return "not measured"
    time = f" ({milliseconds(cycles / clock_mhz / 1e6)} at {clock_mhz:.4g} MHz)" if clock_mhz else ""
    return f"{cycles:,} cycles{time}"


def _estimated(cycles: int | None, measured: int | None) -> str:
    if cycles is None:
        return "no estimate"
    ratio = f", so it takes {measured / cycles:.2f} times that" if cycles and measured else ""
    return f"estimated {cycles:,} cycles{ratio}"


@dataclass(frozen=True, repr=False)
class Validation(Verdict):
    """Print it, test `passed`, or take `to_json()`."""

    target: str
    device: str
    is_emulated: bool
    samples: int
    outputs: tuple[OutputCheck, ...]
    wrong_constants: tuple[str, ...]
    metrics: tuple[Score, ...]
    timings: tuple[Timing, ...]
    findings: tuple[str, ...]  # what a failure looks like
    notes: tuple[str, ...]
    retries: int
    restarts: int

    @property
    def passed(self) -> bool:
        return not self._failures()

    def _failures(self) -> list[str]:
        found = []
        if self.wrong_constants:
            found.append("the firmware has wrong constants")
        if differing := [output.name for output in self.outputs if output.differing_samples]:
            found.append(f"{', '.join(differing)} differ{'s' * (len(differing) == 1)} from Python's")
        return found + [f"{each.name} is under {each.min_metric:g}" for each in self.metrics if not each.passed]

    def _lines(self) -> Iterator[str]:
        yield f"{self.target} on {self.device} against Python, on {self.samples} sample{'s' * (self.samples != 1)}:"
        yield from (f"  {output}" for output in self.outputs)
        yield from (f"  {each.name}: {each.score:.6g}" for each in self.metrics)
        if self.is_emulated:
            yield "One call. Nothing here is measured on hardware: QEMU only counts instructions."
        else:
            yield "One call, as the median of those:"
        for timing in self.timings:
            yield from timing.lines()
        if self.retries:
            yield f"{self.retries} request{'s' * (self.retries != 1)} had to be sent again."
        if self.restarts:
            yield f"The device restarted {self.restarts} time{'s' * (self.restarts != 1)}, and its calls were repeated."
        yield from self.notes
        yield from self.findings
        if failures := self._failures():
            yield f"FAILED: {'; '.join(failures)}."
        else:
            yield "Passed: the device computes what Python does."
