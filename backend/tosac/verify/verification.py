"""What `Compiled.verify` returns."""

from collections.abc import Iterator
from dataclasses import dataclass

from tosac.runtime.units import percent
from tosac.verify.verdict import Verdict

_SHOWN_LAYERS = 10


@dataclass(frozen=True)
class OutputResult:
    name: str
    sqnr_db: float
    top1_agreement: float | None  # for an output with one row of scores for each item of the batch
    hidden_db: float | None = None  # a lower figure that `sqnr_db` hides, unless `min_sqnr_db` was given
    hidden_where: str = ""
    is_left_to_the_metric: bool = False  # Then its decibels do not count.

    @property
    def _least_db(self) -> float:
        return self.sqnr_db if self.hidden_db is None else self.hidden_db

    def _reaches(self, min_sqnr_db: float) -> bool:
        return self.is_left_to_the_metric or self._least_db >= min_sqnr_db


@dataclass(frozen=True)
class MetricResult:
    name: str
    score: float
    min_metric: float

    @property
    def passed(self) -> bool:
        return self.score >= self.min_metric


@dataclass(frozen=True)
class Clipping:
    """Of an input, or of what the float model gives for an output."""

    name: str
    share: float  # of its values
    calibrated: tuple[float, float]
    seen: tuple[float, float]

    def __str__(self) -> str:
        calibrated, seen = (f"{low:.3g} to {high:.3g}" for low, high in (self.calibrated, self.seen))
        return f"{self.name} is clipped: it spans {seen}, and {self.share:.1%} of its values are beyond {calibrated}."


@dataclass(frozen=True)
class LayerResult:
    node: str
    name: str
    op: str
    source: str
    sqnr_db: float | None  # after this layer, so with the noise of all before it
    noise_share: float  # its own estimated part in the outputs' quantization noise


@dataclass(frozen=True)
class Fault:
    node: str  # both are empty if no one layer is to blame
    layer: str
    message: str


@dataclass(frozen=True, repr=False)
class Verification(Verdict):
    """Print it, test `passed`, or take `to_json()`. A loaded bundle has no `layers`, and finds no `faults` in them."""

    _WHY_NO_LAYERS = "A saved bundle does not hold its layers' float values. To see each layer, verify a fresh compile."

    target: str
    samples: int
    min_sqnr_db: float
    outputs: tuple[OutputResult, ...]
    layers: tuple[LayerResult, ...]
    faults: tuple[Fault, ...]
    metrics: tuple[MetricResult, ...] = ()
    clipped: tuple[Clipping, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.faults and not self.shortfalls()

    def shortfalls(self) -> list[str]:
        found = [f"{each.name} under {each.min_metric:g}" for each in self.metrics if not each.passed]
        if below := [output.name for output in self.outputs if not output._reaches(self.min_sqnr_db)]:
            found.append(f"{', '.join(below)} under {self.min_sqnr_db:g} dB")
        return found

    def _lines(self) -> Iterator[str]:
        yield f"{self.target} against the original model, on {self.samples} sample{'s' * (self.samples != 1)}:"
        for output in self.outputs:
            top1 = "" if output.top1_agreement is None else f", top-1 agreement {output.top1_agreement:.1%}"
            hidden = "" if output.hidden_db is None else f" ({output.hidden_db:.1f} dB {output.hidden_where})"
            yield f"  {output.name}: {output.sqnr_db:.1f} dB{hidden}{top1}"
        yield from (f"  {each.name}: {each.score:.6g}" for each in self.metrics)
        yield from self.notes
        yield from map(str, self.clipped)
        if self.clipped:
            yield "That is outside the calibrated range. Check the data's units, or calibrate on data like this."
        noisy = sorted((each for each in self.layers if each.noise_share >= 0.005), key=lambda each: -each.noise_share)
        if noisy:
            yield "Quantization loss, as a share of the outputs' noise and as signal to noise after the layer:"
        for layer in noisy[:_SHOWN_LAYERS]:
            after = "" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f} dB"
            yield f"  {percent(layer.noise_share):>4} {after:>9}  {layer.name} ({layer.op})"
        yield from (f"Compiler fault: {fault.message}" for fault in self.faults)
        if not self.layers:
            yield self._WHY_NO_LAYERS
        elif not self.faults:
            yield "No compiler fault: each layer computes what it should, up to rounding."
        if shortfalls := self.shortfalls():
            yield f"FAILED: {'; '.join(shortfalls)}."
        elif self.faults:
            yield "FAILED: if a fresh compile fails too, this is a bug in tosac or in a runtime. Please report it."
        elif self.metrics:
            yield f"Passed: {'; '.join(f'{each.name} reaches {each.min_metric:g}' for each in self.metrics)}."
        else:
            yield f"Passed: every output reaches {self.min_sqnr_db:g} dB."
