"""Arm's Ethos-U NPUs: integer TOSA within the device's limits, compiled further by Vela."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from tosac.rewrites import rewrite_for_ethos_u
from tosac.targets.base import Built
from tosac.targets.budget import fit_sram
from tosac.targets.ethos_u_limits import check_u55, check_u85
from tosac.targets.tosa import TosaTarget
from tosac.targets.vela import VelaResult, resolve_system, run_vela
from tosac_schemas.graph import Graph
from tosac_serializer.ethos_u import write_payload
from tosac_serializer.tosa import tensor_names

if TYPE_CHECKING:
    from tosac.options import Options


class EthosUTarget(TosaTarget):
    def __init__(self, name: str) -> None:
        super().__init__("TOSA-1.0+INT+int16+int4")
        self.name = name
        self.limits = check_u85 if "u85" in name else check_u55

    def check_options(self, options: Options) -> None:
        resolve_system(self.name, options.vela)

    def rewrite(self, graph: Graph) -> Graph:
        return rewrite_for_ethos_u(graph, self)

    def build(self, graph: Graph, options: Options) -> Built:
        built = super().build(graph, options)
        if not options.npu_compiler:
            return built

        def run(flags: tuple[str, ...]) -> VelaResult:
            return run_vela(
                built.files["tosa"], ".tosa", self.name, replace(options.vela, flags=options.vela.flags + flags)
            )

        result = fit_sram(run, options.sram_budget) if options.sram_budget else run(())
        assert result.raw
        return Built({**built.files, "ethos_u": write_payload(result.raw)}, {"estimate": _estimate(result, graph)})


def _estimate(result: VelaResult, graph: Graph) -> dict[str, Any]:
    producers = graph.producers()
    origins = {name: producers[value].origin for value, name in tensor_names(graph).items() if value in producers}
    layers = []
    for layer in result.layers:
        name = layer.name  # Vela adds suffixes to the names of tensors that it makes
        while name and name not in origins:
            name = name[:-1]
        where = {"node": origins[name].nodes[0], "module": origins[name].module} if name and origins[name].nodes else {}
        layers.append({"node": "", "module": "", **asdict(layer), **where})
    figures = ("cycles", "seconds", "macs", "sram_bytes", "flash_bytes", "system_config", "memory_mode")
    fast_scratch = result.raw.fast_scratch_bytes if result.raw else 0
    return {name: getattr(result, name) for name in figures} | {"fast_scratch_bytes": fast_scratch, "layers": layers}
