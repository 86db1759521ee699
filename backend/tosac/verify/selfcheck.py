"""The check that every compile makes of itself: calls from across the data, against the user's own module."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from tosac.compiler.measuring import results_of_build
from tosac.compiler.packaging import Build
from tosac.ir.evaluate import Evaluator
from tosac.ir.model import Sample, in_order
from tosac.ir.randomness import random_state_kept
from tosac.ir.structure import output_names
from tosac.quantize.fidelity import Fidelity, fidelities
from tosac.quantize.simulation import possible_noises
from tosac.runtime.bundle import Bundle
from tosac.runtime.litert import RuntimeMissing, RuntimeRefusal
from tosac.runtime.simulator import Unpredictable
from tosac.verify.blueprint import Blueprint
from tosac.verify.compare import POOR_IN_INTEGERS_DB, poor_db
from tosac.verify.ranked import aligned
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType

Findings = tuple[dict[str, float], str | None]  # each output's signal to noise, and a warning about the worst
_LEAST_CALLS = 3
_LEAST_AGREEMENT = 0.93
_CLEAR_DB = 25.0
_ROUNDING_AROUND_ZERO = 1e-4
_UNEXPLAINED = "Quantization does not explain that. Run compiled.verify(data), or tosac verify, to find the fault."
_REMEDY = (
    "State what must hold with metric= and min_metric= (--metric, --min-metric), or min_sqnr_db=, and tosac finds "
    "the precision. compiled.verify(data) shows every layer."
)


def self_check(build: Build, blueprint: Blueprint) -> Bundle:
    """The bundle, with the figures and any warnings in its manifest. Raises `TosacError` if a runtime refuses it."""
    has_a_sample = blueprint.sample is not None and build.bundle.manifest.partitions
    crowded = () if build.analysis.options.metric else crowded_joins(blueprint)
    bundle = build.bundle.with_fields(warnings=(*build.bundle.manifest.warnings, *crowded))
    return with_findings(bundle, lambda: _compared(build, blueprint)) if has_a_sample else bundle


def with_findings(bundle: Bundle, compare: Callable[[], Findings]) -> Bundle:
    figures, concerns, notes = dict[str, float](), list[str](), list[str]()
    try:
        with random_state_kept():  # a host operator may draw numbers
            figures, concern = compare()
        concerns += filter(None, [concern])
    except Unpredictable as error:
        concerns.append(f"On the self-check's sample, {error}.")
    except RuntimeMissing as error:
        notes.append(f"The self-check was skipped: {error}")
    except RuntimeRefusal as error:
        raise TosacError(
            f"The self-check failed. {error} To get the files anyway, pass check=False (--no-check)."
        ) from None
    except Exception as error:  # the files may well be right, so the user still gets them
        concerns.append(f"The self-check failed to run ({type(error).__name__}: {error}). Try compiled.verify(data).")
    return bundle.with_fields(sqnr_db=figures, warnings=(*bundle.manifest.warnings, *concerns)).with_notes(*notes)


def _compared(build: Build, blueprint: Blueprint) -> Findings:
    assert blueprint.sample is not None
    samples = build.analysis.samples or [blueprint.sample]
    options, program = build.analysis.options, build.bundle.manifest.program
    calls = list(itertools.islice(itertools.cycle(samples), max(len(samples), _LEAST_CALLS)))
    expected, ranked = list(map(blueprint.original.start(), calls)), blueprint.original.ranked_outputs
    actual = (aligned(*pair, ranked) for pair in zip(expected, results_of_build(build, calls), strict=True))
    names, judged = list(output_names(program.output_structure)), fidelities(expected, actual)
    figures = {name: round(each.plain.db, 1) for name, each in zip(names, judged, strict=True)}
    poor = min(poor_db(build.bundle.manifest), math.inf if options.min_sqnr_db is None else options.min_sqnr_db)
    if (index := worst_failing(judged, poor)) is None:
        return figures, None if options.metric else describe_lost_zeros(names, judged)
    worst, finding = judged[index], describe_loss(names[index], judged[index])
    if worst.plain.db < poor and index not in ranked and not _is_explained(blueprint, calls, index, worst, poor):
        return figures, f"{finding} {_UNEXPLAINED}"
    if options.metric:  # which has the last word on noise
        return figures, None
    loss = blueprint.loss()
    for sample in calls[:: max(len(calls) // _LEAST_CALLS, 1)] if not blueprint.model.states else calls:
        loss.add(sample, [index])
    shares = loss.shares()
    if not any(shares.values()):
        return figures, f"{finding} {_REMEDY}"
    node = max(shares, key=shares.__getitem__)
    blame = f"The worst layer is {blueprint.layers()[node]}, with {shares[node]:.0%} of the noise."
    return figures, f"{finding} {blame} {_REMEDY}"


def worst_failing(judged: Sequence[Fidelity], poor: float) -> int | None:
    """An output that happens to be all zeros has no ratio to speak of."""
    failing = [index for index, each in enumerate(judged) if each.plain.signal and _loses_its_job(each, poor)]
    return min(failing, key=lambda index: judged[index].db, default=None)


def describe_loss(name: str, output: Fidelity) -> str:
    same, count = output.decisions
    changes = f", and {count - same} of {count} decisions change" * _changes_decisions(output)
    return f"{name} is only {output.db:.1f} dB above its noise{output.where}{changes}."


def describe_lost_zeros(names: Sequence[str], judged: Sequence[Fidelity]) -> str | None:
    """Of the first output that should be all zeros and is not, which no ratio can judge."""
    for name, output in zip(names, judged, strict=True):
        error = math.sqrt(output.plain.noise / max(output.plain.count, 1))
        if not output.plain.signal and error > _ROUNDING_AROUND_ZERO:
            return (
                f"The model's {name} is all zeros on the samples checked, but the compiled one is off by {error:.2g} "
                "(root mean square). Check it with compiled.verify(data), on data for which it is not zero."
            )
    return None


def _loses_its_job(output: Fidelity, poor: float) -> bool:
    is_quantized = poor <= POOR_IN_INTEGERS_DB
    return output.plain.db < poor or (is_quantized and (output.db < poor or _changes_decisions(output)))


def _changes_decisions(output: Fidelity) -> bool:
    """With little noise, only ties change. One change among a few samples may be chance."""
    same, count = output.decisions
    return count - same > 1 and same < _LEAST_AGREEMENT * count and output.db < _CLEAR_DB


def _is_explained(blueprint: Blueprint, calls: Sequence[Sample], index: int, output: Fidelity, poor: float) -> bool:
    graph, states = blueprint.quantized.graph, blueprint.model.states
    floats = [results[index] for results in in_order(Evaluator(blueprint.graph), states, calls)]
    if not floats[0].is_floating_point():
        return True
    noises = possible_noises(graph, states, calls, index, floats)
    return any(noise.db <= max(output.plain.db + 10, poor) for noise in noises)


def crowded_joins(blueprint: Blueprint) -> Iterator[str]:
    quantized = blueprint.quantized
    joins = [join for join in quantized.crowded if quantized.values[join[0].output].dtype is DType.INT8]
    if joins:
        op, factor = max(joins, key=lambda join: join[1])
        others = f", as do {len(joins) - 1} more" * (len(joins) > 1)
        yield (
            f"{blueprint.layers()[op.origin.node]} joins tensors of very unlike range{others}. They share one "
            f"scale, and the smallest is {factor:.0f} times narrower than the largest, so it loses most of its "
            "precision. Bring them to like ranges first, or state what must hold with metric= and min_metric=."
        )
