"""A TOSA profile, with no device behind it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tosac.ir.lowering import Limits
from tosac.targets.base import Built, Lowered, Target
from tosac.tosa.builder import TosaBuilder
from tosac.tosa.lowering import lower_graph
from tosac_schemas.graph import DType, Graph
from tosac_schemas.specification import TosaSpecification
from tosac_serializer.tosa import write_tosa

if TYPE_CHECKING:
    from tosac.compiler.options import Options


class TosaTarget(Target):
    limits: Limits | None = None

    def __init__(self, specification: str) -> None:
        self.spec = spec = TosaSpecification.create_from_string(specification)
        self.name = str(spec).lower()
        self.computes_floats = spec.support_float()
        if spec.support_integer():
            self.activation_types = (DType.INT8, *[DType.INT16] * spec.support_extension("int16"))
            self.weight_types = (DType.INT8, *[DType.INT4] * spec.support_extension("int4"))

    def lower(self, graph: Graph) -> Lowered:
        return Lowered(*lower_graph(graph, TosaBuilder(self.spec, self.limits)))

    def build(self, graph: Graph, options: Options) -> Built:
        files = {"tosa": write_tosa(graph)}
        if "mlir" in options.formats:
            from tosac_serializer.mlir import write_mlir

            files["mlir"] = write_mlir(graph).encode()
        return Built(files)
