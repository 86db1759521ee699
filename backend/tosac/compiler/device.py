"""The forms in which a split model runs on the device with no PyTorch, and the memory of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from tosac.compiler import memory
from tosac.compiler.joining import Joined
from tosac.cpu.arena import Arena, constant_bytes, held_across, plan_arena, size_of
from tosac.cpu.schedule import schedule
from tosac.targets.base import Built, OneFile, Target
from tosac_schemas.graph import Graph, Op, Value
from tosac_schemas.manifest import Memory


@dataclass(frozen=True)
class OnDevice:
    joined: Joined
    arena: Arena | None  # for C that calls the driver. Its graph has a spare input for each tied one
    file: OneFile | None

    @property
    def state_bytes(self) -> int:
        return sum(size_of(self.joined.graph.inputs[state.input]) for state in self.joined.states)


def _calls(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if "partition" in op.attrs]


class Planner:
    def __init__(self, joined: Joined, target: Target, sram_budget: int | None) -> None:
        self._joined, self._target, self._budget = joined, target, sram_budget
        self._scheduled = _with_spare_inputs(schedule(joined.graph), joined) if target.has_one_arena else None

    def partition_budget(self) -> int | None:
        """What is left for one partition. None if the partitions do not run from one arena."""
        if not self._budget or not self._scheduled:
            return None
        held = held_across(self._scheduled, _calls(self._scheduled), self._joined.state_places)
        return max(self._budget - held, 1)

    def plan(self, builts: Sequence[Built]) -> OnDevice:
        joined, footprints, arena = self._joined, [built.footprint for built in builts], None
        budget = self._budget and self._budget - sum(each.resident_bytes for each in footprints if each)
        if self._scheduled:
            calls = ((op, footprints[op.attrs["partition"]]) for op in _calls(self._scheduled))
            scratches = {op: footprint.scratch for op, footprint in calls if footprint and footprint.scratch}
            arena = plan_arena(self._scheduled, scratches, joined.state_places, budget)
        ports = (*joined.inputs, *joined.outputs)
        return OnDevice(joined, arena, self._target.one_file(joined.graph, ports, builts, budget))


def _with_spare_inputs(graph: Graph, joined: Joined) -> Graph:
    """Firmware may write every input that the model's caller passes, and must not spoil a state by it."""
    tied = (graph.inputs[state.input] for state in joined.states if state.is_returned)
    return Graph((*graph.inputs, *(Value(value.type) for value in tied)), graph.ops, graph.outputs)


def memory_of(device: OnDevice, builts: Sequence[Built], formats: Sequence[str]) -> list[Memory]:
    """For each form that was asked for and has a figure."""
    footprints, state, found = [built.footprint for built in builts], device.state_bytes, []
    known = [each for each in footprints if each]
    if len(known) < len(footprints):
        return []
    resident = sum(each.resident_bytes for each in known)
    if device.file and (arena := device.file.arena_bytes or device.file.stand_in_bytes):
        file_bytes = len(device.file.data)
        found.append(memory.planned(known, arena + state, state, file_bytes + state, file_bytes if resident else 0))
    if device.arena and ("c" in formats or not found):
        flash = sum(each.flash_bytes for each in known) + constant_bytes(device.arena.graph) + state
        found.append(memory.planned(known, device.arena.nbytes, state, flash, resident))
    return found
