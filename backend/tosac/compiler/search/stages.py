"""The stages, from the cheapest: int8, compensated weights, int16 for some layers, and float for a few."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tosac.compiler.analysis import Analysis
from tosac.compiler.blame import LateRejection
from tosac.compiler.layers import layers_of
from tosac.compiler.lowering import Part
from tosac.compiler.search.ranking import choose_for_float, measure_harms, rank_for_int16
from tosac.compiler.search.trials import Judge, Plan, Trial
from tosac.quantize.compensation import Compensation
from tosac.quantize.weights import nearest
from tosac_schemas.errors import TosacError

_MOST_MOVES_TO_FLOAT = 8
_SAME_DB = 0.5
_CLEARLY_FASTER = 0.99
_PRECISION_OF_BISECTION = 24  # A long list is tried in this many steps.


class Found(NamedTuple):
    judge: Judge
    first: Trial  # as it would be without a goal
    chosen: Trial


def search(analysis: Analysis, with_in_float: Callable[[Sequence[str]], Analysis]) -> Found:
    """Raises `TosacError` if the goal is out of reach, and `LateRejection` if the model fails as it is."""
    judge = Judge(analysis)
    first = judge.run(Plan(analysis))
    if _holds(first):
        return Found(judge, first, first)
    plan = first.plan
    for moves in range(_MOST_MOVES_TO_FLOAT + 1):
        level = _Level(judge, plan)
        if not moves and _holds(level.narrowest):
            return Found(judge, first, level.narrowest)
        if level.widest.has_slim_margin and level.widest.is_confirmed:
            return Found(judge, first, level.cheapest())
        may_move = analysis.options.fallback == "host" and moves < _MOST_MOVES_TO_FLOAT
        if not (more := level.next_in_float() if may_move else []):
            break
        in_float = [*plan.in_float, *more]
        plan = Plan(with_in_float(in_float), in_float=in_float)
    if reaching := [trial for trial in judge.trials if trial.reaches]:
        most_db = max(trial.db for trial in reaching)
        return Found(judge, first, next(trial for trial in reaching if trial.db > most_db - _SAME_DB))
    raise TosacError(_out_of_reach(judge))


def _holds(trial: Trial) -> bool:
    return trial.has_margin and trial.is_confirmed


class _Level:
    """The trials that share one set of nodes in float."""

    def __init__(self, judge: Judge, plan: Plan) -> None:
        analysis, samples = plan.analysis, judge.seen_samples
        self._judge, self._trials = judge, dict[int, Trial]()
        self._plan = replace(plan, rounding=Compensation(analysis.graph, analysis.model.states, samples))
        self._ranking = rank_for_int16(analysis, measure_harms(analysis, plan.quantize(), samples))

    @property
    def narrowest(self) -> Trial:
        return self._with_wide(0)

    @property
    def widest(self) -> Trial:
        return self._with_wide(len(self._ranking))

    def cheapest(self) -> Trial:
        """The shortest head of the ranking that holds the goal, or that is as good as all of it."""
        widest, count = self.widest, len(self._ranking)

        def will_do(length: int) -> bool:
            trial = self._with_wide(length)
            return trial.has_margin or (trial.has_slim_margin and trial.db > widest.db - _SAME_DB)

        lengths = [*range(0, count, 1 + count // _PRECISION_OF_BISECTION), count]
        place = bisect.bisect_left(lengths, True, hi=len(lengths) - 1, key=will_do)
        while not (will_do(lengths[place]) and self._with_wide(lengths[place]).is_confirmed):
            place += (len(lengths) - place) // 2
        found = self._with_wide(lengths[place])
        if not lengths[place]:
            return found
        cycles = {length: _cycles(self._with_wide(length).plan) for length in (lengths[place], count)}
        if not cycles[count] or cycles[lengths[place]] < cycles[count] * _CLEARLY_FASTER:
            return found
        # Conversions between the widths take time too, and compensated weights compress a little otherwise.
        fastest, plain = min(cycles, key=cycles.__getitem__), self._judge.run(replace(widest.plan, rounding=nearest))
        return plain if _holds(plain) and _cycles(plain.plan) < cycles[fastest] else self._with_wide(fastest)

    def next_in_float(self) -> list[str]:
        analysis = self._plan.analysis
        found = measure_harms(analysis, self.widest.plan.quantize(), self._judge.seen_samples)
        return [node for node in choose_for_float(analysis, found) if node in analysis.model.nodes]

    def _with_wide(self, length: int) -> Trial:
        while length not in self._trials:
            plan = replace(self._plan, wide=self._ranking[:length])
            try:
                self._trials[length] = self._judge.run(plan)
            except LateRejection as late:
                if late.rejections.keys().isdisjoint(plan.wide):
                    self._trials[length] = self._judge.failed(plan)
                else:
                    self._ranking = [node for node in self._ranking if node not in late.rejections]
        return self._trials[length]


def _cycles(plan: Plan) -> int:
    """From one run of the device's compiler for each partition. The search for a form mostly changes the SRAM."""
    if not plan.analysis.options.npu_compiler:
        return 0
    quantized, cycles = plan.quantize(), 0
    for target in plan.analysis.placer.targets:
        parts = (step for step in plan.bare_build(quantized, target, False).steps if isinstance(step, Part))
        estimates = (target.build(part.lowered.graph).details.get("estimate") for part in parts)
        cycles += sum(estimate.cycles for estimate in estimates if estimate)
    return cycles


def _out_of_reach(judge: Judge) -> str:
    def slack(trial: Trial) -> tuple[float, float]:
        return min(score - goal.least for score, goal in zip(trial.scores, judge.goals, strict=True)), trial.db

    best = max(judge.trials, key=slack)
    analysis = best.plan.analysis
    layers, shares = layers_of(analysis.model, analysis.graph), dict[str, float]()
    makers = {value: op.origin.node for op in analysis.graph.ops for value in op.outputs}
    for value, harm in measure_harms(analysis, best.plan.quantize(), judge.seen_samples).items():
        node = makers.get(value, value.name)
        shares[node] = shares.get(node, 0) + sum(harm)
    total, worst = sum(shares.values()), sorted(shares.keys() & layers.keys(), key=lambda node: -shares[node])[:3]
    blamed = "; ".join(f"{shares[node] / total:.0%} from {layers[node]}" for node in worst if shares[node])
    is_widened = any(trial.plan.wide for trial in judge.trials) or analysis.options.activations == "int16"
    how = "with 16-bit activations wherever they help" if is_widened else "and no layer can be widened to 16 bits"
    asked = " with ".join(f"{goal.option}={goal.least:g}" for goal in judge.goals)
    return (
        f"{asked} is out of reach: the best is {judge.show(best.scores)}, {how}."
        + f" Of its noise there is {blamed}." * bool(blamed)
        + ' Ask for less, give more calibration data, or keep such layers on the CPU with overrides={name: "float"}.'
    )
