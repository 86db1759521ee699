"""What `Compiled.verify` returns."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

_SHOWN_LAYERS = 10


@dataclass(frozen=True)
class OutputResult:
    name: str
    sqnr_db: float
    top1_agreement: float | None  # for an output with one row of scores for each item of the batch
    hidden_db: float | None = None  # a lower figure that `sqnr_db` hides, unless `min_sqnr_db` was given
    hidden_where: str = ""

    @property
    def _least_db(self) -> float:
        return self.sqnr_db if self.hidden_db is None else self.hidden_db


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
class Verification:
    """Print it, test `passed`, or take `to_json()`. A loaded bundle has no `layers`, and finds no `faults` in them."""

    _WHY_NO_LAYERS = "A saved bundle does not hold its layers' float values. To see each layer, verify a fresh compile."

    target: str
    samples: int
    min_sqnr_db: float
    outputs: tuple[OutputResult, ...]
    layers: tuple[LayerResult, ...]
    faults: tuple[Fault, ...]

    @property
    def passed(self) -> bool:
        return not self.faults and all(output._least_db >= self.min_sqnr_db for output in self.outputs)

    def __bool__(self) -> bool:
        """So that `assert compiled.verify(data)` means what it says."""
        return self.passed

    def to_json(self) -> dict[str, Any]:
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"passed": self.passed, **fields}

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.target} against the PyTorch model, on {self.samples} sample{'s' * (self.samples != 1)}:"
        for output in self.outputs:
            top1 = "" if output.top1_agreement is None else f", top-1 agreement {output.top1_agreement:.1%}"
            hidden = "" if output.hidden_db is None else f" ({output.hidden_db:.1f} dB {output.hidden_where})"
            yield f"  {output.name}: {output.sqnr_db:.1f} dB{hidden}{top1}"
        noisy = sorted((each for each in self.layers if each.noise_share >= 0.005), key=lambda each: -each.noise_share)
        if noisy:
            yield "Quantization loss, as a share of the outputs' noise and as signal to noise after the layer:"
        for layer in noisy[:_SHOWN_LAYERS]:
            after = "" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f} dB"
            yield f"  {layer.noise_share:4.0%} {after:>9}  {layer.name} ({layer.op})"
        yield from (f"Compiler fault: {fault.message}" for fault in self.faults)
        if not self.layers:
            yield self._WHY_NO_LAYERS
        elif not self.faults:
            yield "No compiler fault: each layer computes what it should, up to rounding."
        below = [output.name for output in self.outputs if output._least_db < self.min_sqnr_db]
        if below:
            yield f"FAILED: {', '.join(below)} under {self.min_sqnr_db:g} dB."
        elif self.faults:
            yield "FAILED: if a fresh compile fails too, this is a bug in tosac or in a runtime. Please report it."
        else:
            yield f"Passed: every output reaches {self.min_sqnr_db:g} dB."
