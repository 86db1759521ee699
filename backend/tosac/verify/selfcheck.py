"""The check that every compile makes of itself: a few calls in order, against the user's own module."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from tosac.compiler.analysis import Analysis, Part
from tosac.frontend.data.samples import Sample
from tosac.ir.signature import InputSignature
from tosac.ir.structure import output_names
from tosac.quantize.loss import Loss
from tosac.quantize.noise import Noise
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, runners
from tosac.runtime.litert import RuntimeMissing
from tosac.runtime.runners import Runner
from tosac.runtime.simulator import Unpredictable, simulate_once
from tosac.verify.blueprint import Blueprint, describe, node_of
from tosac.verify.compare import poor_db
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType, Op

_CALLS = 3


def sample_at_hand(analysis: Analysis) -> Sample | None:
    if analysis.samples:
        return analysis.samples[0]
    examples = tuple(x for x in tree_leaves(analysis.program.example_inputs) if isinstance(x, torch.Tensor))
    wanted = [(tensor.shape, tensor.dtype) for tensor in InputSignature.of(analysis.program).tensors]
    if [(x.shape, x.dtype) for x in examples] != wanted or any(
        isinstance(x, FakeTensor) or not x.is_cpu for x in examples
    ):
        return None
    return (
        tuple(x.detach() for x in examples)
        if all(x.layout == torch.strided and not x.isnan().any() for x in examples)
        else None
    )


class _Refused(TosacError):
    """A runtime would not load or run a file."""


def _run_file(load: Callable[[], Runner], arrays: Sequence[Array]) -> list[Array]:
    try:
        return load()(arrays)
    except RuntimeMissing:
        raise
    except TosacError as error:
        raise _Refused(str(error)) from None


def measure(
    bundle: Bundle, steps: Sequence[Op | Part], samples: Sequence[Sample], expected: Sequence[Sequence[torch.Tensor]]
) -> dict[str, Noise]:
    """Of each output. TOSA graphs are simulated as they are, since reading their files back would double the time."""
    graphs = [step.lowered.graph for step in steps if isinstance(step, Part)]

    def runner(index: int) -> Runner:
        is_tosa = "tosa" in bundle.manifest.partitions[index].files
        if is_tosa:
            return functools.partial(simulate_once, graphs[index])
        return functools.partial(_run_file, functools.cache(lambda: runners(bundle, "default")(index)))

    executor = Executor(bundle, runner)
    noises = {name: Noise() for name in output_names(bundle.manifest.program.output_structure)}
    for sample, results in zip(samples, expected, strict=True):
        for noise, wanted, got in zip(noises.values(), results, executor.run(sample), strict=False):
            noise.add(wanted, got)
    return noises


def self_check(
    bundle: Bundle, steps: Sequence[Op | Part], blueprint: Blueprint, samples: Sequence[Sample], least_db: float | None
) -> Bundle:
    """The bundle, with the figures and any warnings in its manifest. Raises `TosacError` if a runtime refuses it."""
    manifest = bundle.manifest
    figures, concerns, notes = dict[str, float](), list(_crowded(blueprint)), list[str]()
    try:
        if blueprint.sample is not None and manifest.partitions:
            calls = list(itertools.islice(itertools.cycle(samples or [blueprint.sample]), _CALLS))
            with torch.random.fork_rng(devices=[]):  # a host operator may draw numbers
                noises = measure(bundle, steps, calls, list(map(blueprint.start_the_model(), calls)))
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
    except _Refused as error:
        raise TosacError(
            f"The self-check failed. {error} To get the files anyway, pass check=False (--no-check)."
        ) from None
    except Exception as error:  # the files may well be right, so the user still gets them
        concerns.append(f"The self-check failed to run ({type(error).__name__}: {error}). Try compiled.verify(data).")
    return bundle.with_fields(
        sqnr_db=figures, warnings=(*manifest.warnings, *concerns), notes=(*manifest.notes, *notes)
    )


def _cause(blueprint: Blueprint, calls: Sequence[Sample], output: int, actual_db: float, poor: float) -> str:
    loss, predicted = Loss(blueprint), Noise()
    for sample in calls:
        floats, simulated = loss.add(sample, [output])
        predicted.add(floats[output], simulated[output])
    shares = loss.shares()
    is_unexplained = floats[output].is_floating_point() and predicted.db > max(actual_db + 10, poor)
    if is_unexplained or not any(shares.values()):
        return "Quantization does not explain that. Run compiled.verify(data), or tosac verify, to find the fault."
    node = max(shares, key=shares.__getitem__)
    return (
        f"The worst layer is {describe(blueprint.layers()[node])}, with {shares[node]:.0%} of the noise. "
        'Try min_sqnr_db= (--min-sqnr-db) or activations="int16"; compiled.verify(data) shows every layer.'
    )


def _crowded(blueprint: Blueprint) -> Iterator[str]:
    quantized = blueprint.quantized
    joins = [join for join in quantized.crowded if quantized.values[join[0].output].dtype is DType.INT8]
    if joins:
        op, factor = max(joins, key=lambda join: join[1])
        others = f", as do {len(joins) - 1} more" * (len(joins) > 1)
        yield (
            f"{describe(blueprint.layers()[node_of(op)])} joins tensors of very unlike range{others}. They share one "
            f"scale, and the smallest is {factor:.0f} times narrower than the largest, so it loses most of its "
            "precision. Return them separately, or bring them to like ranges first."
        )
