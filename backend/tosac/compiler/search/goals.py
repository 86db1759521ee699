"""What must hold, and the margin that makes it likely to hold on other data."""

import abc
import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tosac.compiler.metrics import METRICS, Metric
from tosac.compiler.options import Options
from tosac.ir.arrays import as_pairs, as_result
from tosac.ir.structure import Structure, assemble
from tosac.quantize.fidelity import fidelities
from tosac.quantize.noise import EXACT_DB
from tosac_schemas.errors import TosacError

Results = Sequence[Sequence[Tensor]]  # each sample's outputs
_MARGIN_DB = 1.0  # the ranges were fitted to the samples, so other data fares a little worse
_STANDARD_ERRORS = 1.5
_PARTS = 16


@dataclass(frozen=True)
class Goal(abc.ABC):
    option: str
    least: float

    @abc.abstractmethod
    def score(self, expected: Results, actual: Results) -> float: ...

    @abc.abstractmethod
    def cautious_score(self, expected: Results, actual: Results, caution: float) -> float:
        """With the whole margin taken off if `caution` is 1."""

    @abc.abstractmethod
    def show(self, score: float) -> str: ...

    def scores_without_each_part(self, expected: Results, actual: Results, parts: int) -> Iterator[float]:
        count = len(expected)
        for start, end in itertools.pairwise(dict.fromkeys(count * part // parts for part in range(parts + 1))):
            if end - start < count:
                yield self.score([*expected[:start], *expected[end:]], [*actual[:start], *actual[end:]])


class _SignalToNoise(Goal):
    def score(self, expected: Results, actual: Results) -> float:
        return min((each.plain.db for each in fidelities(expected, actual)), default=EXACT_DB)

    def cautious_score(self, expected: Results, actual: Results, caution: float) -> float:
        return self.score(expected, actual) - caution * _MARGIN_DB

    def show(self, score: float) -> str:
        return f"{score:.1f} dB"


@dataclass(frozen=True)
class _ByMetric(Goal):
    metric: Metric
    structure: Structure

    def score(self, expected: Results, actual: Results) -> float:
        # Copies, as a metric may work in place.
        lists = [[assemble(self.structure, [y.clone() for y in ys]) for ys in each] for each in (expected, actual)]
        try:
            with torch.no_grad():
                score = float(self.metric(*lists))
        except Exception as error:
            raise TosacError(
                f"The metric failed with {type(error).__name__}: {error}. It gets two lists, the float and the "
                "compiled model's result for each sample, and must return one number."
            ) from error
        return -math.inf if math.isnan(score) else score

    def cautious_score(self, expected: Results, actual: Results, caution: float) -> float:
        """The lower of two doubts: about decisions that were nearly lost, and about the luck of the samples."""
        unlucky = self.score(expected, actual) - caution * _STANDARD_ERRORS * self._standard_error(expected, actual)
        return min(unlucky, self._with_larger_errors(expected, actual, caution))

    def _with_larger_errors(self, expected: Results, actual: Results, caution: float) -> float:
        """The mean score with the errors enlarged, and reversed too. Fewer samples get more margin."""
        extra = caution * min(max(16 / math.sqrt(len(expected)), 0.5), 2)
        gains = [sign * (1 + extra * share) for share in (0, 0.25, 0.5, 0.75, 1) for sign in (1, -1)]
        scores = [self.score(expected, _amplified(expected, actual, gain)) for gain in gains]
        return statistics.fmean([score for score in scores if score > -math.inf] or [-math.inf])

    def _standard_error(self, expected: Results, actual: Results) -> float:
        """By the jackknife, since a metric need not be a mean."""
        scores = [score for score in self.scores_without_each_part(expected, actual, _PARTS) if math.isfinite(score)]
        return statistics.pstdev(scores) * math.sqrt(len(scores) - 1) if scores else 0.0

    def show(self, score: float) -> str:
        return f"{score:.4g}"


def _amplified(expected: Results, actual: Results, gain: float) -> Results:
    def one(wanted: Tensor, got: Tensor) -> Tensor:
        if wanted.is_complex():
            return as_result(one(as_pairs(wanted), as_pairs(got)), got.dtype)
        if gain == 1 or not wanted.is_floating_point() or wanted.shape != got.shape or not wanted.numel():
            return got
        amplified = wanted + gain * (got - wanted).nan_to_num(0, 0, 0)
        both = torch.stack([wanted, got])
        if not both.min() >= 0:
            return amplified
        if both.max() <= 1:  # A probability stays one.
            return amplified.clamp(0, 1)
        return amplified.clamp(min=0)

    return [list(map(one, *pair)) for pair in zip(expected, actual, strict=True)]


def metric_goal(metric: Metric | str, least: float, structure: Structure) -> Goal:
    function = METRICS[metric] if isinstance(metric, str) else metric
    return _ByMetric("min_metric", least, function, structure)


def goals_of(options: Options, method: str, structure: Structure, expected: Results) -> list[Goal]:
    """A method that returns nothing is judged through the state that it leaves for the others."""
    goals: list[Goal] = []
    if options.min_sqnr_db is not None:
        goals.append(_SignalToNoise("min_sqnr_db", options.min_sqnr_db))
    metric = options.metric_of(method)
    if metric is None or options.min_metric is None or not any(expected):
        return goals
    goal = metric_goal(metric, options.min_metric, structure)
    perfect = math.inf
    with contextlib.suppress(TosacError):  # A ratio may well divide by an error of zero.
        perfect = goal.score(expected, expected)
    if -math.inf < perfect < goal.least:
        raise TosacError(
            f"min_metric={goal.least:g} is out of reach: the float model itself scores {goal.show(perfect)}. "
            "A higher score must be better, so negate an error or a loss."
        )
    return [goal, *goals]


def scored_outputs(metric: Metric | str | None, structure: Structure, expected: Results) -> set[int]:
    """Those that the metric looks at. A function does not say, so each output is spoilt in turn."""
    if metric is None or not expected:
        return set()
    if isinstance(metric, str) and metric != "detections":
        return {0}
    goal = metric_goal(metric, -math.inf, structure)

    def score(actual: Results) -> float | None:
        with contextlib.suppress(TosacError):  # It may divide by an error of zero, or refuse a spoilt output.
            return goal.score(expected, actual)
        return None

    unspoilt = score(expected)
    scored = set()
    for index in range(len(expected[0])):
        spoilt = [[*outputs[:index], _spoilt(outputs[index]), *outputs[index + 1 :]] for outputs in expected]
        if score(spoilt) != unspoilt:
            scored.add(index)
    return scored


def _spoilt(tensor: Tensor) -> Tensor:
    """Every value changes, and so do their order and their sides of a half."""
    return ~tensor if tensor.dtype is torch.bool else 1 - tensor
