"""What a build makes of some samples."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tosac.compiler.lowering import Part
from tosac.compiler.packaging import Build
from tosac.runtime.executor import Executor, Runner, States
from tosac.targets.base import runners


def runner_of_build(
    build: Build, states: States | None = None, for_many_runs: bool = False
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """A function from each sample of a sequence to the model's own outputs."""
    bundle = build.bundle
    graphs = [step.lowered.graph for step in build.steps if isinstance(step, Part)]
    from_file = runners(bundle, "default")

    def runner(index: int) -> Runner:
        return build.target.simulator(graphs[index], for_many_runs) or from_file(index)

    executor = Executor(bundle, runner, states)
    count = len(bundle.manifest.program.outputs) - len(bundle.manifest.program.states)
    return lambda sample: executor.run(sample)[:count]
