"""The signal to noise that a bundle reaches on some samples."""

import functools
from collections.abc import Callable, Sequence

import torch

from tosac.compiler.lowering import Part
from tosac.ir.model import Sample
from tosac.ir.structure import output_names
from tosac.quantize.noise import Noise
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, runners
from tosac.runtime.litert import RuntimeMissing
from tosac.runtime.runners import Runner
from tosac.runtime.simulator import simulate_once
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Op


class Refused(TosacError):
    """A runtime would not load or run a file."""


def _run_file(load: Callable[[], Runner], arrays: Sequence[Array]) -> list[Array]:
    try:
        return load()(arrays)
    except RuntimeMissing:
        raise
    except TosacError as error:
        raise Refused(str(error)) from None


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
