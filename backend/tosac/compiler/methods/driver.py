"""From several imported methods to their builds, which share one block of weights."""

import contextlib
import itertools
import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

from tosac.compiler import memory
from tosac.compiler.analysis import Analysis, analyze
from tosac.compiler.blame import LateRejection
from tosac.compiler.driver import checked_build, with_late_rejections
from tosac.compiler.methods.alignment import aligned_forms
from tosac.compiler.methods.calibration import calibrated, quantized_alike
from tosac.compiler.methods.schedule import Schedule
from tosac.compiler.methods.sharing import Shared, share, weight_bytes
from tosac.compiler.options import Options
from tosac.compiler.packaging import Build
from tosac.compiler.placement import Placer
from tosac.compiler.precisions import overrides_of_each
from tosac.compiler.scores import Change, keeping_scores
from tosac.compiler.tied_tables import is_as_good, sharing_tables
from tosac.ir.model import Model, Rejections
from tosac.runtime.report import Report
from tosac.targets.base import Target
from tosac_schemas.errors import TosacError, in_method
from tosac_schemas.graph import Graph

_NEARLY_ONCE = 1.06  # Each method has scales and tables of its own.
# By `optimize`, the percents of flash that a form must save for each percent more of the cycles, and of the SRAM.
_WEIGHTS = {None: (0.5, 0.25), "flash": (0.25, 0.0), "sram": (0.5, 20.0), "cycles": (20.0, 0.0)}


def compile_together(models: Mapping[str, Model], target: Target, calls: Schedule | None, options: Options) -> Shared:
    """`calls` are those to calibrate on. The budgets are for all the methods at once."""
    budget, own = options.sram_budget, replace(options, flash_budget=None)
    shared = _cheapest(_builds(models, target, calls, own), target)
    if budget and shared.memory and shared.memory.sram_bytes > budget:  # Each method saw only its own states.
        largest = max(each.sram_bytes for build in shared.builds.values() if (each := build.bundle.manifest.memory))
        left = max(budget - (shared.memory.sram_bytes - largest), 1)
        shared = _cheapest(_builds(models, target, calls, replace(own, sram_budget=left)), target)
    memory.check_budgets(shared.memory, target, options)
    return shared


def _cheapest(builds: Mapping[str, Build], target: Target) -> Shared:
    """Each method's own best form may store a layer in a way of its own, so forms that agree are tried too."""
    best = share(builds, target)
    formats = target.settings.formats
    if not best.pool or ("tflite" in formats and "c" not in formats):  # Those files share nothing.
        return best
    for graphs in aligned_forms({name: build.quantized.graph for name, build in builds.items()}):
        if _is_stored_once(best):
            break
        for fixed in target.with_fixed_schedules():
            with contextlib.suppress(TosacError):  # Then that form does not fit, or the target rejects it.
                other = share({name: _rebuilt(build, graphs[name], fixed) for name, build in builds.items()}, target)
                best = min(best, other, key=_cost)
    return best


def _is_stored_once(shared: Shared) -> bool:
    return not shared.pool or len(shared.pool.data) <= _NEARLY_ONCE * max(map(weight_bytes, shared.builds.values()))


def _rebuilt(build: Build, graph: Graph, target: Target) -> Build:
    """The layers are still held against the graph that calibration saw."""
    other = checked_build(build.analysis, replace(build.quantized, graph=graph), target, None)
    return other._replace(quantized=build.quantized)


def _cost(shared: Shared) -> float:
    pooled = shared.pooled_memory
    assert pooled
    for_cycles, for_sram = _WEIGHTS[next(iter(shared.builds.values())).analysis.options.optimize]
    cycles = statistics.geometric_mean(Report(build.bundle.manifest).cycles or 1 for build in shared.builds.values())
    return math.log(pooled.flash_bytes) + for_cycles * math.log(cycles) + for_sram * math.log(pooled.sram_bytes + 1)


def _builds(models: Mapping[str, Model], target: Target, calls: Schedule | None, options: Options) -> dict[str, Build]:
    rejected: dict[str, Rejections] = {name: {} for name in models}
    for retries in itertools.count():
        analyses, builds = _analyses(models, target, calls, options, rejected), dict[str, Build]()
        for name, quantized in quantized_alike(analyses).items():
            with in_method(name):
                try:
                    builds[name] = checked_build(analyses[name], quantized, target, None)
                except LateRejection as late:
                    rejected[name] = with_late_rejections(rejected[name], late, retries)
                    break
        if len(builds) == len(models):
            break
    return builds


def _analyses(
    models: Mapping[str, Model],
    target: Target,
    calls: Schedule | None,
    options: Options,
    on_host: Mapping[str, Rejections],
) -> dict[str, Analysis]:
    def analyzed(placers: Mapping[str, Placer]) -> dict[str, Analysis]:
        def with_changes(changes: Mapping[str, Change]) -> dict[str, Analysis]:
            found = {}
            for name, model in models.items():
                with in_method(name):
                    alone = analyze(model, placers[name], None, options, on_host[name], *changes.get(name, Change()))
                found[name] = replace(alone, shares_states=True)
            return calibrated(found, calls) if calls else found

        return keeping_scores(with_changes({}), with_changes).analyses

    overrides = overrides_of_each(options.overrides, models)
    plain = {
        name: Placer.of(model, [target], replace(options, overrides=overrides[name]), calls is not None)
        for name, model in models.items()
    }
    apart = analyzed(plain)
    sharing = {name: placer for name in models if (placer := sharing_tables(plain[name], models[name], options))}
    shared = analyzed(plain | sharing) if sharing else apart
    return shared if all(is_as_good(shared[name], apart[name]) for name in sharing) else apart
