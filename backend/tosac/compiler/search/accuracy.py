"""Measuring one choice of precisions: the model is lowered as it would ship, and run on the samples."""

import enum
import functools
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from tosac.compiler.build import MethodBuild
from tosac.compiler.choices import Choices, PlacementChoices, PrecisionChoices
from tosac.compiler.failures import Failure
from tosac.compiler.pipeline import Pipeline
from tosac.compiler.search.goals import Goal, Results, goals_of
from tosac.ir.randomness import random_state_kept
from tosac.quantize.fidelity import worst_db
from tosac.runtime.executor import States
from tosac.runtime.simulator import Unpredictable

Figures = Mapping[str, float]  # by the option that states the goal, the worst of any method on any target
_CallOutputs = Sequence[Sequence[Tensor]]  # for each of the search's calls
_SLIM_CAUTION = 0.25
_FEW = range(4, 65)


class Margin(enum.IntEnum):
    NONE = 0
    SLIM = 1
    FULL = 2


@dataclass(frozen=True)
class Accuracy:
    figures: Figures  # on all the samples
    held_back_figures: Figures
    reaches: bool = False  # The goals hold on all the samples together.
    is_confirmed: bool = False  # They hold on those that were held back too.
    margin: Margin = Margin.NONE  # on those that the search goes by, as is the next
    db: float = -math.inf
    failure: Failure | None = field(default=None, repr=False)

    def holds_with(self, margin: Margin) -> bool:
        return self.is_confirmed and self.margin >= margin


class Judge:
    """It remembers each verdict, so an attempt that follows a failure repeats no work."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.options = pipeline.options
        self._pipeline = pipeline
        self._verdicts: dict[tuple[PlacementChoices, PrecisionChoices], Accuracy] = {}
        self._expected: _CallOutputs = ()
        self._goals: list[tuple[str, Goal]] = []  # with the method that each is for

    @property
    def goals(self) -> dict[str, Goal]:
        """One for each option."""
        return {goal.option: goal for _, goal in self._goals}

    def show(self, figures: Figures) -> str:
        return " and ".join(goal.show(figures[option]) for option, goal in self.goals.items())

    def measure(self, choices: Choices) -> Accuracy:
        if not self._expected:
            self._prepare(choices.placement)
        key = choices.placement, choices.precision
        if key not in self._verdicts:
            self._verdicts[key] = self._measure(choices)
            self._announce(choices, self._verdicts[key])
        return self._verdicts[key]

    def _prepare(self, placement: PlacementChoices) -> None:
        analysis = self._pipeline.analyze(replace(placement, state_limits=()))  # as the user wrote it
        calls = self._pipeline.search_calls.calls
        with random_state_kept():
            by_method = analysis.float_outputs(calls)
        for name, method in analysis.methods.items():
            goals = goals_of(self.options, name, method.model.output_structure, by_method[name])
            self._goals += ((name, goal) for goal in goals)
        remaining = {name: iter(outputs) for name, outputs in by_method.items()}
        self._expected = [next(remaining[call.method]) for call in calls]

    def _measure(self, choices: Choices) -> Accuracy:
        nothing = dict.fromkeys(self.goals, -math.inf)
        runs = []
        for target_name in self._pipeline.targets:
            draft = self._pipeline.draft(choices, target_name)
            if isinstance(draft, Failure):
                return Accuracy(nothing, nothing, failure=draft)
            try:
                runs.append(self._run(draft))
            except Unpredictable:
                return Accuracy(nothing, nothing)

        calls = self._pipeline.search_calls
        seen = calls.seen_numbers
        held_back = calls.held_back or seen
        figures = self._figures(runs, range(len(calls.calls)), _plain_score)
        held_back_figures = self._figures(runs, held_back, _plain_score)
        is_confirmed = self._hold(held_back_figures) or self._hold(self._figures(runs, held_back, _forgiving_score))
        margin = Margin.NONE
        for caution, earned in ((_SLIM_CAUTION, Margin.SLIM), (1, Margin.FULL)):
            if not self._hold(self._figures(runs, seen, functools.partial(_cautious_score, caution))):
                break
            margin = earned
        pairs = (pair for name in self._pipeline.workload.models for pair in self._pairs(runs, name, seen))
        return Accuracy(
            figures=figures,
            held_back_figures=held_back_figures,
            reaches=self._hold(figures),
            is_confirmed=self._hold(figures) and is_confirmed,
            margin=margin,
            db=min(worst_db(expected, actual) for expected, actual in pairs),
        )

    def _run(self, methods: Mapping[str, MethodBuild]) -> _CallOutputs:
        calls = self._pipeline.search_calls.calls
        progress = self.options.progress
        states = States()
        runners = {name: method.runner(states, for_many_runs=True) for name, method in methods.items()}
        outputs = []
        with random_state_kept():  # A CPU operator may draw numbers.
            for call in calls:
                if call.starts_anew:
                    states.clear()
                outputs.append(runners[call.method](call.sample))
                if progress:
                    progress(len(outputs), len(calls))
        return outputs

    def _pairs(
        self, runs: Sequence[_CallOutputs], method: str, numbers: Collection[int]
    ) -> list[tuple[Results, Results]]:
        """What was expected and what came, for each target. Nothing, if none of those calls is the method's."""
        calls = self._pipeline.search_calls.calls
        own = [number for number in numbers if calls[number].method == method]
        if not own:
            return []
        expected = [self._expected[number] for number in own]
        return [(expected, [run[number] for number in own]) for run in runs]

    def _figures(
        self, runs: Sequence[_CallOutputs], numbers: Collection[int], score: Callable[[Goal, Results, Results], float]
    ) -> Figures:
        figures = dict.fromkeys(self.goals, math.inf)
        for method, goal in self._goals:
            for expected, actual in self._pairs(runs, method, numbers):
                figures[goal.option] = min(figures[goal.option], score(goal, expected, actual))
        return figures

    def _hold(self, figures: Figures) -> bool:
        return all(figures[option] >= goal.least for option, goal in self.goals.items())

    def _announce(self, choices: Choices, accuracy: Accuracy) -> None:
        if accuracy.holds_with(Margin.FULL):
            verdict = "holds"
            if len(self._verdicts) == 1:  # Then there is no search to show.
                return
        elif accuracy.reaches:
            verdict = "little margin"
        else:
            verdict = "too low"
        outcome = f"{self.show(accuracy.figures)}, {verdict}"
        print(f"Precision trial {len(self._verdicts)}: {_describe(choices)}: {outcome}", file=sys.stderr)


def _describe(choices: Choices) -> str:
    precision = choices.precision
    parts = [f"{len(precision.int16_nodes)} widened to int16", f"{len(choices.placement.float_nodes)} in float"]
    if precision.compensates:
        parts.append("compensated weights")
    if precision.weight_noise_db is not None:
        parts.append("coarser weights")
    if precision.packs_tables:
        parts.append("4-bit tables")
    if precision.sparse_nodes:
        parts.append(f"{len(precision.sparse_nodes)} sparse")
    return ", ".join(parts)


def _plain_score(goal: Goal, expected: Results, actual: Results) -> float:
    return goal.score(expected, actual)


def _cautious_score(caution: float, goal: Goal, expected: Results, actual: Results) -> float:
    return goal.cautious_score(expected, actual, caution)


def _forgiving_score(goal: Goal, expected: Results, actual: Results) -> float:
    """Among few samples one near tie, which no precision decides, weighs more than a metric allows."""
    if goal.option == "min_metric" and len(expected) in _FEW:
        return max(goal.scores_without_each_part(expected, actual, len(expected)))
    return goal.score(expected, actual)
