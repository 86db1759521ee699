"""A compiled model: callable on the host, and ready to save."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tosac.api.input_checks import InputChecks
from tosac.api.surroundings import guarded
from tosac.compiler.options import Options
from tosac.data.reading import Reading
from tosac.data.samples import iter_samples
from tosac.frontend.capture.entry_points import EntryPoint
from tosac.frontend.capture.files.opening import is_a_model_file
from tosac.frontend.capture.interface import signature_of
from tosac.frontend.capture.models import export_model
from tosac.frontend.capture.normalization import PerChannel
from tosac.frontend.capture.original import Original
from tosac.ir.model import Sample
from tosac.ir.signature import InputSignature
from tosac.ir.structure import assemble
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, States
from tosac.runtime.file_grids import as_reals, as_stored, is_stored
from tosac.runtime.report import Report
from tosac.targets.base import runners
from tosac.verify.blueprint import Blueprint
from tosac.verify.compare import verify
from tosac.verify.page import save_page
from tosac.verify.verification import Verification
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import Manifest, Program


class Compiled:
    """What `tosac.compile` and `tosac.load` return. Call it as you would call the model."""

    def __init__(
        self, bundle: Bundle, runtime: str = "default", blueprint: Blueprint | None = None, states: States | None = None
    ) -> None:
        self._bundle = bundle
        self._runtime = runtime
        self._blueprint = blueprint
        self._states = {} if states is None else states
        self._signature = InputSignature.from_json(bundle.manifest.program.signature)
        self._input_checks = InputChecks(bundle.manifest, self._signature)
        self._executor = Executor(bundle, runners(bundle, runtime), self._states)

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a saved bundle, a pickle lacks the float model. Unlike one, it has the streaming state."""
        return Compiled, (self._bundle, self._runtime, None, self._states)

    def __copy__(self) -> Compiled:
        return Compiled(self._bundle, self._runtime, self._blueprint, self._states)

    def __deepcopy__(self, copies: dict[int, Any]) -> Compiled:
        return Compiled(self._bundle, self._runtime, self._blueprint, copy.deepcopy(self._states, copies))

    @property
    def report(self) -> Report:
        return Report(self._bundle.manifest)

    def save(self, path: str | Path) -> None:
        """Writes the bundle to a folder, completely or not at all."""
        self._bundle.save(path, self._blueprint.original.files if self._blueprint else ())

    @guarded()
    def verify(
        self,
        data: Any,
        *,
        min_sqnr_db: float | None = None,
        metric: Any = None,
        min_metric: float | None = None,
        model: Any = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        resize: str | None = None,
        letterbox_fill: int | None = None,
        channel_order: str | None = None,
        sample_rate: int | None = None,
        hop: int | None = None,
    ) -> Verification:
        """Runs the emitted files on an outside runtime and compares them with the model, by output and by layer.

        `data` takes the same forms as `calibration`. A loaded bundle needs `model`, and is compared by output only.
        The options from `mean` on say how data files are prepared, in place of the bundle's own.
        """
        goals = Options.parse({"min_sqnr_db": min_sqnr_db, "metric": metric, "min_metric": min_metric})
        goals.check_metric_names([""])
        framing = {"resize": resize, "letterbox_fill": letterbox_fill, "channel_order": channel_order}
        prepared = with_preparation(self._bundle, mean=mean, std=std, **framing, sample_rate=sample_rate, hop=hop)
        blueprint = self._blueprint
        if model is None and blueprint is None:
            raise TosacError("A loaded bundle does not hold the float model. Pass model=, the one that was compiled.")
        if blueprint and blueprint.original.has_changed:
            if model is None:
                raise TosacError("The model's weights have changed since the compile. Compile again, or pass model=.")
            blueprint = None
        manifest = self._bundle.manifest
        original = blueprint.original if blueprint and model is None else _original(model, manifest, self._signature)
        return verify(self._bundle, original, samples_for(prepared.manifest, data), goals, blueprint)

    @guarded()
    def save_report(self, path: str | Path, data: Any = None) -> None:
        """Writes one HTML file. `data` is samples to verify on, or what `verify` has already returned."""
        verification = data if data is None or isinstance(data, Verification) else self.verify(data)
        save_page(path, self._bundle, self._blueprint, verification)

    def on(self, runtime: str) -> Compiled:
        """The same model, with fresh state, on another runtime.

        "reference" is the outside one, and "npu" runs an Ethos-U's command streams on tosac's functional model.
        """
        return Compiled(self._bundle, runtime, self._blueprint)

    def reset(self) -> None:
        """Puts any streaming state back to the model's initial value."""
        self._executor.reset()

    @guarded()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program = self._bundle.manifest.program
        signature = self._signature
        grids = (program.input_grids.get(tensor.name) for tensor in signature.tensors)
        given = list(zip(signature.bind(args, signature.respelled(kwargs)), grids, strict=True))
        inputs = signature.checked([as_reals(*each) for each in given])
        self._input_checks.check(inputs)
        outputs = self._executor.run(inputs)
        if any(is_stored(*each) for each in given):
            outputs = [as_stored(y, program.output_grids.get(place)) for place, y in enumerate(outputs)]
        return assemble(program.output_structure, outputs)


