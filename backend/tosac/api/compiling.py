"""`tosac.compile` and `tosac.compile_all`."""

import contextlib
import gc
import itertools
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from tosac.api.compiled import Compiled
from tosac.api.surroundings import guarded
from tosac.compiler.device import OnDevice
from tosac.compiler.driver import compile_model
from tosac.compiler.options import Options
from tosac.compiler.packaging import Build
from tosac.data.reading import Reading
from tosac.data.replay import recorded
from tosac.data.samples import count_samples, iter_samples
from tosac.firmware.camera import camera_notes
from tosac.firmware.functions import Externs
from tosac.firmware.sources import no_whole_form, with_c_sources, with_one_file
from tosac.firmware.spelling import prefix
from tosac.frontend.capture.files.source import byte_grids_of, with_file_grids
from tosac.frontend.capture.limits import check_float_constants
from tosac.frontend.capture.models import export_model
from tosac.frontend.capture.original import Original
from tosac.frontend.importing.importer import import_program
from tosac.ir.model import Model, Sample
from tosac.ir.signature import InputSignature
from tosac.runtime.bundle import Bundle
from tosac.targets import get_target
from tosac.targets.base import Target
from tosac.targets.vgf import with_vgf
from tosac.verify.blueprint import Blueprint
from tosac.verify.selfcheck import self_check
from tosac.verify.split import check_cpu_operators
from tosac_schemas.errors import TosacError, TosacWarning, Unsupported

Source = nn.Module | ExportedProgram | str | Path
_NEVER = 1 << 30


