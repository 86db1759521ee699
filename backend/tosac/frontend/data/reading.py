"""What reading data must know of the model beyond its inputs, and what it learns on the way."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from tosac.ir.model import Model
from tosac.runtime.bundle import Bundle
from tosac_schemas.errors import DataWarning, TosacError
from tosac_schemas.manifest import FileGrid, Manifest

_MOST_REMARKS = 5


@dataclass
class Reading:
    is_streaming: bool = False
    sample_rate: int | None = None
    columns: tuple[str, ...] = ()
    tied: Mapping[str, Tensor] = field(default_factory=dict)  # the first values of the states that a caller passes
    grids: Mapping[str, FileGrid] = field(default_factory=dict)  # of the inputs whose integers stand for reals
    warns: bool = True  # A compile puts the remarks into its report instead.
    _rate_from: str = "the model was calibrated on recordings of"
    _remarks: dict[str, None] = field(default_factory=dict)

    @classmethod
    def for_calibration(cls, model: Model, tie: Mapping[str, str]) -> "Reading":
        examples = zip(model.signature.tensors, model.example or (), strict=False)
        tied = {wanted.name: example for wanted, example in examples if wanted.name in tie}
        return cls(bool(model.states or tie), tied=tied, warns=False)

    @classmethod
    def for_bundle(cls, manifest: Manifest) -> "Reading":
        is_tied = any(port.state for partition in manifest.partitions for port in partition.inputs)
        program = manifest.program
        return cls(bool(program.states) or is_tied, program.sample_rate, program.columns, grids=program.input_grids)

    def remark(self, text: str) -> None:
        """It goes into bundles, so it names no folder of this computer."""
        if len(self._remarks) >= _MOST_REMARKS and text not in self._remarks:
            text = "More of the data was left out than is listed here."
        if self.warns and text not in self._remarks:
            warnings.warn(text, DataWarning, stacklevel=2)
        self._remarks[text] = None

    def check_rate(self, rate: int, place: str) -> None:
        if self.sample_rate is None:
            self.sample_rate, self._rate_from = rate, f"{place} has"
        if rate != self.sample_rate:
            raise TosacError(
                f"{place} has a sample rate of {rate} Hz, but {self._rate_from} {self.sample_rate} Hz. "
                "Resample the recordings to the rate that the model was trained on."
            )

    def check_columns(self, names: tuple[str, ...], place: str) -> None:
        """A model takes its columns by position."""
        self.columns = self.columns or names
        if names != self.columns and sorted(names) == sorted(self.columns):
            raise TosacError(
                f"{place} has its columns in the order {', '.join(names)}, and an earlier table had the order "
                f"{', '.join(self.columns)}. Put them all in the model's order."
            )

    def noted_in(self, bundle: Bundle) -> Bundle:
        program = bundle.manifest.program.model_copy(update={"sample_rate": self.sample_rate, "columns": self.columns})
        notes = [f"The model takes audio at {self.sample_rate} Hz."] if self.sample_rate else []
        concerns = (*bundle.manifest.warnings, *self._remarks)
        return bundle.with_fields(program=program, warnings=concerns).with_notes(*notes)
