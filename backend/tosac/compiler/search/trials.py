"""Trying one choice of precisions: the model is lowered as it would ship, and run on the samples."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tosac.compiler.analysis import Analysis
from tosac.compiler.lowering import lower
from tosac.compiler.measuring import runner_of_build
from tosac.compiler.packaging import Build, package
from tosac.compiler.search.goals import Goal, Results, goals_of
from tosac.ir.randomness import random_state_kept
from tosac.passes.channel_ports import without_conversions
from tosac.quantize.compensation import Compensation
from tosac.quantize.fidelity import worst_db
from tosac.quantize.scales import Quantized
from tosac.quantize.tables import with_packed_tables
from tosac.quantize.weights import Rounding, nearest
from tosac.runtime.simulator import Unpredictable
from tosac.targets.base import Target
from tosac_schemas.graph import Array, DType, Value

_HELD_BACK = 4  # one sample in this many
_SLIM_MARGIN = 0.25
_FEW = range(4, 65)


@dataclass(frozen=True)
class Plan:
    analysis: Analysis
    wide: Sequence[str] = ()  # the nodes that get 16-bit activations, the most useful first
    rounding: Rounding = nearest
    in_float: Sequence[str] = ()  # the nodes that `analysis` keeps on the host for the search
    coarse: Mapping[Value, Array] = field(default_factory=dict)  # the least step for each channel of a weight
    packs_tables: bool = False
    sparse: Sequence[Value] = ()  # the weights of which two in every four are zero

    def quantize(self) -> Quantized:
        given = self.analysis.placer.precisions
        wide = {node: replace(given.by_node.get(node, given.default), activations=DType.INT16) for node in self.wide}
        rounding = self.rounding.with_sparse(self.sparse) if isinstance(self.rounding, Compensation) else self.rounding
        quantized = self.analysis.quantize(replace(given, by_node={**given.by_node, **wide}), rounding, self.coarse)
        return replace(quantized, graph=with_packed_tables(quantized.graph)) if self.packs_tables else quantized

    def bare_build(self, quantized: Quantized, target: Target, npu_compiler: bool) -> Build:
        unbounded = {"formats": (), "optimize": None, "sram_budget": None, "flash_budget": None}
        options = replace(self.analysis.options, npu_compiler=npu_compiler, **unbounded)  # type: ignore[arg-type]
        analysis, target = replace(self.analysis, options=options), type(target)(target.name, options.settings)
        steps = lower(analysis, without_conversions(quantized.graph)[0], target)
        return package(analysis, quantized, steps, target, joins=npu_compiler)


@dataclass(frozen=True)
class Trial:
    """The figures are the worst target's."""

    plan: Plan
    scores: Sequence[float]  # for each goal, on all the samples
    held_back_scores: Sequence[float]
    db: float = -math.inf  # on the samples that the search goes by, as are the next two
    has_margin: bool = False
    has_slim_margin: bool = False
    is_confirmed: bool = False  # by the samples that were held back
    reaches: bool = False  # on all of them together


class Judge:
    def __init__(self, analysis: Analysis) -> None:
        self.samples, self._progress = analysis.search_samples, analysis.options.progress
        with random_state_kept():
            self._expected = analysis.float_results(self.samples)
        self.goals = goals_of(analysis.options, analysis.model.output_structure, self._expected)
        count = len(self.samples)
        last = range(count - count // _HELD_BACK, count)  # of a stream, where neighbours are much alike
        self.held_back = last if analysis.model.states else range(_HELD_BACK - 1, count, _HELD_BACK)
        self._seen = [index for index in range(count) if index not in self.held_back]
        self.seen_samples = [self.samples[index] for index in self._seen]
        self.trials: list[Trial] = []

    def run(self, plan: Plan) -> Trial:
        """Raises `LateRejection`."""
        quantized = plan.quantize()
        try:
            runs = [self._results(plan.bare_build(quantized, each, False)) for each in plan.analysis.placer.targets]
        except Unpredictable:
            return self.failed(plan)
        parts = {"all": range(len(self.samples)), "seen": self._seen, "held back": self.held_back or self._seen}

        def worst(part: str, figure: Callable[[Results, Results], float]) -> float:
            wanted, *got = ([each[index] for index in parts[part]] for each in (self._expected, *runs))
            return min(figure(wanted, each) for each in got)

        def has_margin(caution: float) -> bool:
            cautious = (functools.partial(goal.cautious_score, caution=caution) for goal in self.goals)
            return self._hold(worst("seen", each) for each in cautious)

        overall, held_back = ([worst(part, goal.score) for goal in self.goals] for part in ("all", "held back"))
        reaches, slim = self._hold(overall), has_margin(_SLIM_MARGIN)
        forgiven = (worst("held back", functools.partial(_without_the_worst, goal)) for goal in self.goals)
        is_confirmed = reaches and (self._hold(held_back) or self._hold(forgiven))
        db = worst("seen", worst_db)
        return self._noted(Trial(plan, overall, held_back, db, slim and has_margin(1), slim, is_confirmed, reaches))

    def _hold(self, figures: Iterable[float]) -> bool:
        return all(figure >= goal.least for figure, goal in zip(figures, self.goals, strict=True))

    def failed(self, plan: Plan) -> Trial:
        nothing = [-math.inf] * len(self.goals)
        return self._noted(Trial(plan, nothing, nothing))

    def show(self, scores: Sequence[float]) -> str:
        return " and ".join(goal.show(score) for goal, score in zip(self.goals, scores, strict=True))

    def _results(self, build: Build) -> Results:
        results = []
        with random_state_kept():  # a host operator may draw numbers
            for outputs in map(runner_of_build(build, for_many_runs=True), self.samples):
                results.append(outputs)
                if self._progress:
                    self._progress(len(results), len(self.samples))
        return results

    def _noted(self, trial: Trial) -> Trial:
        self.trials.append(trial)
        plan, is_done = trial.plan, trial.has_margin and trial.is_confirmed
        if len(self.trials) > 1 or not is_done:
            rounding = ", compensated weights" * (plan.rounding is not nearest)
            rounding += ", coarser weights" * bool(plan.coarse) + ", 4-bit tables" * plan.packs_tables
            rounding += f", {len(plan.sparse)} sparse" * bool(plan.sparse)
            verdict = "holds" if is_done else "little margin" if trial.reaches else "too low"
            choice = f"{len(plan.wide)} widened to int16, {len(plan.in_float)} in float{rounding}"
            outcome = f"{self.show(trial.scores)}, {verdict}"
            print(f"Precision trial {len(self.trials)}: {choice}: {outcome}", file=sys.stderr)
        return trial


def _without_the_worst(goal: Goal, expected: Results, actual: Results) -> float:
    """Among few samples one near tie, which no precision decides, weighs more than the goal allows."""
    is_one_too_many = len(expected) in _FEW and goal.option == "min_metric"
    return max(goal.scores_without_each_part(expected, actual, len(expected))) if is_one_too_many else -math.inf
