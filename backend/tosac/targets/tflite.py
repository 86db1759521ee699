"""LiteRT and TFLite Micro, on a CPU."""

from collections.abc import Mapping

from tosac.ir.primitives import Kind
from tosac.quantize.rules import QuantRules
from tosac.runtime import litert
from tosac.runtime.executor import Runner
from tosac.targets.base import Built, CGlue, Dialect, Footprint, Lowered, Target
from tosac.targets.micro_glue import micro_glue
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.kernels import FIXED_OUTPUTS
from tosac.tflite.lowering import lower_graph
from tosac_schemas.graph import DType, Graph, Op
from tosac_schemas.manifest import Partition
from tosac_serializer.tflite import read_tflite, write_tflite

_MID_KINDS = {"LOGISTIC": Kind.SIGMOID, "SOFTMAX": Kind.SOFTMAX, "TANH": Kind.TANH}


class TfliteTarget(Target):
    dialect, device = Dialect("tflite", read_tflite, write_tflite), "TFLite"
    computes_floats = True
    activation_types: tuple[DType, ...] = (DType.INT8, DType.INT16)
    weight_types = (DType.INT8,)
    rules = QuantRules({(_MID_KINDS[op], dtype): grid for (op, dtype), grid in FIXED_OUTPUTS.items()}, one_width=True)
    has_tables = False
    micro = False

    def lower(self, graph: Graph) -> Lowered:
        return Lowered(*lower_graph(graph, TfliteBuilder(self.micro, self.limits)))

    @classmethod
    def runner(cls, partition: Partition, files: Mapping[str, bytes], runtime: str) -> Runner:
        if cls.micro:
            return litert.Interpreter(files["tflite"], "micro")
        return litert.Interpreter(files["tflite"], "litert-reference" if runtime == "reference" else "litert")

    @classmethod
    def c_glue(cls, name: str, partition: Partition, files: Mapping[str, bytes]) -> CGlue:
        return CGlue({"tflite": files["tflite"]})


class MicroTarget(TfliteTarget):
    computes_floats = False
    micro = True

    def build(self, graph: Graph, sram_budget: int | None) -> Built:
        data, can_measure = write_tflite(graph), self.settings.npu_compiler and litert.is_installed("micro")
        arena = litert.Interpreter(data, "micro", graph).arena_bytes() if can_measure else None
        footprint = None if arena is None else Footprint(arena, len(data), _peak_layer(graph))
        return Built({"tflite": data}, {"arena_bytes": arena}, footprint)

    @classmethod
    def c_glue(cls, name: str, partition: Partition, files: Mapping[str, bytes]) -> CGlue:
        arena = f"#define {name.upper()}_ARENA_BYTES {partition.arena_bytes}"
        defines = [f"{arena} /* measured on a PC, with reference kernels */"] if partition.arena_bytes else []
        return CGlue({"tflite": files["tflite"]}, defines, files={"_micro.h": micro_glue(name, [*partition.operators])})


def _peak_layer(graph: Graph) -> str:
    """TFLite Micro reports only a total."""

    def working_set(op: Op) -> int:
        return sum(value.type.nbytes for value in {*op.inputs, *op.outputs} if not value.is_constant)

    op = max(graph.ops, key=working_set, default=None)
    return f"{op.origin.module or op.origin.node or 'the ports'} ({op.kind})" if op else ""
