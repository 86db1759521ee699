"""What the stages of one attempt share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tosac.compiler.build import Build
from tosac.compiler.choices import Choices, Constraints
from tosac.compiler.objective import Objective
from tosac.compiler.pipeline import Pipeline
from tosac.compiler.search.accuracy import Accuracy, Judge
from tosac.targets.base import Schedule, Scores

Candidates = Mapping[tuple[str, int], Mapping[Schedule, Scores]]  # by method and partition


@dataclass
class Search:
    pipeline: Pipeline
    judge: Judge
    objective: Objective
    constraints: Constraints
    tried: dict[Choices, Accuracy] = field(default_factory=dict)  # in order. The first has the user's precisions.
    # These two are by target, for the choices that were scheduled, and for those whose weights were then moved.
    candidates: dict[tuple[str, Choices], Candidates] = field(default_factory=dict)
    cycles_before_moving: dict[str, int] = field(default_factory=dict)

    def accuracy(self, choices: Choices) -> Accuracy:
        """The target's own compiler takes no part in it."""
        self.tried[choices] = self.judge.measure(choices)
        return self.tried[choices]

    def built(self, choices: Choices, target_name: str) -> Build | None:
        """None if it fails. A proposal then loses, and choices that stand fail again in the driver."""
        build = self.pipeline.build(choices.for_target(target_name), target_name)
        return build if isinstance(build, Build) else None


SearchStage = Callable[[Search, Choices], Choices]
