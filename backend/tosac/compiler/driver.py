"""The one driver: place -> calibrate -> quantize -> partition -> lower -> build -> check the command streams."""

import functools
from collections.abc import Iterable, Sequence

from tosac.compiler.analysis import Analysis, analyze
from tosac.compiler.blame import LateRejection, name_of_layer
from tosac.compiler.lowering import Part, lower
from tosac.compiler.miscompiles import find_miscompile
from tosac.compiler.options import Options
from tosac.compiler.packaging import Build, package
from tosac.compiler.placement import Placer
from tosac.compiler.ports import with_channel_ports
from tosac.compiler.search.account import with_account
from tosac.compiler.search.stages import search
from tosac.compiler.search.trials import Plan
from tosac.ir.model import Model, Rejections, Sample
from tosac.passes.channel_ports import without_conversions
from tosac.passes.partition import Tags
from tosac.quantize.scales import Quantized
from tosac.targets.base import Target
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Origin

_FOR_THE_GOAL = Unsupported("the accuracy that was asked for needs it in float", "ask for less")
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

    def analyzed(in_float: Sequence[str] = ()) -> Analysis:
        hosted = rejected | dict.fromkeys(in_float, _FOR_THE_GOAL)
        run = functools.partial(analyze, model, placer, samples, options, hosted)
        return with_channel_ports(run(), run)

    while True:
        analysis = analyzed()
        try:
            found = search(analysis, analyzed) if options.has_a_goal else None
            plan = found.chosen.plan if found else Plan(analysis)
            quantized = plan.quantize()
            builds = [_build(plan.analysis, quantized, target, tags) for target in targets]
            return [with_account(build, found) for build in builds] if found else builds
        except LateRejection as late:
            if late.rejections.keys() <= {"", *rejected} or retries == _MOST_RETRIES:
                raise
            rejected, retries = rejected | late.rejections, retries + 1


def _build(analysis: Analysis, quantized: Quantized, target: Target, tags: Tags) -> Build:
    """Raises `LateRejection` rather than return a wrong stream."""
    options, graph, suspects = analysis.options, without_conversions(quantized.graph)[0], dict[str, Origin]()
    while True:
        wary = target.wary_of(frozenset(suspects))
        steps = lower(analysis, graph, wary, tags)
        build = package(analysis, quantized, steps, wary)
        bundle, parts, budget = build.bundle, [step for step in steps if isinstance(step, Part)], build.partition_budget
        fault = find_miscompile(bundle, parts, wary, budget, analysis.sample) if options.check else None
        if fault is None:
            names = map(name_of_layer, suspects.values())
            notes = (f"Vela miscompiled {name}, so it is kept apart from its neighbours." for name in names)
            return build._replace(bundle=bundle.with_notes(*notes), target=target)
        if fault.origin.node in suspects or len(suspects) == _MOST_RETRIES:
            advice = "try another memory mode or NPU, or another version of ethos-u-vela"
            reason = Unsupported(f"Vela miscompiles it, and the command stream {fault.symptom}", advice)
            raise LateRejection({fault.origin: reason})
        suspects[fault.origin.node] = fault.origin
