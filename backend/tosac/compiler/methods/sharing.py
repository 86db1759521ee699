"""What methods hold in common on the device: one block of constants, the CPU's tables and the states."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tosac.compiler.device import OnDevice
from tosac.compiler.lowering import Part
from tosac.compiler.packaging import Build
from tosac.runtime.bundle import Bundle
from tosac.runtime.ports import encode
from tosac.runtime.simulator import simulate_once
from tosac.runtime.streams import POOLED_WEIGHTS, Streams, probes
from tosac.targets.base import Piece, Pool, Target
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Value
from tosac_schemas.manifest import Memory, Port
from tosac_serializer.ethos_u import read_payload

WEIGHTS_FILE = "weights.bin"
Place = tuple[str, int | None]  # a method, and its partition unless the piece is its one file


@dataclass(frozen=True)
class Shared:
    builds: Mapping[str, Build]
    pool: Pool | None
    blobs: Mapping[Place, Mapping[str, bytes]]  # for the C sources, in place of a piece's own
    tables: Sequence[Value]  # that the CPU operators of several methods read
    states: Mapping[str, int]  # the bytes of each, in its largest form
    memory: Memory | None  # for every format that was asked for
    pooled_memory: Memory | None  # for the C sources


def share(builds: Mapping[str, Build], target: Target) -> Shared:
    pieces = {(name, index): piece for name, build in builds.items() for index, piece in _pieces(build)}
    pool, builds = target.pool(list(pieces.values())), dict(builds)
    for (name, index), files in zip(pieces, pool.files if pool else (), strict=False):
        if files and index is not None:
            builds[name] = builds[name]._replace(bundle=_with_files(builds[name].bundle, index, files))
            if builds[name].analysis.options.check:
                _check_stream(name, builds[name], index)
    states = defaultdict[str, int](int)
    for port in (port for build in builds.values() for side in ports_of(build) for port in side):
        if port.state:
            states[port.state] = max(states[port.state], port.nbytes)
    tables = [{(v.dtype, v.data.tobytes()): v for v in _cpu_tables(build)} for build in builds.values()]
    readers = Counter(key for each in tables for key in each)
    common = {key: value for each in tables for key, value in each.items() if readers[key] > 1}
    saved = sum((readers[key] - 1) * len(key[1]) for key in common)
    blobs = dict(zip(pieces, pool.blobs, strict=True)) if pool else {}
    needed = pooled = _memory(builds, pool, sum(states.values()), saved, target)
    if "tflite" in target.settings.formats:  # Each method's file holds all of its own constants.
        needed = _memory(builds, None, sum(states.values()), 0, target)
    return Shared(builds, pool, blobs, list(common.values()), dict(states), needed, pooled)


def ports_of(build: Build) -> tuple[Sequence[Port], Sequence[Port]]:
    """The method's inputs and outputs, as firmware sees them."""
    if isinstance(build.device, OnDevice):
        return build.device.joined.inputs, build.device.joined.outputs
    partitions = build.bundle.manifest.partitions
    return [port for each in partitions for port in each.inputs], [port for each in partitions for port in each.outputs]


def _parts(build: Build) -> list[Part]:
    return [step for step in build.steps if isinstance(step, Part)]


def _pieces(build: Build) -> Iterator[tuple[int | None, Piece]]:
    device = build.device
    if isinstance(device, OnDevice) and device.file and not device.arena:
        yield None, Piece(device.file.graph, {"tflite": device.file.data})
        return
    for index, (part, partition) in enumerate(zip(_parts(build), build.bundle.manifest.partitions, strict=True)):
        yield index, Piece(part.lowered.graph, build.bundle.files_of(index), partition.estimate)


def _cpu_tables(build: Build) -> list[Value]:
    arena = build.device.arena if isinstance(build.device, OnDevice) else None
    return list(arena.graph.constants()) if arena else []


def _with_files(bundle: Bundle, index: int, by_kind: Mapping[str, bytes]) -> Bundle:
    names = {kind: WEIGHTS_FILE if kind == POOLED_WEIGHTS else f"partition{index}.{kind}.bin" for kind in by_kind}
    partitions = list(bundle.manifest.partitions)
    partitions[index] = partitions[index].model_copy(update={"files": partitions[index].files | names})
    files = {names[kind]: data for kind, data in by_kind.items()}
    return bundle.with_fields(partitions=tuple(partitions)).with_files(files)


def _check_stream(name: str, build: Build, index: int) -> None:
    part, partition = _parts(build)[index], build.bundle.manifest.partitions[index]
    streams, types = Streams(build.bundle.files_of(index), partition.estimate), part.laid_out.graph.inputs
    simulate = functools.partial(simulate_once, part.lowered.graph)
    for probe in probes([value.type for value in types], partition.inputs, simulate, None):
        if symptom := streams.compare(probe).symptom:
            raise TosacError(
                f"Over the shared weights, the command stream of {name} {symptom}. This is a bug in tosac; please "
                "report it. Meanwhile, compile each method by itself."
            )


def _memory(builds: Mapping[str, Build], pool: Pool | None, state: int, saved: int, target: Target) -> Memory | None:
    """The methods take turns in one arena. `saved` is the flash of the tables that they share."""
    own = {name: each for name, build in builds.items() if (each := build.bundle.manifest.memory)}
    if not own or any(build.bundle.manifest.partitions for name, build in builds.items() if name not in own):
        return None
    pooled_away = pool.bytes_apart - pool.bytes_together if pool else 0
    resident = {name: each.resident_bytes for name, each in own.items()}
    all_resident = sum(resident.values()) - pooled_away if target.weights_in_sram else 0
    name = max(own, key=lambda each: own[each].sram_bytes - own[each].state_bytes - resident[each])
    arena = own[name].arena_bytes - resident[name] + all_resident
    flash = sum(each.flash_bytes - each.state_bytes for each in own.values()) + sum(
        map(_initial_bytes, builds.values())
    )
    return Memory(
        sram_bytes=arena + state + own[name].host_bytes,
        arena_bytes=arena,
        state_bytes=state,
        host_bytes=own[name].host_bytes,
        external_bytes=max(each.external_bytes for each in own.values()),
        flash_bytes=flash - saved - pooled_away,
        peak_layer=own[name].peak_layer and f"{own[name].peak_layer} in {name}",
        resident_bytes=all_resident,
        stand_in=own[name].stand_in,
    )


def weight_bytes(build: Build) -> int:
    bundle = build.bundle
    payloads = (bundle.files_of(index).get("ethos_u") for index in range(len(bundle.manifest.partitions)))
    return sum(len(read_payload(payload).weights) for payload in payloads if payload)


def _initial_bytes(build: Build) -> int:
    """A state that starts as one byte over and over takes no flash."""
    initial = {buffer.name: buffer.initial for buffer in build.analysis.model.states}
    stored = (encode(initial[port.state], port).tobytes() for port in ports_of(build)[0] if port.state)
    return sum(len(data) for data in stored if len(set(data)) > 1)
