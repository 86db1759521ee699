"""Spending the accuracy that is above the goal: on flash by coarser weights, or on cycles by sparse ones."""

import bisect
import functools
import math
from dataclasses import replace

from tosac.compiler.blame import LateRejection
from tosac.compiler.search.stages import Found
from tosac.compiler.search.trials import Judge, Plan, Trial
from tosac.ir.primitives import traits
from tosac.quantize.compensation import SPARSE_RUN, Compensation
from tosac.quantize.sensitivity import Sensitivity
from tosac.quantize.tables import is_packable
from tosac_schemas.graph import Op, Value

_MOST_TRIALS = 7
_AIM_DB, _NEAR_DB = 0.4, 0.7  # above min_sqnr_db
_FINEST_DB, _CLOSE_DB = 12.0, 0.5  # Noise this far below the rest is not noticed.
_LEAST_PIXELS = 16  # With fewer, reading the weights takes longer than multiplying.


def spend(found: Found) -> Found:
    judge, chosen = found.judge, found.chosen
    analysis, targets = chosen.plan.analysis, chosen.plan.analysis.placer.targets
    saves_flash = analysis.options.optimize == "flash" and any(each.compresses_weights for each in targets)
    saves_cycles = analysis.options.optimize == "cycles" and any(each.skips_zero_weights for each in targets)
    if not (saves_flash or saves_cycles) or not _will_do(chosen) or analysis.model.weight_scales:
        return found
    sources, plan = (analysis.graph, analysis.model.states, judge.seen_samples), chosen.plan
    rounding = plan.rounding if isinstance(plan.rounding, Compensation) else Compensation(*sources)
    plan, sensitivity = replace(plan, rounding=rounding), Sensitivity(*sources)
    best = _coarsest(judge, plan, sensitivity, _db(chosen)) if saves_flash else _sparsest(judge, plan, sensitivity)
    return found._replace(chosen=best or chosen)


def _will_do(trial: Trial) -> bool:
    """A metric gets its whole margin, since a few decisions say little about the rest."""
    has_margin = trial.has_margin if trial.plan.analysis.options.metric else trial.has_slim_margin
    return has_margin and trial.is_confirmed


def _db(trial: Trial) -> float:
    """Compensated weights fit the samples that they have seen, so those held back usually decide."""
    return trial.db if trial.plan.analysis.options.metric else min(*trial.scores, *trial.held_back_scores)


def _attempt(judge: Judge, plan: Plan) -> Trial:
    try:
        return judge.run(plan)
    except LateRejection:
        return judge.failed(plan)


def _coarsest(judge: Judge, plan: Plan, sensitivity: Sensitivity, start_db: float) -> Trial | None:
    best, options = None, plan.analysis.options
    has_tables = any(map(is_packable, plan.quantize().graph.ops))
    if has_tables and _will_do(packed := _attempt(judge, replace(plan, packs_tables=True))):
        best, plan, start_db = packed, packed.plan, _db(packed)
    floor = None if options.metric else options.min_sqnr_db
    failing, holding, surprise = (
        -_FINEST_DB,
        start_db + _FINEST_DB,
        0.0,
    )  # the weights' own signal to noise, as foreseen
    for _ in range(_MOST_TRIALS):
        guess = math.nan if floor is None else _rest_db(floor + _AIM_DB, start_db) - surprise
        guess = guess if failing + _CLOSE_DB / 2 < guess < holding - _CLOSE_DB / 2 else (failing + holding) / 2
        trial = _attempt(judge, replace(plan, coarse=sensitivity.steps(guess)))
        db = _db(trial)
        surprise = _rest_db(db, start_db) - guess
        best, failing, holding = (trial, failing, guess) if _will_do(trial) else (best, guess, holding)
        if holding - failing < _CLOSE_DB or (best is trial and floor is not None and db < floor + _NEAR_DB):
            break
    return best


def _rest_db(total_db: float, part_db: float) -> float:
    """The signal to noise of what must be added to one noise to give another."""
    rest = 10 ** (-total_db / 10) - 10 ** (-part_db / 10)
    return -10 * math.log10(rest) if rest > 0 else math.nan


def _sparsest(judge: Judge, plan: Plan, sensitivity: Sensitivity) -> Trial | None:
    """Layers are taken in the order of the multiplications that they save for the noise that they add."""
    assert isinstance(plan.rounding, Compensation)
    merits = dict[Value, float]()
    for op in filter(_gains_from_zeros, plan.analysis.graph.ops):
        weight = op.inputs[1]
        if plan.rounding.knows(weight) and weight in sensitivity.by_weight:
            harm = sensitivity.by_weight[weight] @ (weight.data.reshape(weight.shape[0], -1) ** 2).sum(1)
            merits[weight] = op.output.type.size * weight.type.size / weight.shape[0] / (harm + 1e-30)
    ranking = sorted(merits, key=merits.__getitem__, reverse=True)
    with_sparse = functools.cache(lambda count: _attempt(judge, replace(plan, sparse=ranking[:count])))
    count = bisect.bisect_left(range(1, len(ranking) + 1), True, key=lambda each: not _will_do(with_sparse(each)))
    return with_sparse(count) if count else None


def _gains_from_zeros(op: Op) -> bool:
    if not traits(op).has_weights or op.attrs.get("groups", 1) > 1:
        return False
    inputs, pixels = op.inputs[1].shape[-1], op.output.type.size // op.output.shape[-1]
    return inputs % SPARSE_RUN == 0 and inputs >= 16 and pixels >= _LEAST_PIXELS
