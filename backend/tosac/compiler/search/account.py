"""Telling the user what the search changed, and what that costs."""

from collections.abc import Iterator, Sequence

from tosac.compiler.layers import layers_of
from tosac.compiler.packaging import Build
from tosac.compiler.search.stages import Found
from tosac.quantize.weights import nearest
from tosac.runtime.report import Report, kib

_NAMED_LAYERS = 8


def with_account(build: Build, found: Found) -> Build:
    judge, first, chosen = found
    options = " and ".join(goal.option for goal in judge.goals)
    count, reached = len(judge.samples), judge.show(chosen.scores)
    if chosen is first:
        note = f"{options}: {reached} with no layer widened."
    else:
        note = f"{options}: from {judge.show(first.scores)} to {reached}, with {', and '.join(_changes(found))}."
        note += _cost(found, build)
    note += f" That is on {count} calibration sample{'s' * (count != 1)}"
    if judge.held_back:
        note += f"; the {len(judge.held_back)} held back from the search give {judge.show(chosen.held_back_scores)}."
    else:
        note += ", too few to hold any back."
    bundle = build.bundle.with_notes(note)
    if not (chosen.has_slim_margin and chosen.is_confirmed):
        concern = f"{options} is reached with no margin, so other data may fall short. Check it on data of your own."
        bundle = bundle.with_fields(warnings=(*bundle.manifest.warnings, concern))
    return build._replace(bundle=bundle)


def _changes(found: Found) -> Iterator[str]:
    plan = found.chosen.plan
    layers = layers_of(plan.analysis.model, plan.analysis.graph)

    def listed(nodes: Sequence[str]) -> str:
        names = list(dict.fromkeys(layers[node].name for node in nodes if node in layers))
        rest = len(names) - _NAMED_LAYERS
        return ", ".join(names[:_NAMED_LAYERS]) + f" and {rest} more" * (rest > 0)

    if plan.wide:
        yield f"int16 activations in {listed(plan.wide)}"
    if plan.in_float:
        yield f"float on the host for {listed(plan.in_float)}"
    if plan.coarse:
        yield "a coarser step for each channel of weights, by its effect on the result"
    if plan.packs_tables:
        yield "embedding tables in 4 bits"
    if plan.sparse:
        yield f"two in every four weights at zero in {len(plan.sparse)} layer{'s' * (len(plan.sparse) > 1)}"
    if plan.rounding is not nearest:
        yield "weights rounded to make up for each other's errors"


def _cost(found: Found, build: Build) -> str:
    after, plan = Report(build.bundle.manifest), found.first.plan
    if after.cycles is None and after.memory is None:
        return ""
    before = Report(plan.bare_build(plan.quantize(), build.target, True).bundle.manifest)
    figures = {
        "the cycles": (before.cycles, after.cycles, "{:,}".format),
        "SRAM": (before.sram_bytes, after.sram_bytes, kib),
        "flash": (before.flash_bytes, after.flash_bytes, kib),
    }
    changes = [
        f"{name} from {show(old)} to {show(new)} ({new / old - 1:+.0%})"
        for name, (old, new, show) in figures.items()
        if old and new
    ]
    unseen = " The cycles leave out the host's work." * bool(found.chosen.plan.in_float and after.cycles)
    return f" That takes {', '.join(changes)}.{unseen}" if changes else ""
