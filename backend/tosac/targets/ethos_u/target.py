"""Arm's Ethos-U NPUs: integer TOSA within the device's limits, compiled further by Vela."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from tosac.targets.base import Built, Lowered
from tosac.targets.ethos_u.budget import fit_sram
from tosac.targets.ethos_u.limits import check_u55, check_u85
from tosac.targets.ethos_u.rewrites import rewrite_for_ethos_u
from tosac.targets.ethos_u.vela import VelaOptions, VelaResult, resolve_system, run_vela
from tosac.targets.ethos_u.vela_faults import avoid_vela_faults
from tosac.targets.tosa import TosaTarget
from tosac.tosa.builder import TosaBuilder
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Graph, TensorType, Value
from tosac_serializer.ethos_u import write_payload
from tosac_serializer.tflite import with_ports
from tosac_serializer.tosa import tensor_names

if TYPE_CHECKING:
    from tosac.compiler.options import Options


@dataclass(frozen=True, slots=True, eq=False)
class _GraphWithScales(Graph):
    """TOSA tensors have no scales, but the ports of a .tflite file need them."""

    port_types: tuple[TensorType, ...]


class EthosUTarget(TosaTarget):
    has_command_stream = True

    def __init__(self, name: str, suspects: frozenset[str] = frozenset()) -> None:
        super().__init__("TOSA-1.0+INT+int16+int4")
        self.name, self._suspects = name, suspects
        self.limits = check_u85 if "u85" in name else check_u55

    def check_options(self, options: Options) -> None:
        resolve_system(self.name, options.vela)
        if "tflite" in options.formats and not options.npu_compiler:
            raise TosacError(f"Vela writes the .tflite file for {self.name}, so it needs npu_compiler=True.")

    def wary_of(self, nodes: frozenset[str]) -> EthosUTarget:
        return EthosUTarget(self.name, nodes)

    def rewrite(self, graph: Graph, options: Options) -> Graph:
        return rewrite_for_ethos_u(graph, self.name, options)

    def lower_on_trial(self, graph: Graph) -> Lowered:
        return super().lower(graph)

    def lower(self, graph: Graph) -> Lowered:
        tosa, values = super().lower(graph)
        tosa = avoid_vela_faults(tosa, TosaBuilder(self.spec), self.limits is check_u85, self._suspects)
        types = tuple(value.type for value in (*graph.inputs, *graph.outputs))
        return Lowered(_GraphWithScales(tosa.inputs, tosa.ops, tosa.outputs, types), values)

    def build(self, graph: Graph, options: Options) -> Built:
        built = super().build(graph, options)
        if not options.npu_compiler:
            return built

        tried: list[tuple[VelaResult, VelaOptions]] = []

        def run(flags: tuple[str, ...]) -> VelaResult:
            vela = replace(options.vela, flags=options.vela.flags + flags)
            tried.append((run_vela(built.files["tosa"], ".tosa", self.name, vela), vela))
            return tried[-1][0]

        result = fit_sram(run, options.sram_budget) if options.sram_budget else run(())
        assert result.raw
        files = {**built.files, "ethos_u": write_payload(result.raw)}
        if "tflite" in options.formats:  # the same schedule again, in the other container
            vela = next(vela for each, vela in tried if each is result)
            files["vela_tflite"] = _with_scales(run_vela(files["tosa"], ".tosa", self.name, vela, "tflite"), graph)
        return Built(files, {"estimate": _estimate(result, graph)})


def _with_scales(result: VelaResult, graph: Graph) -> bytes:
    assert result.tflite and isinstance(graph, _GraphWithScales)
    ports = [Value(type, v.name) for type, v in zip(graph.port_types, (*graph.inputs, *graph.outputs), strict=True)]
    try:
        return with_ports(result.tflite, ports[: len(graph.inputs)], ports[len(graph.inputs) :])
    except TosacError as error:
        raise TosacError(f"Vela's .tflite file does not fit the model: {error}. Leave out that format.") from None


def _estimate(result: VelaResult, graph: Graph) -> dict[str, Any]:
    producers = graph.producers()
    origins = {name: producers[value].origin for value, name in tensor_names(graph).items() if value in producers}
    layers = []
    for layer in result.layers:
        name = layer.name  # Vela adds suffixes to the names of tensors that it makes
        while name and name not in origins:
            name = name[:-1]
        where = {"node": origins[name].node, "module": origins[name].module} if name and origins[name].nodes else {}
        layers.append({"node": "", "module": "", **asdict(layer), **where})
    figures = ("cycles", "seconds", "macs", "sram_bytes", "flash_bytes", "system_config", "memory_mode")
    fast_scratch = result.raw.fast_scratch_bytes if result.raw else 0
    return {name: getattr(result, name) for name in figures} | {"fast_scratch_bytes": fast_scratch, "layers": layers}
