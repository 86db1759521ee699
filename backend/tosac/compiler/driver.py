"""The one driver: place -> calibrate -> quantize -> partition -> lower -> build -> check the command streams."""

from collections.abc import Iterable, Sequence

from tosac.compiler import memory
from tosac.compiler.analysis import Analysis, analyze
from tosac.compiler.blame import LateRejection, name_of_layer
from tosac.compiler.lowering import Part, lower
from tosac.compiler.miscompiles import find_miscompile
from tosac.compiler.options import Options
from tosac.compiler.packaging import Build, package
from tosac.compiler.placement import Placer
from tosac.compiler.widening import Widened, describe_widening, widen
from tosac.ir.model import Model, Rejections, Sample
from tosac.passes.partition import Tags
from tosac.quantize.scales import Quantized
from tosac.runtime.report import Report
from tosac.targets.base import Target
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Origin

_MOST_RETRIES = 16  # Each can cost a dozen runs of Vela, and so many mean that the cause is not in any one layer.


def compile_model(
    model: Model,
    targets: Sequence[Target],
    samples: Iterable[Sample] | None,
    options: Options,
    on_host: Rejections | None = None,
    tags: Tags = None,
) -> list[Build]:
    """`on_host` and `tags` are a partitioner's own choices. If a node fails late, `samples` are read again."""
    placer, rejected = Placer.of(model, targets, options, samples is not None), dict(on_host or {})
    retries = 0
    while True:
        analysis = analyze(model, placer, samples, options, rejected)
        try:
            widened = None if options.min_sqnr_db is None else widen(analysis, options.min_sqnr_db)
            quantized = widened.quantized if widened else analysis.quantize()
            builds = [_build(analysis, quantized, target, tags) for target in targets]
            return [_with_widening(build, widened) for build in builds] if widened else builds
        except LateRejection as late:
            if late.rejections.keys() <= {"", *rejected} or retries == _MOST_RETRIES:
                raise
            rejected, retries = rejected | late.rejections, retries + 1


def _with_widening(build: Build, widened: Widened) -> Build:
    note = describe_widening(build.analysis, widened, build.target, Report(build.bundle.manifest).cycles)
    return build._replace(bundle=build.bundle.with_notes(note))


def _build(analysis: Analysis, quantized: Quantized, target: Target, tags: Tags) -> Build:
    """Raises `LateRejection` rather than return a wrong stream."""
    options, graph, suspects = analysis.options, quantized.graph, dict[str, Origin]()
    while True:
        wary = target.wary_of(frozenset(suspects))
        steps = lower(analysis, graph, wary, tags)
        bundle = package(analysis, quantized, steps, wary)
        parts, budget = [step for step in steps if isinstance(step, Part)], memory.arena_budget(analysis, graph, steps)
        fault = find_miscompile(bundle, parts, wary, budget, analysis.sample) if options.check else None
        if fault is None:
            names = map(name_of_layer, suspects.values())
            notes = (f"Vela miscompiled {name}, so it is kept apart from its neighbours." for name in names)
            return Build(bundle.with_notes(*notes), target, analysis, quantized, steps)
        if fault.origin.node in suspects or len(suspects) == _MOST_RETRIES:
            advice = "try another memory mode or NPU, or another version of ethos-u-vela"
            reason = Unsupported(f"Vela miscompiles it, and the command stream {fault.symptom}", advice)
            raise LateRejection({fault.origin: reason})
        suspects[fault.origin.node] = fault.origin
