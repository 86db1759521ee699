"""The one driver, for every entry point: search for choices, build them, check the build, and learn from a failure."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from tosac.compiler.budgets import note_on_unchecked_budgets
from tosac.compiler.build import Build
from tosac.compiler.choices import Choices, Constraints
from tosac.compiler.failures import Failure
from tosac.compiler.objective import Objective
from tosac.compiler.options import Options
from tosac.compiler.pipeline import Pipeline
from tosac.compiler.record import SEARCH_AGAIN, CompileRecord
from tosac.compiler.search.account import Account, account_of, notes_on_the_build, warnings_on_the_goals
from tosac.compiler.search.accuracy import Judge
from tosac.compiler.search.channel_ports import choose_channel_ports
from tosac.compiler.search.counting_cells import clamp_counting_cells
from tosac.compiler.search.fitting import check_budgets
from tosac.compiler.search.moving import move_work_to_the_cpu
from tosac.compiler.search.out_of_reach import GoalOutOfReach
from tosac.compiler.search.packed_states import scale_packed_states
from tosac.compiler.search.precision import choose_precisions
from tosac.compiler.search.schedules import choose_memory_mode, choose_schedules
from tosac.compiler.search.spending import spend_accuracy
from tosac.compiler.search.state import Search, SearchStage
from tosac.compiler.search.tied_tables import share_tied_tables
from tosac.compiler.stream_checks import check_streams
from tosac.compiler.workload import Workload
from tosac.runtime.workers import workers
from tosac.targets.base import Target
from tosac_schemas.errors import TosacError

# All combinations of the choices are too many to try, so accuracy is settled first, and cost only for what holds.
STAGES: tuple[SearchStage, ...] = (
    clamp_counting_cells,
    choose_channel_ports,
    share_tied_tables,
    scale_packed_states,
    choose_precisions,
    move_work_to_the_cpu,
    spend_accuracy,
    choose_schedules,
    choose_memory_mode,
)
_MOST_ATTEMPTS = 48  # Each can cost a dozen runs of Vela, and so many mean that the cause is not in any one layer.


@dataclass(frozen=True)
class Outcome:
    """For one target."""

    build: Build
    choices: Choices  # for all the targets
    account: Account
    notes: Sequence[str]
    warnings: Sequence[str]


def compile_workload(
    workload: Workload, targets: Sequence[Target], options: Options, constraints: Constraints | None = None
) -> list[Outcome]:
    """A partitioner's own choices come as `constraints`."""
    with contextlib.closing(Pipeline(workload, targets, options)) as pipeline, workers(2) as background:
        return _search(pipeline, constraints or Constraints(), background)


def _search(pipeline: Pipeline, constraints: Constraints, background: Executor) -> list[Outcome]:
    judge = Judge(pipeline)
    objective = Objective.of(pipeline.options)
    failure = None
    for _ in range(_MOST_ATTEMPTS):
        search = Search(pipeline, judge, objective.under(constraints), constraints, background)
        choices = constraints.first_choices(pipeline.targets)
        try:
            for stage in STAGES:
                choices = stage(search, choices)
        except GoalOutOfReach:
            if failure and failure.is_of_a_budget:  # The goal was in reach until its precision was given up.
                raise failure.error from None
            raise
        result = _checked_builds(search, choices)
        if not isinstance(result, Failure):
            return [_outcome(search, choices, build, account_of(search, choices, build)) for build in result]
        failure = result
        tightened = (constraints | remedy for remedy in failure.remedies)
        new = next((each for each in tightened if each != constraints), None)
        if new is None:
            break
        constraints = new
    assert failure
    raise failure.error


def _checked_builds(search: Search, choices: Choices) -> list[Build] | Failure:
    pipeline = search.pipeline
    builds = []
    for target_name in pipeline.targets:
        build = pipeline.build(choices.for_target(target_name), target_name)
        if isinstance(build, Failure):
            return build
        if failure := check_budgets(search, build):
            return failure
        must_check = pipeline.options.check or choices.of_target(target_name).packs_products
        if must_check and (failure := check_streams(build)):
            return failure
        builds.append(build)
    return builds


def repeat_choices(
    workload: Workload, targets: Sequence[Target], options: Options, record: CompileRecord
) -> list[Outcome]:
    """Builds an earlier search's result. Its goals, its budgets and its streams are checked as they were then."""
    choices = record.choices
    with contextlib.closing(Pipeline(workload, targets, options, choices.precision.compensates)) as pipeline:
        judge = Judge(pipeline)
        search = Search(pipeline, judge, Objective.of(options), Constraints())
        builds = _checked_builds(search, choices)
        if isinstance(builds, Failure):
            raise TosacError(f"{builds.error} That is with the choices given. {SEARCH_AGAIN}")
        if pipeline.has_goals and (missed := judge.missed(figures := judge.overall(choices))):
            raise TosacError(
                f"The choices reach only {judge.show(figures)} on this data, which misses "
                f"{' and '.join(map(str, missed))}. {SEARCH_AGAIN}"
            )
        return [_outcome(search, choices, build, record.account_for(build, options)) for build in builds]


def _outcome(search: Search, choices: Choices, build: Build, account: Account) -> Outcome:
    options = search.pipeline.options
    notes = notes_on_the_build(search, build)
    if build.memory is None:
        has_partitions = any(method.lowered.partitions for method in build.methods.values())
        if note := note_on_unchecked_budgets(build.target, options, has_partitions):
            notes.append(note)
    warnings = list(warnings_on_the_goals(search, choices))
    return Outcome(build, choices, account, notes, warnings)
