"""The search for a partition's best form and flags. A model of the costs proposes, and Vela decides.

What is tried never depends on the size of a budget, so a looser one cannot give a slower result.
"""

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tosac.ir.primitives import traits
from tosac.passes.constants import share_weights
from tosac.passes.running import dump, run_passes
from tosac.passes.tiles import with_tiles
from tosac.runtime.workers import workers
from tosac.targets.base import Lowered
from tosac.targets.ethos_u.rewrites import rewrite_for_ethos_u
from tosac.targets.ethos_u.rewrites.cost import Npu
from tosac.targets.ethos_u.tiling import Plan, TilePlanner
from tosac.targets.ethos_u.vela import VelaError, VelaResult
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Graph
from tosac_serializer.tosa import write_tosa

Flags = tuple[str, ...]
SMALLEST: Flags = ("--optimise=Size",)
SAME_SPEED = 1.01
_WORTH_SAVING = 0.97
# 1% of the cycles is spent if that saves this many percent: within SAME_SPEED, and with optimize="sram" beyond it.
_CYCLES_PER_SRAM, _FURTHER_CYCLES_PER_SRAM = 3, 4
_CYCLES_PER_FLASH = 0.25
# Multiples of a form's least SRAM. To Vela that is only an aim, and its schedules change in jumps.
QUICK_AIMS, _AIMS, _AIMS_IN_TILES = (1.1, 1.25, 1.5), (1.1, 1.25, 1.4, 1.5, 1.8, 2.4, 3.2, 5), (1.1, 1.4)
_EXTRAS = (0.02, 0.06, 0.15, 0.5)  # what tiles may add to the cycles, by the model
_MOST_TO_TILE = 1500  # operators


@dataclass(frozen=True, eq=False)
class Form:
    name: str
    graph: Graph
    lowered: Lowered
    tosa: bytes
    is_tiled: bool = False


class Outcome(NamedTuple):
    form: Form
    result: VelaResult

    @property
    def name(self) -> str:
        return " ".join((self.form.name, *self.result.flags))


@dataclass(frozen=True)
class Search:
    """`lower` gives a mid graph's TOSA, and `run` is Vela."""

    plain: Graph  # before any rewrite
    npu: Npu
    lower: Callable[[Graph], Lowered]
    run: Callable[[bytes, Flags], VelaResult]
    may_set_flags: bool

    def outcomes(self, usual: Form, is_thorough: bool, for_flash: bool) -> list[Outcome]:
        """The first is that of `usual` with no flag."""
        with workers(min(os.cpu_count() or 1, 4)) as pool:

            def attempt(tries: Iterable[tuple[Form, Flags]]) -> list[Outcome]:
                pending = [pool.submit(self._attempt, *each) for each in tries if self.may_set_flags or not each[1]]
                return [outcome for each in pending if (outcome := each.result())]

            first = pool.submit(self.run, usual.tosa, ())
            floors = attempt([(usual, SMALLEST)])
            found = [Outcome(usual, first.result()), *floors]
            others = [*self._form("without rewrites", (), None)] if for_flash else []
            if is_thorough:
                others = _apart_from(usual, [*others, *self._all_forms()])
                found += attempt((form, flags) for form in others for flags in ((), SMALLEST))
                found += attempt(_aims(found, is_thorough))
            else:
                # A run takes seconds on a large model, so each round shows what the next can leave out.
                aims = list(_aims(found, is_thorough))
                tight, loose = aims[:-2], aims[-2:]
                found += (aimed := attempt(loose))
                is_still_free = all(each.result.cycles <= found[0].result.cycles * SAME_SPEED for each in aimed)
                to_beat = best_of(found, None, None).result.sram_bytes * _WORTH_SAVING
                others = _apart_from(usual, [*others, *self._free_forms(to_beat)])
                found += attempt([*tight * is_still_free, *((form, ()) for form in others)])
        dump(
            "Vela's candidates:", *(f"  {o.name}: {o.result.cycles} cycles, {o.result.sram_bytes} bytes" for o in found)
        )
        return found

    def _attempt(self, form: Form, flags: Flags) -> Outcome | None:
        try:
            return Outcome(form, self.run(form.tosa, flags))
        except VelaError as error:
            dump(f"{form.name} is dropped: {error}")
            return None

    def _all_forms(self) -> Iterator[Form]:
        streamed = replace(self.npu, must_stream=True)
        yield from self._tiled_forms(self.npu, _EXTRAS)
        yield from self._form("streamed", (), streamed)
        yield from self._tiled_forms(streamed, _EXTRAS)

    def _free_forms(self, sram_to_beat: float) -> Iterator[Form]:
        """Tiles of a transformer read its weights again, so they are never free."""
        if not any(traits(op).is_product for op in self.plain.ops):
            yield from self._tiled_forms(self.npu, _EXTRAS[:1], sram_to_beat)

    def _tiled_forms(self, npu: Npu, extras: Sequence[float], sram_to_beat: float = math.inf) -> Iterator[Form]:
        if len(self.plain.ops) > _MOST_TO_TILE:
            return
        planner = TilePlanner(self.plain, npu, sram_to_beat)
        plans = [*map(planner.smallest, extras)]
        plans += [] if npu.must_stream else [planner.smallest(extras[0], only_channels=True)]
        for plan in filter(None, dict.fromkeys(plans)):
            yield from self._form(f"{'streamed' if npu.must_stream else 'rewritten'} in {_describe(plan)}", plan, npu)

    def _form(self, name: str, plan: Plan, npu: Npu | None) -> Iterator[Form]:
        try:
            graph = run_passes(self.plain, functools.partial(with_tiles, stages=plan))
            graph = run_passes(rewrite_for_ethos_u(graph, npu) if npu else graph, share_weights)
            lowered = self.lower(graph)
        except Unsupported as reason:
            dump(f"{name} is dropped: {reason}.")
            return
        yield Form(name, graph, lowered, write_tosa(lowered.graph), bool(plan))


