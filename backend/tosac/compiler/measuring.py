"""The signal to noise that a bundle reaches on some samples."""

from collections.abc import Sequence

import torch

from tosac.compiler.lowering import Part
from tosac.compiler.packaging import Build
from tosac.ir.model import Sample
from tosac.ir.structure import output_names
from tosac.quantize.noise import Noise
from tosac.runtime.executor import Executor
from tosac.targets.base import runners


def measure(build: Build, samples: Sequence[Sample], expected: Sequence[Sequence[torch.Tensor]]) -> dict[str, Noise]:
    """Of each output."""
    bundle, graphs = build.bundle, [step.lowered.graph for step in build.steps if isinstance(step, Part)]

    from_file = runners(bundle, "default")
    executor = Executor(bundle, lambda index: build.target.simulator(graphs[index]) or from_file(index))
    noises = {name: Noise() for name in output_names(bundle.manifest.program.output_structure)}
    for sample, results in zip(samples, expected, strict=True):
        for noise, wanted, got in zip(noises.values(), results, executor.run(sample), strict=False):
            noise.add(wanted, got)
    return noises