def compile(
    model: Source,
    example_inputs: Any = None,
    *,
    target: str | None = None,
    calibration: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Compiled:
    """Compile a module, an exported program or a .pt2 file for one target, or for `board=`.

    With `calibration`, any iterable of inputs, the model is quantized. docs/python.md lists the options.
    """
    (compiled,) = _compile(model, example_inputs, example_kwargs, [target], calibration, options)
    return compiled


def compile_all(
    model: Source,
    example_inputs: Any = None,
    *,
    targets: Sequence[str],
    calibration: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Compiled]:
    """As `compile`, for several targets that then share one calibration, the same scales and the same integer weights.

    What one of the targets rejects stays on the host for all of them.
    """
    if isinstance(targets, str) or not isinstance(targets, Collection) or not targets:
        raise TosacError('targets= takes a list of names, such as ["ethos-u55-128", "tflite-micro"].')
    results = _compile(model, example_inputs, example_kwargs, targets, calibration, options)
    return dict(zip(targets, results, strict=True))


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Each one walks all of PyTorch's objects and the graph's, so a long model would cost more than its share."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or another thread is compiling, and will restore it
            gc.set_threshold(young, middle, old)


@guarded()
@without_full_collections()
def _compile(
    model: Source,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    names: Sequence[str | None],
    calibration: Any,
    given: Mapping[str, Any],
) -> list[Compiled]:
    options = Options.parse(given)
    if not isinstance(kwargs, Mapping | None):
        raise TosacError(f"example_kwargs= takes a dict, not a {type(kwargs).__name__}.")
    targets = [get_target(name, options.settings) for name in names]
    if options.has_a_goal and calibration is None:
        goal = "min_sqnr_db" if options.metric is None else "metric"
        raise TosacError(f"{goal} chooses precisions by measuring, so it needs calibration= (--calibration).")
    program = export_model(model, args, kwargs)
    if calibration is None:
        check_float_constants(program)
    original = Original.of(model, program, options.pixel_input, options.mean, options.std)
    imported = import_program(original.program)
    check_calibration(imported, targets, options, has_data=calibration is not None)
    reading = Reading.for_calibration(imported, options)
    reading.byte_grids = byte_grids_of(program)
    samples = None if calibration is None else Samples(calibration, imported.signature, options, reading)
    is_read_once = isinstance(calibration, Iterator)
    with recorded(samples) if samples and is_read_once else contextlib.nullcontext(samples) as replayable:
        builds = compile_model(imported, targets, replayable, options)
    noted = (build._replace(bundle=with_file_grids(reading.noted_in(build.bundle), program)) for build in builds)
    return [finish(build, original) for build in noted]


def finish(build: Build, original: Original) -> Compiled:
    """The other formats, the self-check, and the warnings."""
    options, blueprint = build.analysis.options, Blueprint.of(build, original)
    bundle = with_formats(build)
    if options.check:
        bundle = self_check(build._replace(bundle=bundle), blueprint)
    for concern in bundle.manifest.warnings:
        warn(concern)
    return Compiled(bundle.sealed(), blueprint=blueprint)


def with_formats(build: Build, leaves_out_c: bool = False) -> Bundle:
    """Adds the formats that are made from a whole bundle. The target has written the others, if it has them."""
    options = build.analysis.options
    partitions = build.bundle.manifest.partitions
    if not partitions and "c" not in options.formats:
        return build.bundle
    bundle = _for_the_device(build)
    for wanted in options.formats if partitions else ["c"]:
        if wanted == "c":
            bundle = bundle.with_notes(*camera_notes(bundle.manifest.program))
            bundle = bundle if leaves_out_c else with_c_sources(bundle, options.name, build)
        elif wanted == "pte":
            from tosac.executorch.pte import build_pte

            bundle = bundle.with_files({f"{prefix(options.name)}.pte": build_pte(bundle, options.pte_ports)})
        elif wanted == "vgf":
            bundle = with_vgf(bundle)
        elif not any(kind.endswith(wanted) for kind in partitions[0].files):
            raise TosacError(f"{bundle.manifest.target} has no {wanted} format. Leave it out, or change the target.")
    return bundle


def _for_the_device(build: Build) -> Bundle:
    """A split model's one .tflite file, and the warnings about what its CPU operators ship as."""
    bundle, device, options, sample = build.bundle, build.device, build.analysis.options, build.analysis.sample
    is_asked_for, concerns = not {"c", "tflite"}.isdisjoint(options.formats), list[str]()
    if isinstance(device, Unsupported) and is_asked_for:
        raise TosacError(no_whole_form(device))
    if isinstance(device, OnDevice):
        if device.file:
            bundle = with_one_file(bundle, options.name, device, has_c="c" in options.formats)
        if is_asked_for:
            concerns += Externs(prefix(options.name), device.joined.graph).warnings()
        if options.check and sample is not None and (is_asked_for or device.file):
            check_cpu_operators(bundle, device.joined, sample, with_builtins=bool(device.file))
    return bundle.with_fields(warnings=(*bundle.manifest.warnings, *concerns))


def warn(concern: str) -> None:
    """At the first frame outside tosac."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    package, wrapper = Path(__file__).parents[1], Path(contextlib.__file__)
    ours = itertools.takewhile(lambda file: package in file.parents or file == wrapper, files)
    warnings.warn(concern, TosacWarning, stacklevel=1 + len(list(ours)))


def check_calibration(model: Model, targets: Sequence[Target], options: Options, has_data: bool) -> None:
    in_integers = any(setting != "float" for setting in options.overrides.values())
    names_a_precision = (options.activations, options.weights) != ("int8", "int8") or in_integers
    for target in targets:
        if has_data and not target.activation_types:
            raise TosacError(f"{target.name} computes in float. Leave out calibration=, or choose an integer target.")
        needs_data = model.has_floats and not model.is_quantized and (names_a_precision or not target.computes_floats)
        if needs_data and not has_data:
            raise TosacError(
                f"To compile a float model to integers for {target.name}, pass calibration= (--calibration) "
                "with a few real inputs, or quantize the model with PT2E first."
            )


@dataclass(frozen=True)
class Samples:
    data: Any
    signature: InputSignature
    options: Options
    reading: Reading

    def __iter__(self) -> Iterator[Sample]:
        options = self.options
        total = count_samples(self.data, self.signature, self.reading) if options.progress else None
        samples = iter_samples(self.data, self.signature, self.reading)
        for done, sample in enumerate(samples, 1):
            yield sample
            if options.progress:
                options.progress(done, total)
