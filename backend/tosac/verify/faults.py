"""Finding a compiler's faults: a tensor of the emitted file that its layer's float meaning does not explain.

Each layer is given the operands that it really had, so neither quantization loss nor an earlier fault is held
against it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from tosac.ir.evaluate import scalar_function
from tosac.quantize.grids import scale_of
from tosac.runtime.reference import run_reference
from tosac.verify.blueprint import Emitted
from tosac.verify.loss import clipped, meaning, reals, rounded
from tosac.verify.noise import Noise
from tosac_schemas.graph import Array, DType, Op
from tosac_serializer.tosa import read_tosa, write_tosa

_ROUNDING_STEPS = 1.5
_APPROXIMATED = ("softmax", "attend", "normalize", "resize")  # integers compute these by tables or coarse fractions


def _least_db(op: Op) -> float:
    """How far under the signal the error must stay, once rounding is taken off it."""
    types = [value.type for value in (*op.inputs, op.output)]
    if any(type.dtype in (DType.FP16, DType.BF16) for type in types):
        return 25.0
    is_interpolated = op.output.dtype is DType.INT16 and op.kind != "requantize" and scalar_function(op)
    is_decision = not op.output.type.quant and not op.output.dtype.is_float  # which a tie can turn either way
    if any(type.quant for type in types) and (op.kind in _APPROXIMATED or is_interpolated or is_decision):
        return 18.0
    return 50.0


class Audit:
    """Of one partition. `files` holds its files by kind."""

    def __init__(self, emitted: Emitted, files: Mapping[str, bytes]) -> None:
        self._emitted, self._files = emitted, files
        self._unexplained: defaultdict[Op, Noise] = defaultdict(Noise)

    @torch.no_grad()
    def add(self, arrays: Sequence[Array]) -> None:
        graph, makers = self._emitted
        wanted = sorted(set(makers.values()))
        if "tosa" in self._files:
            traced = _trace_tosa(self._files["tosa"], arrays, wanted)
        else:
            traced = _trace_tflite(self._files["tflite"], arrays, wanted)
        held = dict(zip(wanted, traced, strict=True))
        tensors = {value: reals(array, value.type) for value, array in zip(graph.inputs, arrays, strict=True)}
        for op in graph.ops:
            type = op.output.type
            expected = clipped(meaning(op, tensors)[0], type)
            if op.output not in makers:  # the file has fused it into its reader, which answers for both
                tensors[op.output] = rounded(expected, type)
                continue
            array = held[makers[op.output]].reshape(type.shape)
            actual = tensors[op.output] = reals(array.view(np.uint8) if type.dtype is DType.UINT8 else array, type)
            if type.quant:
                slack = _ROUNDING_STEPS * scale_of(type)
                actual = actual - (actual - expected).clamp(-slack, slack)
            self._unexplained[op].add(expected, actual)

    def faults(self) -> list[tuple[Op, float]]:
        return [(op, noise.db) for op, noise in self._unexplained.items() if noise.db < _least_db(op)]


def _trace_tosa(data: bytes, arrays: Sequence[Array], makers: Sequence[int]) -> list[Array]:
    """The reference model shows only outputs, so it runs a copy of the file in which these tensors are outputs."""
    graph = read_tosa(data)
    opened = replace(graph, outputs=tuple(graph.ops[index].outputs[0] for index in makers))
    signless = [array.view(np.int8) if array.dtype == np.uint8 else array for array in arrays]
    return run_reference(write_tosa(opened), signless) if makers else []


def _trace_tflite(data: bytes, arrays: Sequence[Array], makers: Sequence[int]) -> list[Array]:
    from ai_edge_litert import interpreter, schema_py_generated

    runtime = interpreter.Interpreter(
        model_content=data,
        experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    runtime.allocate_tensors()
    for port, array in zip(runtime.get_input_details(), arrays, strict=True):
        runtime.set_tensor(port["index"], array.reshape(port["shape"]))
    runtime.invoke()
    graph = schema_py_generated.Model.GetRootAs(data).Subgraphs(0)
    return [np.asarray(runtime.get_tensor(graph.Operators(index).Outputs(0))) for index in makers]