def _original(model: Any, manifest: Manifest, signature: InputSignature) -> Original:
    program = manifest.program
    if entry := EntryPoint.of(model):
        model = entry.as_module()
    needs_examples = isinstance(model, nn.Module) or is_a_model_file(model)
    outputs = manifest.options.get("outputs") if is_a_model_file(model) else None
    args, kwargs = examples_for(program)
    exported = export_model(model, args, kwargs, outputs) if needs_examples else export_model(model)
    original = Original.of(model, exported, program.pixel_input, *normalization_in(program))
    check_takes(original, signature)
    return original


def examples_for(program: Program) -> Any:
    """The arguments and the keywords of a call of the model that was compiled."""
    signature = InputSignature.from_json(program.signature)
    examples = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in signature.tensors]
    if program.pixel_input:  # the model itself takes float images
        order = (0, 1, 2, 3) if program.channels_last else (0, 3, 1, 2)
        examples = [x.permute(order).float() if x.dtype == torch.uint8 and x.ndim == 4 else x for x in examples]
    return assemble(signature.structure, examples)


def check_takes(original: Original, signature: InputSignature) -> None:
    theirs = signature_of(original.program).tensors
    if [(t.shape, t.dtype) for t in theirs] != [(t.shape, t.dtype) for t in signature.tensors]:
        taken = (", ".join(map(str, tensors)) for tensors in (theirs, signature.tensors))
        raise TosacError("The model takes {}, and the bundle {}. Pass the model that was compiled.".format(*taken))


def normalization_in(program: Program) -> tuple[PerChannel, PerChannel]:
    """What the graph does with `pixel_input`. A stored bundle that records nothing has 0 and 1 there."""
    return program.mean or 0.0, program.std or 1.0


def with_preparation(bundle: Bundle, **preparation: Any) -> Bundle:
    """The options that are not None replace what the bundle records of how data files are prepared."""
    options = Options.parse(preparation)
    given = {name: value for name in preparation if (value := getattr(options, name)) is not None}
    manifest = bundle.manifest
    programs = [method.program for method in manifest.methods.values()] or [manifest.program]
    if "mean" in given and not any(map(_takes_normalized_images, programs)):
        raise TosacError("This bundle takes raw pixels, or no images at all. Leave out mean and std (--mean, --std).")
    methods = {
        name: method.model_copy(update={"program": method.program.model_copy(update=given)})
        for name, method in manifest.methods.items()
    }
    return bundle.with_fields(program=manifest.program.model_copy(update=given), methods=methods)


def _takes_normalized_images(program: Program) -> bool:
    inputs = InputSignature.from_json(program.signature).tensors
    return not program.pixel_input and any(map(Reading(byte_grids=program.byte_grids).can_normalize, inputs))


def samples_for(manifest: Manifest, data: Any) -> Iterator[Sample]:
    """Images and recordings are prepared as the bundle records."""
    return iter_samples(data, InputSignature.from_json(manifest.program.signature), Reading.for_bundle(manifest))
