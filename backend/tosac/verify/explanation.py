"""Whether rounding explains a poor output. If it does not, the compiler is at fault."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tosac.compiler.analysis import Outputs
from tosac.ir.evaluate import Evaluator
from tosac.ir.turns import Call, Run
from tosac.quantize.noise import Noise, decibels
from tosac.quantize.simulation import chances, simulate
from tosac.verify.blueprint import Blueprint
from tosac_schemas.graph import Graph

Start = Callable[[], Mapping[str, Run]]  # the user's methods, on a fresh state

_MOST_EXCESS = 10.0  # Two right computations differ less than this in the power of their noise.
_MOST_EXCESS_OF_A_COUNT = 3.0
_SHARE_THAT_MAY_TIP = 0.25
_NUDGE = 1e-3  # of an input's values: enough to change most roundings, and too little to bend a smooth function


def run_originals(start: Start, calls: Sequence[Call]) -> Iterator[tuple[str, list[Tensor]]]:
    """Each call's method and outputs."""
    steps = start()
    for number, call in enumerate(calls):
        if call.starts_anew and number:
            steps = start()
        yield call.method, steps[call.method](call.sample)


def results_of(start: Start, calls: Sequence[Call]) -> Outputs:
    results = defaultdict[str, list[list[Tensor]]](list)
    for method, outputs in run_originals(start, calls):
        results[method].append(outputs)
    return results


class Explanation:
    """It runs the model again only as often as it takes to find an answer, and keeps those runs for other outputs."""

    def __init__(
        self, blueprints: Mapping[str, Blueprint], start: Start, calls: Sequence[Call], expected: Outputs
    ) -> None:
        self._blueprints = blueprints
        self._start = start
        self._calls = calls
        self._expected = expected
        self._chances = chances()
        self._simulations: list[Outputs] = []

    def covers(self, method: str, index: int, actual: Sequence[Tensor], poor_db: float) -> bool:
        """`actual` has this output of each of the method's calls."""
        expected = _column(self._expected, method, index)
        observed = _noise(expected, actual)
        if self._may_have_tipped(method, index, actual, poor_db):
            return True
        if expected[0].dtype in (torch.int64, torch.bool):  # Its noise is a count of the values that differ.
            if self._blueprints[method].model.has_floats and observed.noise < _SHARE_THAT_MAY_TIP * observed.count:
                return True
            return any(
                observed.noise <= _MOST_EXCESS_OF_A_COUNT * each for each in self._innocent_noises(method, index)
            )
        for noise in self._innocent_noises(method, index):
            if observed.noise <= _MOST_EXCESS * noise:
                return True
            if observed.signal and decibels(observed.signal, noise) <= poor_db:
                return True
        return False

    def _may_have_tipped(self, method: str, index: int, actual: Sequence[Tensor], poor_db: float) -> bool:
        """A tie can turn a class or an order either way, but not in most calls."""
        blueprint = self._blueprints[method]
        is_ranked = index in blueprint.original.ranked_outputs
        is_real = actual[0].is_floating_point() or actual[0].is_complex()
        if not is_ranked and (is_real or not blueprint.model.has_floats):
            return False
        floats = _column(self._floats, method, index)
        right = [_noise([wanted], [got]).db >= poor_db for wanted, got in zip(floats, actual, strict=True)]
        return 2 * sum(right) >= len(right) or (any(right) and len(right) <= 3)

    def _innocent_noises(self, method: str, index: int) -> Iterator[float]:
        """The powers of noise that are no fault, the likeliest first."""
        floats = _column(self._floats, method, index)
        blueprint = self._blueprints[method]
        is_quantized = any(value.type.quant for value in blueprint.quantized.graph.producers())
        # The rounding of float32 does not excuse the loss of a result that the model has in float64.
        if is_quantized or not blueprint.model.narrows_floats:
            for simulated in self._each_simulation():
                yield _noise(floats, _column(simulated, method, index)).noise
        yield self._roughness(method, index)

    def _roughness(self, method: str, index: int) -> float:
        """The model's own rounding noise, as a second difference over nudged inputs."""
        if self._nudged is None:
            return 0.0
        above, below = (_column(results, method, index) for results in self._nudged)
        noise = Noise()
        for middle, high, low in zip(_column(self._expected, method, index), above, below, strict=True):
            is_real = middle.is_floating_point() or middle.is_complex()
            if is_real and high.shape == low.shape == middle.shape:
                noise.add(high - middle, middle - low)
            else:
                noise.add(high, low)
        return noise.noise

    @functools.cached_property
    def _nudged(self) -> list[Outputs] | None:
        try:
            return [results_of(self._start, _nudged_calls(self._calls, sign)) for sign in (1, -1)]
        except (AssertionError, IndexError, RuntimeError, ValueError):  # The model needs its inputs as they are.
            return None

    @functools.cached_property
    def _floats(self) -> Outputs:
        return self._through({name: Evaluator(each.graph) for name, each in self._blueprints.items()})

    def _each_simulation(self) -> Iterator[Outputs]:
        yield from list(self._simulations)
        graphs: dict[str, Graph] = {name: each.quantized.graph for name, each in self._blueprints.items()}
        for chance in self._chances:
            runs = {name: functools.partial(simulate, graph, chance=chance) for name, graph in graphs.items()}
            self._simulations.append(self._through(runs))
            yield self._simulations[-1]

    def _through(self, runs: Mapping[str, Run]) -> Outputs:
        """Each run takes and returns its method's states, after its own inputs and outputs."""

        def step(method: str, states: dict[str, Tensor], sample: Sequence[Tensor]) -> list[Tensor]:
            buffers = self._blueprints[method].model.states
            entering = [states.get(buffer.name, buffer.initial) for buffer in buffers]
            results = runs[method]([*sample, *entering])
            count = len(results) - len(buffers)
            for buffer, leaving in zip(buffers, results[count:], strict=True):
                states[buffer.name] = leaving
            return results[:count]

        def start() -> dict[str, Run]:
            states: dict[str, Tensor] = {}
            return {method: functools.partial(step, method, states) for method in runs}

        return results_of(start, self._calls)


def _column(results: Outputs, method: str, index: int) -> list[Tensor]:
    return [outputs[index] for outputs in results[method]]


def _noise(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Noise:
    noise = Noise()
    for wanted, got in zip(expected, actual, strict=True):
        if got.is_complex() and not wanted.is_complex():
            got = torch.view_as_real(got.resolve_conj())
        noise.add(wanted, got)
    return noise


def _nudged_calls(calls: Sequence[Call], sign: int) -> list[Call]:
    generator = torch.Generator().manual_seed(0)

    def nudged(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.is_sparse:
            return x
        size = max(_NUDGE, torch.finfo(x.dtype).eps)
        direction = 2 * torch.randint(2, x.shape, generator=generator) - 1
        moved = x * (1 + sign * size * direction.to(x.dtype))
        return torch.where(x == x.round(), x, moved)  # A whole number may be a count or a class.

    return [call._replace(sample=tuple(map(nudged, call.sample))) for call in calls]
