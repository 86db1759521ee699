"""The check of Vela's work, and the search for the layer that it got wrong."""

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

from tosac.compiler.blame import beginning_of, first_to_fail
from tosac.compiler.lowering import Part
from tosac.ir.model import Sample
from tosac.ir.randomness import random_state_kept
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, Runner
from tosac.runtime.simulator import simulate_once
from tosac.runtime.streams import Probe, Streams, probes
from tosac.targets.base import CompilerFault, Target
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Graph, Origin


class Miscompile(NamedTuple):
    origin: Origin
    reason: str
    candidate: str | None  # unless it is the usual one


def find_miscompile(bundle: Bundle, parts: Sequence[Part], target: Target, sample: Sample | None) -> Miscompile | None:
    if not bundle.manifest.has_command_streams:
        return None
    real = _real_probes(bundle, parts, sample)
    for index, (part, partition) in enumerate(zip(parts, bundle.manifest.partitions, strict=True)):
        streams, graph = Streams(bundle.files_of(index), partition.estimate), part.laid_out.graph
        simulate = functools.partial(simulate_once, part.lowered.graph)
        for probe in probes([value.type for value in graph.inputs], partition.inputs, simulate, real.get(index)):
            if symptom := streams.compare(probe).symptom:
                chosen = next((each.name for each in partition.candidates[1:] if each.chosen), None)
                layer = _first_wrong_layer(graph, target, partition.vela_flags, probe[0])
                return Miscompile(layer, f"Vela miscompiles it, and the command stream {symptom}", chosen)
    return None


def find_failure(parts: Sequence[Part], target: Target) -> Miscompile | None:
    """None if Vela does not fail again, or if it fails on the first operator alone, as a broken one would."""

    def fails(graph: Graph) -> bool:
        try:
            target.build(target.lower(graph).graph)
        except TosacError as error:
            return isinstance(error, CompilerFault)
        return False

    graph = next(filter(fails, (part.laid_out.graph for part in parts)), None)
    if graph is None or fails(beginning_of(graph, 1)):
        return None
    return Miscompile(first_to_fail(graph, fails), "Vela fails on it", None)


def _real_probes(bundle: Bundle, parts: Sequence[Part], sample: Sample | None) -> dict[int, Probe]:
    """What each partition gets and gives when the model runs on the sample."""
    found: dict[int, Probe] = {}

    def recording(index: int) -> Runner:
        def run(arrays: Sequence[Array]) -> list[Array]:
            results = simulate_once(parts[index].lowered.graph, arrays)
            found[index] = arrays, results
            return results

        return run

    # The comparison with the float model reports a sample that fails. Here, made-up inputs then take its place.
    with contextlib.suppress(Exception), random_state_kept():
        if sample is not None:
            Executor(bundle, recording).run(sample)
    return found


def _first_wrong_layer(graph: Graph, target: Target, flags: Sequence[str], inputs: Sequence[Array]) -> Origin:
    """Vela fuses layers, so one stream does not show them all."""
    given = dict(zip(graph.inputs, inputs, strict=True))

    def is_wrong(beginning: Graph) -> bool:
        lowered, arrays = target.lower(beginning).graph, [given[value] for value in beginning.inputs]
        try:
            built = target.build(lowered, flags)
        except TosacError:
            return True
        streams = Streams(built.files, built.details["estimate"])
        return streams.compare((arrays, simulate_once(lowered, arrays))).symptom is not None

    return first_to_fail(graph, is_wrong)
