"""What reading data must know of the model beyond its inputs, and what it learns on the way."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tosac.compiler.options import Options
from tosac.data.images import could_be_image, takes_pixels
from tosac.frontend.capture.normalization import PerChannel
from tosac.ir.framing import Framing
from tosac.ir.model import Model
from tosac.ir.signature import InputTensor
from tosac.passes.inline import inline_nodes
from tosac.quantize.masks import dropping_minus_infinity, may_hold_masks
from tosac.runtime.bundle import Bundle
from tosac.runtime.file_grids import holds_pixels
from tosac_schemas.errors import DataWarning
from tosac_schemas.manifest import FileGrid, Manifest

_MOST_REMARKS = 5


@dataclass
class Reading:
    is_streaming: bool = False
    mean: PerChannel = None  # With `std`, how an image becomes a float input. None where that is not known.
    std: PerChannel = None
    framing: Framing = field(default_factory=Framing)
    sample_rate: int | None = None  # that the model takes
    hop: int | None = None  # the steps from one frame to the next, if not a frame's length
    columns: tuple[str, ...] = ()  # of the first table that had a header
    tied: Mapping[str, Tensor] = field(default_factory=dict)  # the first values of the states that a caller passes
    grids: Mapping[str, FileGrid] = field(default_factory=dict)  # of the inputs whose integers stand for reals
    byte_grids: Mapping[str, FileGrid] = field(default_factory=dict)  # the same, where the input stays uint8
    lacks_byte_grids: bool = False  # A bundle from before 0.3 does not say what a uint8 input's bytes stand for.
    finite_inputs: set[str] = field(default_factory=set)  # those that are no mask. Calibration may yet show one to be
    mask_inputs: tuple[str, ...] = ()  # of a bundle. Calibration checks its own
    is_for_a_bundle: bool = False  # and not for the compile that makes one
    warns: bool = True  # A compile puts the remarks into its report instead.
    _remarks: dict[str, None] = field(default_factory=dict)

    @classmethod
    def for_calibration(cls, model: Model, options: Options) -> "Reading":
        names = {wanted.name for wanted in model.signature.tensors}
        tied_names = names.intersection(map(model.signature.tensor_name, options.tie))
        examples = zip(model.signature.tensors, model.example or (), strict=False)
        tied = {wanted.name: example for wanted, example in examples if wanted.name in tied_names}
        reading = cls(bool(model.states or tied_names), sample_rate=options.sample_rate, tied=tied, warns=False)
        reading.hop = options.hop
        reading.framing = Framing.of(options.resize, options.letterbox_fill, options.channel_order)
        reading.finite_inputs = _inputs_that_are_no_masks(model)
        if not options.pixel_input:  # or the graph normalizes
            reading.mean = options.mean
            reading.std = options.std
        return reading

    @classmethod
    def for_bundle(cls, manifest: Manifest) -> "Reading":
        is_tied = any(port.state for partition in manifest.partitions for port in partition.inputs)
        program = manifest.program
        reading = cls(
            bool(program.states) or is_tied,
            framing=Framing.of(program.resize, program.letterbox_fill, program.channel_order),
            sample_rate=program.sample_rate,
            hop=program.hop,
            columns=program.columns,
            grids=program.input_grids,
            byte_grids=program.byte_grids,
            lacks_byte_grids="byte_grids" not in program.model_fields_set and not program.pixel_input,
            finite_inputs=set(program.finite_inputs),
            mask_inputs=program.mask_inputs,
            is_for_a_bundle=True,
        )
        if not program.pixel_input:
            reading.mean = program.mean
            reading.std = program.std
        return reading

    def remark(self, text: str) -> None:
        """It goes into bundles, so it names no folder of this computer."""
        if len(self._remarks) >= _MOST_REMARKS and text not in self._remarks:
            text = "More of the data was left out than is listed here."
        if self.warns and text not in self._remarks:
            warnings.warn(text, DataWarning, stacklevel=2)
        self._remarks[text] = None

    def grid_of(self, wanted: InputTensor) -> FileGrid | None:
        """If a model file's own integers may be given for this input's reals."""
        return self.grids.get(wanted.name) if wanted.dtype.is_floating_point else None

    def can_normalize(self, wanted: InputTensor) -> bool:
        """Whether `mean` and `std` have a meaning for this input."""
        return could_be_image(wanted) and (not takes_pixels(wanted) or wanted.name in self.byte_grids)

    def knows_images_for(self, wanted: InputTensor) -> bool:
        if self.mean is not None and self.std is not None:
            return True
        grid = self.byte_grids.get(wanted.name)
        return takes_pixels(wanted) and not self.lacks_byte_grids and (grid is None or holds_pixels(grid))

    def asking_for(self, *options: str) -> str:
        """A sentence on how to supply these options of `tosac.compile`."""
        keywords = " and ".join(f"{option}=" for option in options)
        flags = " and ".join("--" + option.replace("_", "-") for option in options)
        if self.is_for_a_bundle:
            return f"Compile again with {keywords}, give {flags} to `tosac run` or `tosac verify`, or give arrays."
        return f"Pass {keywords} ({flags})."

    def noted_in(self, bundle: Bundle) -> Bundle:
        learnt: dict[str, Any] = {"sample_rate": self.sample_rate, "columns": self.columns}
        learnt["byte_grids"] = dict(self.byte_grids)
        ports = (port for partition in bundle.manifest.partitions for port in partition.inputs)
        if any(port.scale or port.scales for port in ports):  # Floats keep an infinity, as the model does.
            learnt["finite_inputs"] = tuple(sorted(self.finite_inputs))
        program = bundle.manifest.program.model_copy(update=learnt)
        notes = [f"The model takes audio at {self.sample_rate} Hz."] if self.sample_rate else []
        if self.framing.resize != "stretch":
            where = "at the top left" if self.framing.resize == "letterbox-top-left" else "in the centre"
            notes.append(f"Images keep their proportions, {where}, beside bars of grey {self.framing.fill}.")
        if self.framing.is_bgr:
            notes.append("The model takes images in the order blue, green, red.")
        if self.hop:
            notes.append(f"Recordings and tables are cut into frames with a hop of {self.hop}.")
        return bundle.with_fields(program=program).with_warnings(*self._remarks).with_notes(*notes)


def _inputs_that_are_no_masks(model: Model) -> set[str]:
    graph = inline_nodes(model, model.rejections)
    maskable = may_hold_masks(graph) | dropping_minus_infinity(graph)
    inputs = zip(model.signature.tensors, model.inputs, strict=False)
    return {wanted.name for wanted, value in inputs if value.dtype.is_float and value not in maskable}
