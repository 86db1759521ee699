"""Arm's Ethos-U NPUs: integer TOSA within the device's limits, compiled further by Vela."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tosac.runtime.executor import Runner
from tosac.runtime.streams import POOLED_COMMANDS, POOLED_WEIGHTS, driver_stream, stream_runner
from tosac.targets.base import Built, CGlue, DriverGlue, Footprint, Found, Lowered, OneFile, Piece, Pool
from tosac.targets.ethos_u.estimates import estimate_of
from tosac.targets.ethos_u.glue import partition_glue, split_glue
from tosac.targets.ethos_u.limits import check_u55, check_u85
from tosac.targets.ethos_u.one_file import check_one_order, scratch_of, vela_file
from tosac.targets.ethos_u.relocation import over_one_block
from tosac.targets.ethos_u.rewrites import rewrite_for_ethos_u
from tosac.targets.ethos_u.rewrites.cost import Npu
from tosac.targets.ethos_u.search import SMALLEST, Flags, Form, Outcome, Search, best_of
from tosac.targets.ethos_u.vela import Vela, VelaResult
from tosac.targets.ethos_u.vela_faults import avoid_vela_faults
from tosac.targets.settings import Settings
from tosac.targets.tosa import TosaTarget
from tosac.tflite.splicing import splice
from tosac.tosa.arithmetic import ArithmeticBuilder
from tosac.tosa.builder import TosaBuilder
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Graph, TensorType, Value
from tosac_schemas.manifest import Candidate, Partition, Port
from tosac_serializer.ethos_u import read_payload, write_payload
from tosac_serializer.tflite import with_ports
from tosac_serializer.tosa import write_tosa


@dataclass(frozen=True, slots=True, eq=False)
class _GraphWithScales(Graph):
    """TOSA tensors have no scales, but the ports of a .tflite file need them."""

    port_types: tuple[TensorType, ...]


class EthosUTarget(TosaTarget):
    backend_id, specification = "EthosUBackend", "TOSA-1.0+INT+int16+int4"
    compresses_weights = True
    how_to_leave_weights_in_flash = "with the memory mode Shared_Sram"

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        if "tflite" in settings.formats and not settings.npu_compiler:
            raise TosacError(f"Vela writes the .tflite file for {name}, so it needs npu_compiler=True.")
        self._vela = Vela(name, settings.vela, settings.board)
        self._suspects = self._banned = frozenset[str]()
        self._fixed_flags: Flags | None = None
        self.weights_in_sram = self._vela.weights_in_sram
        self.has_one_arena = settings.npu_compiler
        _, family, macs = name.split("-")
        self._npu = Npu(family, int(macs), weights_in_sram=self._vela.axi_ports == (0, 0, 0))  # as Vela times them
        self.skips_zero_weights = self.multiplies_tables = self._npu.is_u85
        self.limits, self.builder = (check_u85, TosaBuilder) if self._npu.is_u85 else (check_u55, ArithmeticBuilder)

    def wary_of(self, nodes: frozenset[str], candidates: frozenset[str]) -> EthosUTarget:
        wary = copy.copy(self)
        wary._suspects, wary._banned = nodes, candidates
        return wary

    def with_fixed_schedules(self) -> Sequence[EthosUTarget]:
        def fixed(flags: Flags) -> EthosUTarget:
            other = copy.copy(self)
            other._fixed_flags = flags
            return other

        return [fixed(())] if self._vela.has_memory_flags else [fixed(()), fixed(SMALLEST)]

    def with_weights_in_sram(self) -> EthosUTarget | None:
        given = self.settings.vela
        if given.memory_mode or given.config or self._vela.axi_ports != (1, 0, 0) or self._vela.weights_in_flash:
            return None
        return EthosUTarget(self.name, replace(self.settings, vela=replace(given, memory_mode="Sram_Only")))

    def rewrite(self, graph: Graph) -> Graph:
        return rewrite_for_ethos_u(graph, self._npu)

    def lower_on_trial(self, graph: Graph) -> Lowered:
        return super().lower(graph)

    def lower(self, graph: Graph) -> Lowered:
        tosa, values = super().lower(graph)
        tosa = avoid_vela_faults(tosa, TosaBuilder(self.spec), self._npu.is_u85, self._suspects)
        types = tuple(value.type for value in (*graph.inputs, *graph.outputs))
        return Lowered(_GraphWithScales(tosa.inputs, tosa.ops, tosa.outputs, types), values)

    def build(self, graph: Graph, flags: Sequence[str] = ()) -> Built:
        built = super().build(graph)
        return (
            self._with_stream(built, graph, self._vela.run(built.files["tosa"], flags))
            if self.settings.npu_compiler
            else built
        )

    def search(self, plain: Graph, rewritten: Graph, lowered: Lowered, sram_budget: int | None) -> Found:
        if not self.settings.npu_compiler:
            return super().search(plain, rewritten, lowered, sram_budget)
        if self._fixed_flags is not None:
            return Found(rewritten, lowered, self.build(lowered.graph, self._fixed_flags))

        def lower(graph: Graph) -> Lowered:
            other = self.lower(graph)
            for side in ("inputs", "outputs"):
                for port, named in zip(getattr(other.graph, side), getattr(lowered.graph, side), strict=True):
                    port.name = named.name
            return other

        optimize, may_set_flags = self.settings.optimize, bool(sram_budget) or not self._vela.has_memory_flags
        search = Search(plain, self._npu, lower, self._vela.run, may_set_flags)
        usual, is_thorough = (
            Form("rewritten", rewritten, lowered, write_tosa(lowered.graph)),
            bool(sram_budget) or optimize in ("sram", "cycles"),
        )
        first, *others = search.outcomes(usual, is_thorough, for_flash=optimize == "flash")
        outcomes = [first, *(each for each in others if each.name not in self._banned)]
        best = best_of(outcomes, sram_budget, optimize)
        built = self._with_stream(super().build(best.form.lowered.graph), best.form.lowered.graph, best.result)
        details = {**built.details, "candidates": [_candidate(each, each is best) for each in outcomes]}
        return Found(best.form.graph, best.form.lowered, replace(built, details=details))

    def _with_stream(self, built: Built, graph: Graph, result: VelaResult) -> Built:
        assert result.raw
        raw, estimate = result.raw, estimate_of(result, graph, self.name, self._vela)
        files = {**built.files, "ethos_u": write_payload(raw)}
        flash = stream_bytes = len(raw.command_stream) + len(raw.weights)
        if "tflite" in self.settings.formats:  # the same schedule again, in the other container
            files["vela_tflite"] = _with_scales(self._vela.run(files["tosa"], result.flags, "tflite"), graph)
            flash = len(files["vela_tflite"])
        peak = max(estimate.layers, key=lambda layer: layer.sram_bytes, default=None)
        peak_layer = f"{peak.module or peak.node or peak.name} ({peak.op})" if peak else ""
        sram_is_a_cache = raw.fast_scratch_bytes or raw.scratch_bytes > result.sram_bytes
        external = raw.scratch_bytes if sram_is_a_cache else 0
        sram = result.sram_bytes
        resident = 0
        if self.weights_in_sram:
            resident = flash
            sram += flash - stream_bytes
        has_every_port = len(raw.outputs) == len(graph.outputs)  # or the stream's check will find the fault
        scratch = scratch_of(raw) if has_every_port else None
        footprint = Footprint(sram, flash, peak_layer, external, resident, scratch)
        return Built(files, {"estimate": estimate, "vela_flags": result.flags}, footprint)

    def one_file(
        self, joined: Graph, ports: Sequence[Port], builts: Sequence[Built], budget: int | None
    ) -> OneFile | None:
        if "tflite" not in self.settings.formats or not builts:
            return None
        raws = [driver_stream(built.files, built.details["estimate"]) for built in builts]
        spliced = splice(joined, ports, None, micro=True)
        if self._npu.family == "u65":
            check_one_order(spliced)
        return vela_file(spliced, raws, budget)

    def pool(self, pieces: Sequence[Piece]) -> Pool | None:
        if not self.settings.npu_compiler or not pieces:
            return None
        apart = [driver_stream(piece.files, piece.estimate) for piece in pieces]
        together = over_one_block(apart)
        block, streams = together[0].weights, [raw.command_stream for raw in together]
        return Pool(
            block,
            [{"commands": stream, "weights": block} for stream in streams],
            [{POOLED_COMMANDS: stream, POOLED_WEIGHTS: block} for stream in streams],
            sum(len(raw.command_stream) + len(raw.weights) for raw in apart),
            sum(map(len, (block, *streams))),
        )

    @classmethod
    def runner(cls, partition: Partition, files: Mapping[str, bytes], runtime: str) -> Runner:
        return stream_runner(partition, files) if runtime == "npu" else super().runner(partition, files, runtime)

    @classmethod
    def c_glue(cls, name: str, partition: Partition, files: Mapping[str, bytes]) -> CGlue:
        if "ethos_u" not in files:
            return super().c_glue(name, partition, files)
        return partition_glue(name, partition, read_payload(files["ethos_u"]))

    @classmethod
    def driver_glue(cls, name: str, partitions: Mapping[str, Partition], arena_bytes: int) -> DriverGlue:
        return split_glue(name, partitions, arena_bytes)


def _candidate(outcome: Outcome, is_chosen: bool) -> Candidate:
    figures = {name: getattr(outcome.result, name) for name in ("cycles", "sram_bytes")}
    return Candidate(name=outcome.name, chosen=is_chosen, **figures)


def _with_scales(result: VelaResult, graph: Graph) -> bytes:
    assert result.tflite and isinstance(graph, _GraphWithScales)
    ports = [Value(type, v.name) for type, v in zip(graph.port_types, (*graph.inputs, *graph.outputs), strict=True)]
    try:
        return with_ports(result.tflite, ports[: len(graph.inputs)], ports[len(graph.inputs) :])
    except TosacError as error:
        raise TosacError(f"Vela's .tflite file does not fit the model: {error}. Leave out that format.") from None
