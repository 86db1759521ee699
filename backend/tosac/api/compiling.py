"""`tosac.compile` and `tosac.compile_all`."""

import contextlib
import gc
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from tosac.api.compiled import Compiled
from tosac.compiler.analysis import Analysis, analyze
from tosac.compiler.driver import MOST_RETRIES, LayerRejected, build
from tosac.compiler.options import Options
from tosac.compiler.widening import Widened, describe_widening, widen
from tosac.frontend.data.replay import recorded
from tosac.frontend.data.samples import Sample, count_samples, iter_samples
from tosac.frontend.models import export_model
from tosac.frontend.pixels import with_pixel_input
from tosac.frontend.user_module import UserModule
from tosac.ir.signature import InputSignature
from tosac.quantize.scales import Quantized
from tosac.runtime.report import Report
from tosac.targets import get_target
from tosac.targets.base import Target
from tosac.verify.blueprint import Blueprint
from tosac.verify.compare import check_decibels
from tosac.verify.selfcheck import sample_at_hand, self_check
from tosac_schemas.errors import TosacError, TosacWarning, Unsupported

Model = nn.Module | ExportedProgram | str | Path
_NEVER = 1 << 30


def compile(
    model: Model,
    example_inputs: Any = None,
    *,
    target: str,
    calibration: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Compiled:
    """Compile a module, an exported program or a .pt2 file for one target.

    With `calibration`, any iterable of inputs, the model is quantized. docs/python.md lists the options.
    """
    (compiled,) = _compile(model, example_inputs, example_kwargs, [target], calibration, options)
    return compiled


def compile_all(
    model: Model,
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
    if isinstance(targets, str) or not targets:
        raise TosacError('targets= takes a list of names, such as ["ethos-u55-128", "tflite-micro"].')
    return dict(
        zip(targets, _compile(model, example_inputs, example_kwargs, targets, calibration, options), strict=True)
    )


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Each one walks all of PyTorch's objects and the graph's, so a long model would cost more than its share."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # or another thread is compiling, and will restore it
            gc.set_threshold(young, middle, old)


@_without_full_collections()
def _compile(
    model: Model,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    names: Sequence[str],
    calibration: Any,
    given: Mapping[str, Any],
) -> list[Compiled]:
    options, targets = Options.parse(given), [get_target(name) for name in names]
    for target in targets:
        target.check_options(options)
        if calibration is not None and not target.activation_types:
            raise TosacError(
                f"{target.name} computes in float. Leave out the calibration data, or choose an integer target."
            )
    check_decibels(options.min_sqnr_db)
    if options.min_sqnr_db is not None and calibration is None:
        raise TosacError("min_sqnr_db chooses precisions by measuring, so it needs calibration= (--calibration).")
    program = export_model(model, args, kwargs)
    module = UserModule.of(model, program, options.mean, options.std)
    if options.pixel_input:
        program = with_pixel_input(program, options.mean, options.std)
    if calibration is None:
        _check_needs_no_calibration(program, targets, options)
        return compile_program(program, targets, None, options, module)
    samples = _Samples(calibration, InputSignature.of(program), options)
    may_need_two_passes = options.check and options.npu_compiler and any(t.has_command_stream for t in targets)
    if isinstance(calibration, Iterator) and may_need_two_passes:
        with recorded(samples) as replayable:
            return compile_program(program, targets, replayable, options, module)
    return compile_program(program, targets, samples, options, module)


def compile_program(
    program: ExportedProgram,
    targets: Sequence[Target],
    samples: Iterable[Sample] | None,
    options: Options,
    module: UserModule | None,
) -> list[Compiled]:
    """A layer that fails late, as in Vela, goes to the host. Then `samples` are read again."""
    rejected: dict[str, Unsupported] = {}
    while True:
        analysis = analyze(program, targets, samples, options, rejected)
        widened = None if options.min_sqnr_db is None or samples is None else widen(analysis, options.min_sqnr_db)
        quantized = widened.quantized if widened else analysis.quantize()
        try:
            results = [_finish(analysis, quantized, target, widened, module) for target in targets]
            break
        except LayerRejected as fault:
            if not fault.node or fault.node in rejected or len(rejected) == MOST_RETRIES:
                raise
            rejected[fault.node] = fault.reason
    for concern in (concern for compiled in results for concern in compiled.report.warnings):
        warnings.warn(concern, TosacWarning, stacklevel=_depth_of_caller())
    return results


def _finish(
    analysis: Analysis, quantized: Quantized, target: Target, widened: Widened | None, module: UserModule | None
) -> Compiled:
    options = analysis.options
    bundle, steps = build(analysis, quantized, target)
    blueprint = replace(Blueprint.of(analysis, quantized, steps, sample_at_hand(analysis)), module=module)
    if not bundle.manifest.partitions:
        bundle = bundle.with_fields(warnings=(f"Nothing was delegated to {target.name}: the model runs on the host.",))
    if widened:
        note = describe_widening(analysis, widened, target, Report(bundle.manifest).cycles)
        bundle = bundle.with_fields(notes=(*bundle.manifest.notes, note))
    if options.check:
        bundle = self_check(bundle, steps, blueprint, analysis.samples, options.min_sqnr_db)
    return Compiled(bundle.sealed(), blueprint=blueprint)


def _depth_of_caller() -> int:
    """The stack level of the first frame outside tosac."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    ours = itertools.takewhile(
        lambda file: Path(__file__).parent in Path(file).parents or file == contextlib.__file__, files
    )
    return 1 + len(list(ours))


def _check_needs_no_calibration(program: ExportedProgram, targets: Sequence[Target], options: Options) -> None:
    values = [node.meta.get("val") for node in program.graph.nodes]
    has_floats = any(getattr(getattr(value, "dtype", None), "is_floating_point", False) for value in values)
    if not has_floats or any("quantized_decomposed" in str(node.target) for node in program.graph.nodes):
        return
    for target in targets:
        if (
            not target.computes_floats
            or (options.activations, options.weights) != ("int8", "int8")
            or options.overrides
        ):
            raise TosacError(
                f"To compile a float model to integers for {target.name}, pass calibration= (--calibration) "
                "with a few real inputs, or quantize the model with PT2E first."
            )


@dataclass(frozen=True)
class _Samples:
    data: Any
    signature: InputSignature
    options: Options

    def __iter__(self) -> Iterator[Sample]:
        options = self.options
        total = count_samples(self.data, self.signature) if options.progress else None
        mean, std = (None, None) if options.pixel_input else (options.mean, options.std)
        for done, sample in enumerate(iter_samples(self.data, self.signature, mean=mean, std=std), 1):
            yield sample
            if options.progress:
                options.progress(done, total)
