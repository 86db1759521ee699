"""The signal to noise that a bundle reaches on some samples."""

import functools
from collections.abc import Callable, Sequence

import torch

from tosac.compiler.lowering import Part
from tosac.compiler.packaging import Build
from tosac.ir.model import Sample
from tosac.ir.structure import output_names
from tosac.quantize.noise import Noise
from tosac.runtime.executor import Executor, Runner
from tosac.runtime.litert import RuntimeMissing
from tosac.targets.base import runners
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array


class Refused(TosacError):
    """A runtime would not load or run a file."""


def _run_file(load: Callable[[], Runner], arrays: Sequence[Array]) -> list[Array]:
    try:
        return load()(arrays)
    except RuntimeMissing:
        raise
    except TosacError as error:
        raise Refused(str(error)) from None


def measure(build: Build, samples: Sequence[Sample], expected: Sequence[Sequence[torch.Tensor]]) -> dict[str, Noise]:
    """Of each output."""
    bundle, graphs = build.bundle, [step.lowered.graph for step in build.steps if isinstance(step, Part)]

    def runner(index: int) -> Runner:
        load = functools.cache(lambda: runners(bundle, "default")(index))
        return build.target.simulator(graphs[index]) or functools.partial(_run_file, load)

    executor = Executor(bundle, runner)
    noises = {name: Noise() for name in output_names(bundle.manifest.program.output_structure)}
    for sample, results in zip(samples, expected, strict=True):
        for noise, wanted, got in zip(noises.values(), results, executor.run(sample), strict=False):
            noise.add(wanted, got)
    return noises
