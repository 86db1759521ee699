"""Several methods against the user's own, on calls that pass their state from one to the next."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from tosac.compiler.methods.schedule import Call
from tosac.ir.structure import output_names
from tosac.quantize.fidelity import fidelities
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, States
from tosac.targets.base import runners
from tosac.verify.compare import Comparison, poor_db
from tosac.verify.ranked import aligned
from tosac.verify.selfcheck import Findings, describe_loss, describe_lost_zeros, with_findings, worst_failing
from tosac.verify.verification import Verification
from tosac_schemas.errors import in_method

Start = Callable[[], Mapping[str, Callable[[Sequence[Tensor]], list[Tensor]]]]  # the user's methods, on a fresh state
Results = list[list[Tensor]]
_REMEDY = (
    'Add precision with activations="int16" (--activations int16), or with overrides= for single modules. '
    "compiled[name].verify(data) shows every layer of one method."
)


class _OfMethods(Verification):
    _WHY_NO_LAYERS = "To see each layer, verify one method of a fresh compile: compiled[name].verify(data)."


def verify_methods(
    bundle: Bundle, start: Start, ranked: Mapping[str, set[int]], calls: Iterable[Call], min_sqnr_db: float | None
) -> Verification:
    states, steps, comparisons = States(), start(), dict[str, Comparison]()
    for name, sample, starts_anew in calls:
        if starts_anew and states:
            steps = start()
            states.clear()
        if name not in comparisons:
            comparisons[name] = Comparison(bundle.of_method(name), ranked[name], None, states)
        with in_method(name):
            comparisons[name].add(sample, steps[name])
    results = {name: comparison.result(min_sqnr_db) for name, comparison in comparisons.items()}
    return _OfMethods(
        bundle.manifest.target,
        sum(result.samples for result in results.values()),
        min(result.min_sqnr_db for result in results.values()),
        tuple(replace(each, name=f"{name}.{each.name}") for name in results for each in results[name].outputs),
        (),
        tuple(replace(each, message=f"{name}: {each.message}") for name in results for each in results[name].faults),
    )


def self_check_methods(
    bundles: Mapping[str, Bundle], start: Start, ranked: Mapping[str, set[int]], calls: Sequence[Call]
) -> dict[str, Bundle]:
    """The bundles, each with its figures and any warning."""

    @functools.cache
    def results() -> tuple[Mapping[str, Results], Mapping[str, Results]]:
        expected, actual = defaultdict[str, Results](list), defaultdict[str, Results](list)
        states, steps = States(), start()
        executors = {name: Executor(each, runners(each, "default"), states) for name, each in bundles.items()}
        for name, sample, starts_anew in calls:
            if starts_anew and states:
                steps = start()
                states.clear()
            expected[name].append(wanted := steps[name](sample))
            actual[name].append(list(aligned(wanted, executors[name].run(sample)[: len(wanted)], ranked[name])))
        return expected, actual

    def compared(name: str) -> Findings:
        manifest, judged = bundles[name].manifest, fidelities(*(each[name] for each in results()))
        names = list(output_names(manifest.program.output_structure))
        index = worst_failing(judged, poor_db(manifest))
        figures = {output: round(each.plain.db, 1) for output, each in zip(names, judged, strict=True)}
        if index is None:
            return figures, describe_lost_zeros(names, judged)
        return figures, f"{describe_loss(names[index], judged[index])} {_REMEDY}"

    called = dict.fromkeys(call.method for call in calls)
    return {**bundles, **{name: with_findings(bundles[name], functools.partial(compared, name)) for name in called}}
