"""What a bundle makes of some samples."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from tosac.compiler.lowering import Part
from tosac.compiler.packaging import Build
from tosac.ir.model import Sample
from tosac.runtime.executor import Executor
from tosac.targets.base import runners


def results_of_build(build: Build, samples: Iterable[Sample], are_many: bool = False) -> Iterator[list[Tensor]]:
    """The model's own outputs for each sample of a sequence."""
    bundle, graphs = build.bundle, [step.lowered.graph for step in build.steps if isinstance(step, Part)]
    program, from_file = bundle.manifest.program, runners(bundle, "default")
    executor = Executor(bundle, lambda index: build.target.simulator(graphs[index], are_many) or from_file(index))
    return (executor.run(sample)[: len(program.outputs) - len(program.states)] for sample in samples)
