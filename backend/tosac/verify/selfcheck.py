"""The check that every compile makes of itself: a few calls in order, against the user's own module."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from tosac.compiler.measuring import measure
from tosac.compiler.packaging import Build
from tosac.ir.model import Sample
from tosac.quantize.noise import Noise
from tosac.runtime.bundle import Bundle
from tosac.runtime.litert import RuntimeMissing, RuntimeRefusal
from tosac.runtime.simulator import Unpredictable
from tosac.verify.blueprint import Blueprint
from tosac.verify.compare import poor_db
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType

_CALLS = 3


def self_check(build: Build, blueprint: Blueprint) -> Bundle:
    """The bundle, with the figures and any warnings in its manifest. Raises `TosacError` if a runtime refuses it."""
    bundle, samples, least_db = build.bundle, build.analysis.samples, build.analysis.options.min_sqnr_db
    manifest = bundle.manifest
    figures, concerns, notes = dict[str, float](), list(_crowded(blueprint)), list[str]()
    try:
        if blueprint.sample is not None and manifest.partitions:
            calls = list(itertools.islice(itertools.cycle(samples or [blueprint.sample]), _CALLS))
            with torch.random.fork_rng(devices=[]):  # a host operator may draw numbers
                noises = measure(build, calls, list(map(blueprint.original.start(), calls)))
                figures = {name: round(noise.db, 1) for name, noise in noises.items()}
                poor = min(poor_db(manifest), least_db if least_db is not None else torch.inf)
                # An output that happens to be all zeros has no ratio to speak of.
                if below := {name: db for name, db in figures.items() if db < poor and noises[name].signal}:
                    worst = min(below, key=below.__getitem__)
                    cause = _cause(blueprint, calls, list(figures).index(worst), below[worst], poor)
                    concerns.append(f"{worst} is only {below[worst]:.1f} dB above its noise. {cause}")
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
    return bundle.with_fields(sqnr_db=figures, warnings=(*manifest.warnings, *concerns)).with_notes(*notes)


def _cause(blueprint: Blueprint, calls: Sequence[Sample], output: int, actual_db: float, poor: float) -> str:
    loss, predicted = blueprint.loss(), Noise()
    for sample in calls:
        floats, simulated = loss.add(sample, [output])
        predicted.add(floats[output], simulated[output])
    shares = loss.shares()
    is_unexplained = floats[output].is_floating_point() and predicted.db > max(actual_db + 10, poor)
    if is_unexplained or not any(shares.values()):
        return "Quantization does not explain that. Run compiled.verify(data), or tosac verify, to find the fault."
    node = max(shares, key=shares.__getitem__)
    return (
        f"The worst layer is {blueprint.layers()[node]}, with {shares[node]:.0%} of the noise. "
        'Try min_sqnr_db= (--min-sqnr-db) or activations="int16"; compiled.verify(data) shows every layer.'
    )


def _crowded(blueprint: Blueprint) -> Iterator[str]:
    quantized = blueprint.quantized
    joins = [join for join in quantized.crowded if quantized.values[join[0].output].dtype is DType.INT8]
    if joins:
        op, factor = max(joins, key=lambda join: join[1])
        others = f", as do {len(joins) - 1} more" * (len(joins) > 1)
        yield (
            f"{blueprint.layers()[op.origin.node]} joins tensors of very unlike range{others}. They share one "
            f"scale, and the smallest is {factor:.0f} times narrower than the largest, so it loses most of its "
            "precision. Return them separately, or bring them to like ranges first."
        )