def _apart_from(usual: Form, forms: Iterable[Form]) -> list[Form]:
    return list({form.tosa: form for form in forms if form.tosa != usual.tosa}.values())


def _describe(plan: Plan) -> str:
    """Such as "6 tiles, 9 slices", where slices are of channels."""
    words = (f"{stage.tiles} {'slices' if stage.axis == -1 else 'tiles'}" for stage in plan)
    return ", ".join(f"{count} x {word}" if count > 1 else word for word, count in Counter(words).items())


def _aims(found: Sequence[Outcome], is_thorough: bool) -> Iterator[tuple[Form, Flags]]:
    """Between a form's smallest schedule and its fastest, where the first is slower."""
    fastest = {each.form: each.result for each in found if not each.result.flags}
    for form, smallest in (each for each in found if each.result.flags and each.form in fastest):
        if smallest.cycles > fastest[form].cycles * (1 if is_thorough else SAME_SPEED):
            factors = _AIMS_IN_TILES if form.is_tiled else _AIMS if is_thorough else QUICK_AIMS
            aims = (int(smallest.sram_bytes * factor) for factor in factors)
            yield from (
                (form, (f"--arena-cache-size={aim}",)) for aim in aims if aim < fastest[form].sram_bytes * _WORTH_SAVING
            )


def best_of(outcomes: Sequence[Outcome], budget: int | None, optimize: str | None) -> Outcome:
    """If none fits, the smallest."""
    fitting = [each for each in outcomes if budget is None or each.result.sram_bytes <= budget]
    if not fitting:
        return min(outcomes, key=lambda each: (each.result.sram_bytes, each.result.cycles))
    if optimize == "sram":
        return min(fitting, key=lambda each: each.result.sram_bytes * each.result.cycles**_FURTHER_CYCLES_PER_SRAM)
    if optimize == "flash":
        least = min(each.result.flash_bytes * each.result.cycles**_CYCLES_PER_FLASH for each in fitting)
        fitting = [
            each for each in fitting if each.result.flash_bytes * each.result.cycles**_CYCLES_PER_FLASH <= least * 1.01
        ]
    fastest = min(fitting, key=lambda each: (each.result.cycles, each.result.sram_bytes))
    if optimize == "cycles" or (budget and not optimize):
        return fastest
    as_fast = (each for each in fitting if each.result.cycles <= fastest.result.cycles * SAME_SPEED)
    return min(as_fast, key=lambda each: each.result.sram_bytes * each.result.cycles**_CYCLES_PER_SRAM)
