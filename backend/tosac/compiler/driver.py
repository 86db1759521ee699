"""The one driver: place -> calibrate -> quantize -> partition -> lower -> build -> check the command streams."""

import contextlib
import functools
from collections.abc import Iterable, Sequence

from tosac.compiler.analysis import Analysis, analyze
from tosac.compiler.blame import LateRejection, name_of_layer, too_long_to_compile
from tosac.compiler.lowering import Part, lower
from tosac.compiler.memory import unchecked_board_budgets
from tosac.compiler.miscompiles import find_failure, find_miscompile
from tosac.compiler.moved_streams import check_moved_streams
from tosac.compiler.options import Options
from tosac.compiler.packaging import Build, package
from tosac.compiler.placement import Placer
from tosac.compiler.ports import with_channel_ports
from tosac.compiler.search.account import with_account
from tosac.compiler.search.spending import spend
from tosac.compiler.search.stages import search
from tosac.compiler.search.trials import Plan
from tosac.compiler.tied_tables import is_as_good, sharing_tables
from tosac.ir.model import Model, Rejections, Sample
from tosac.passes.channel_ports import without_conversions
from tosac.passes.partition import Tags
from tosac.quantize.scales import Quantized
from tosac.runtime.report import Report
from tosac.targets.base import CompilerFault, CompilerTimeout, Target
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import Op, Origin

_FOR_THE_GOAL = Unsupported("the accuracy that was asked for needs it in float", "ask for less")
_WORTH_MOVING = 0.95
_MOST_RETRIES = 16  # Each can cost a dozen runs of Vela, and so many mean that the cause is not in any one layer.


def compile_model(
    model: Model,
    targets: Sequence[Target],
    samples: Iterable[Sample] | None,
    options: Options,
    on_host: Rejections | None = None,
    tags: Tags = None,
    is_whole_program: bool = True,
) -> list[Build]:
    """`on_host` and `tags` are a partitioner's own choices. If a node fails late, `samples` are read again.

    One delegate of a larger program cannot choose the memory mode, which the others share.
    """
    placer, rejected = Placer.of(model, targets, options, samples is not None), on_host or {}
    retries = 0

    def analyzed(in_float: Sequence[str] = ()) -> Analysis:
        hosted = {**rejected, **dict.fromkeys(in_float, _FOR_THE_GOAL)}
        run = functools.partial(analyze, model, placer, samples, options, hosted)
        apart = with_channel_ports(run(), run)
        if not (sharing := sharing_tables(placer, model, options)):
            return apart
        run = functools.partial(analyze, model, sharing, samples, options, hosted)
        shared = with_channel_ports(run(), run)
        return shared if is_as_good(shared, apart) else apart

    while True:
        analysis = analyzed()
        try:
            found = spend(search(analysis, analyzed)) if options.has_a_goal else None
            plan = found.chosen.plan if found else Plan(analysis)
            quantized = plan.quantize()
            builds = [
                (_best_build if is_whole_program else checked_build)(plan.analysis, quantized, target, tags)
                for target in targets
            ]
            return [with_account(build, found) for build in builds] if found else builds
        except LateRejection as late:
            rejected, retries = with_late_rejections(rejected, late, retries), retries + 1


def with_late_rejections(rejected: Rejections, late: LateRejection, retries: int) -> Rejections:
    """Raises `late` if another try is of no use."""
    if late.rejections.keys() <= {"", *rejected} or retries == _MOST_RETRIES:
        raise late
    return {**rejected, **late.rejections}


def _best_build(analysis: Analysis, quantized: Quantized, target: Target, tags: Tags) -> Build:
    """With the weights in SRAM, if the user asks for the fewest cycles and there is room."""
    options, build = analysis.options, checked_build(analysis, quantized, target, tags)
    before, other = Report(build.bundle.manifest), target.with_weights_in_sram()
    if not (options.optimize == "cycles" and other and options.sram_budget and before.cycles):
        return build
    weights = sum(each.estimate.flash_bytes for each in before.partitions if each.estimate)
    with contextlib.suppress(TosacError):  # Then they do not fit.
        moved = checked_build(analysis, quantized, other, tags) if weights < 2 * options.sram_budget else build
        if (cycles := Report(moved.bundle.manifest).cycles) and cycles < before.cycles * _WORTH_MOVING:
            note = (
                f"The weights are in spare SRAM, which takes the cycles from {before.cycles:,} to {cycles:,}. "
                "The memory mode is now Sram_Only, so the firmware must put the model in RAM and set the driver to "
                "match. Naming a memory mode prevents this."
            )
            return moved._replace(bundle=moved.bundle.with_notes(note))
    return build


def checked_build(analysis: Analysis, quantized: Quantized, target: Target, tags: Tags) -> Build:
    """Raises `LateRejection` rather than return a wrong stream."""
    options, graph = analysis.options, without_conversions(quantized.graph)[0]
    suspects, banned = dict[str, Origin](), set[str]()
    while True:
        wary = target.wary_of(frozenset(suspects), frozenset(banned))
        steps = lower(analysis, graph, wary, tags)
        try:
            build = package(analysis, quantized, steps, wary)
        except CompilerTimeout as timeout:
            raise too_long_to_compile(part.lowered.graph for part in _parts(steps)) or timeout from None
        except CompilerFault:
            if not (fault := find_failure(_parts(steps), wary)):
                raise
        else:
            fault = find_miscompile(build.bundle, _parts(build.steps), wary, analysis.sample) if options.check else None
        if fault is None:
            if options.check:
                check_moved_streams(build)
            names = map(name_of_layer, suspects.values())
            notes = [f"Vela miscompiled {name}, so it is kept apart from its neighbours." for name in names]
            notes += unchecked_board_budgets(build.bundle.manifest, target, options)
            return build._replace(bundle=build.bundle.with_notes(*notes), target=target)
        if fault.origin.node not in suspects and len(suspects) < _MOST_RETRIES:
            suspects[fault.origin.node] = fault.origin
        elif fault.candidate and fault.candidate not in banned:
            banned.add(fault.candidate)
        else:
            advice = "try another memory mode or NPU, or another version of ethos-u-vela"
            raise LateRejection({fault.origin: Unsupported(fault.reason, advice)})


def _parts(steps: Sequence[Op | Part]) -> list[Part]:
    return [step for step in steps if isinstance(step, Part)]
