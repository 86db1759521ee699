"""The check of every command stream that ships, and the search for the layer that Vela got wrong."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from tosac.compiler.build import Build, MethodBuild
from tosac.compiler.choices import Constraints, PartitionSchedule
from tosac.compiler.device import DeviceMethod
from tosac.compiler.failures import Failure, beginning_of, compiler_fault, first_to_fail
from tosac.compiler.lowering import LoweredPartition
from tosac.ir.randomness import random_state_kept
from tosac.runtime.executor import Executor, Runner
from tosac.runtime.npu.hazards import find_hazards
from tosac.runtime.npu.weights import WeightStore
from tosac.runtime.simulator import simulate_once
from tosac.runtime.streams import (
    IN_PLACE,
    POOLED_COMMANDS,
    POOLED_WEIGHTS,
    Probe,
    Streams,
    driver_stream,
    probes,
    runs_as,
    stored_streams,
)
from tosac.targets.base import OWN_READING, CompilerFault, OneFile, Schedule
from tosac_schemas.errors import TosacError, WrongResult, in_method, naming_method
from tosac_schemas.graph import Array, Graph, Origin
from tosac_schemas.manifest import Estimate
from tosac_serializer.ethos_u import VelaRaw, read_npu_operators, write_payload


def check_streams(build: Build) -> Failure | None:
    """A failure is Vela's. A stream that tosac has moved, and that is wrong only since, raises `WrongResult`."""
    own = build.choices.of_target(build.target.name)
    for name, method in build.methods.items():
        if not method.bundle.manifest.has_command_streams:
            continue
        real = _real_probes(method)
        weights = WeightStore()  # Decoding is most of a check, and a moved stream has the same weights.
        for number, partition in enumerate(method.lowered.partitions):
            if partition.on_cpu:
                continue
            chosen = PartitionSchedule(name, number, own.schedule_of(name, number))
            if failure := _check_velas_stream(method, chosen, real.get(number), weights):
                return failure
        device = build.program.methods[name]
        with in_method(name):
            _check_moved_streams(method, weights)
            if isinstance(device, DeviceMethod) and device.saved_file and own.schedule_of(name, 0) != OWN_READING:
                _check_streams_in(device.saved_file, method, weights)
    return None


def symptom_of_the_stream(build: Build) -> str | None:
    """Of a build that is one partition, as a clause about its command stream."""
    (method,) = build.methods.values()
    estimate = method.bundle.manifest.partitions[0].estimate
    found = _first_symptom(
        method.lowered.partitions[0], method.bundle.files_of(0), estimate, _real_probes(method).get(0), WeightStore()
    )
    return found[0] if found else None


def find_crash(method: str, partition: LoweredPartition) -> Failure | None:
    """None if Vela does not fail again, or if it fails on the first operator alone, as a broken one would."""
    lowerer = partition.lowerer

    def fails(graph: Graph) -> bool:
        try:
            lowerer.target.build(lowerer(graph).graph)
        except TosacError as error:
            return isinstance(error, CompilerFault)
        return False

    graph = partition.rewritten
    if not fails(graph) or fails(beginning_of(graph, 1)):
        return None
    return compiler_fault(method, first_to_fail(graph, fails), "Vela fails on it")


def _check_velas_stream(
    method: MethodBuild, chosen: PartitionSchedule, real: Probe | None, weights: WeightStore
) -> Failure | None:
    partition = method.lowered.partitions[chosen.partition]
    files = method.bundle.files_of(chosen.partition)
    unmoved = {kind: data for kind, data in files.items() if kind not in (POOLED_COMMANDS, POOLED_WEIGHTS, IN_PLACE)}
    estimate = method.bundle.manifest.partitions[chosen.partition].estimate
    found = _first_symptom(partition, unmoved, estimate, real, weights)
    if found is None:
        return _check_order(stored_streams(unmoved, estimate), chosen)
    symptom, inputs = found
    if chosen.schedule == OWN_READING:
        return Failure(TosacError(f"As Vela reads the file, the command stream {symptom}."))
    if chosen.schedule.packs_products:
        error = TosacError(f"With its matrix products as convolutions, the command stream {symptom}.")
        return Failure(error, [Constraints(keeps_products=True)])
    layer = _first_wrong_layer(partition, chosen.schedule.flags, inputs)
    reason = f"Vela miscompiles it, and the command stream {symptom}"
    return compiler_fault(chosen.method, layer, reason, *_plainer_builds(chosen))


