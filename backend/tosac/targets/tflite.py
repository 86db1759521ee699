"""LiteRT and TFLite Micro, on a CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tosac.ir.kinds import Kind
from tosac.ir.lowering import Limits
from tosac.quantize.rules import QuantRules
from tosac.runtime import litert
from tosac.targets.base import Built, Lowered, Target
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.kernels import FIXED_OUTPUTS
from tosac.tflite.lowering import lower_graph
from tosac_schemas.graph import DType, Graph
from tosac_serializer.tflite import write_tflite

if TYPE_CHECKING:
    from tosac.compiler.options import Options

_MID_KINDS = {"LOGISTIC": Kind.SIGMOID, "SOFTMAX": Kind.SOFTMAX, "TANH": Kind.TANH}


class TfliteTarget(Target):
    name = "tflite"
    computes_floats = True
    activation_types: tuple[DType, ...] = (DType.INT8, DType.INT16)
    weight_types = (DType.INT8,)
    rules = QuantRules(
        fixed_outputs={(_MID_KINDS[kind], dtype): grid for (kind, dtype), grid in FIXED_OUTPUTS.items()},
        one_width=True,
    )
    has_tables = False
    micro = False
    limits: Limits | None = None

    def lower(self, graph: Graph) -> Lowered:
        return Lowered(*lower_graph(graph, TfliteBuilder(self.micro, self.limits)))

    def build(self, graph: Graph, options: Options) -> Built:
        return Built({"tflite": write_tflite(graph)})


class MicroTarget(TfliteTarget):
    name = "tflite-micro"
    computes_floats = False
    micro = True

    def build(self, graph: Graph, options: Options) -> Built:
        files = super().build(graph, options).files
        if not options.npu_compiler or not litert.is_installed("micro"):
            return Built(files)
        return Built(files, {"arena_bytes": litert.Interpreter(files["tflite"], "micro", graph).arena_bytes()})