def _check_order(raws: Sequence[VelaRaw], chosen: PartitionSchedule) -> Failure | None:
    """A hazard here is one that no added wait could cure. An edit that adds one has been refused already."""
    hazards = [hazard for raw in raws for hazard in find_hazards(raw.command_stream)]
    if not hazards:
        return None
    error = TosacError(
        f"In Vela's command stream for partition {chosen.partition}, {hazards[0]}. Results on a board could differ "
        "from run to run. Try another memory mode or another version of Vela."
    )
    if chosen.schedule == OWN_READING:
        return Failure(error)
    return Failure(naming_method(chosen.method, error), _plainer_builds(chosen))


def _plainer_builds(chosen: PartitionSchedule) -> list[Constraints]:
    remedies = [Constraints(keeps_sizes_and_memory_mode=True)]
    if chosen.schedule != Schedule():
        remedies.insert(0, Constraints(banned_schedules=(chosen,)))
    return remedies


def _check_moved_streams(method: MethodBuild, weights: WeightStore) -> None:
    for number, described in enumerate(method.bundle.manifest.partitions):
        if POOLED_COMMANDS not in described.files and IN_PLACE not in described.files:
            continue
        raw = driver_stream(method.bundle.files_of(number), described.estimate)
        if symptom := _symptom_of_moved(raw, method, number, weights):
            where, advice = "Over the shared weights", "compile each method by itself"
            if IN_PLACE in described.files:
                where, advice = "With the state in the arena", "add the format tflite, with which the state is copied"
            raise WrongResult(
                f"{where}, the command stream {symptom}. This is a bug in tosac; please report it. Meanwhile, {advice}."
            )


def _check_streams_in(file: OneFile, method: MethodBuild, weights: WeightStore) -> None:
    """They are read back from a model's one file."""
    numbers = [op.attrs["partition"] for op in file.graph.ops if "partition" in op.attrs]
    for number, raw in zip(numbers, read_npu_operators(file.data), strict=True):
        if runs_as(
            raw, driver_stream(method.bundle.files_of(number), method.bundle.manifest.partitions[number].estimate)
        ):
            continue
        if symptom := _symptom_of_moved(raw, method, number, weights):
            raise WrongResult(
                f"In the model's {file.suffix} file, the command stream of partition {number} {symptom}. "
                "This is a bug in tosac; please report it. Meanwhile, leave out the tflite format."
            )


def _symptom_of_moved(raw: VelaRaw, method: MethodBuild, number: int, weights: WeightStore) -> str | None:
    estimate = method.bundle.manifest.partitions[number].estimate
    assert estimate
    as_stored = estimate.model_copy(update={"fast_scratch_bytes": raw.fast_scratch_bytes})
    found = _first_symptom(method.lowered.partitions[number], {"ethos_u": write_payload(raw)}, as_stored, None, weights)
    return found[0] if found else None


def _first_symptom(
    partition: LoweredPartition,
    files: Mapping[str, bytes],
    estimate: Estimate | None,
    real: Probe | None,
    weights: WeightStore,
) -> tuple[str, Sequence[Array]] | None:
    """What is wrong, and the inputs that show it."""
    streams = Streams(files, estimate, weights)
    types = [value.type for value in partition.rewritten.inputs]
    simulate = functools.partial(simulate_once, partition.lowered.graph)
    for probe in probes(types, partition.ports.inputs, simulate, real):
        if symptom := streams.compare(probe).symptom:
            return symptom, probe[0]
    return None


def _real_probes(method: MethodBuild) -> dict[int, Probe]:
    """What each partition gets and gives when the method runs on a sample."""
    found: dict[int, Probe] = {}
    sample = method.lowered.analysis.sample
    if sample is None:
        return found

    def recording(number: int) -> Runner:
        def run(arrays: Sequence[Array]) -> list[Array]:
            results = simulate_once(method.lowered.partitions[number].lowered.graph, arrays)
            found[number] = arrays, results
            return results

        return run

    # The comparison with the float model reports a sample that fails. Here, made-up inputs then take its place.
    with contextlib.suppress(Exception), random_state_kept():
        Executor(method.bundle, recording).run(sample)
    return found


def _first_wrong_layer(partition: LoweredPartition, flags: Sequence[str], inputs: Sequence[Array]) -> Origin:
    """Vela fuses layers, so one stream does not show them all."""
    given = dict(zip(partition.rewritten.inputs, inputs, strict=True))

    def is_wrong(beginning: Graph) -> bool:
        lowered = partition.lowerer(beginning).graph
        arrays = [given[value] for value in beginning.inputs]
        try:
            built = partition.lowerer.target.build(lowered, flags)
        except TosacError:
            return True
        comparison = Streams(built.files, built.estimate).compare((arrays, simulate_once(lowered, arrays)))
        return comparison.symptom is not None

    return first_to_fail(partition.rewritten, is_wrong)
