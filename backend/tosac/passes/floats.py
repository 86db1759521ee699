"""Passes for targets that compute in float."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.compose import rounded
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind, grid_of
from tosac_schemas.graph import DType, Graph, Op, TensorType, Value


def in_float32(graph: Graph, kept: Collection[DType]) -> Graph:
    """With float32 for every other kind of float than those `kept`, at the ports too."""
    renewed: dict[Value, Value] = {}

    def widened(value: Value) -> Value:
        if value not in renewed and value.dtype.is_float and value.dtype not in kept:
            data = value.data if value.is_constant else None
            renewed[value] = Value(TensorType(value.shape, DType.FP32), value.name, data)
        return renewed.get(value, value)

    inputs, ops = tuple(map(widened, graph.inputs)), list[Op]()
    for op in graph.ops:
        operands, results = (tuple(map(widened, side)) for side in (op.inputs, op.outputs))
        if op.kind == Kind.CAST and operands[0].dtype is results[0].dtype:
            renewed[op.output] = operands[0]
        else:
            attrs = {**op.attrs, "dtype": results[0].dtype} if "dtype" in op.attrs else op.attrs
            ops.append(replace(op, inputs=operands, outputs=results, attrs=attrs))
    return Graph(inputs, tuple(ops), tuple(map(widened, graph.outputs)))


@as_pass
def round_in_float(new: Rebuilder, op: Op) -> Expr | None:
    """To the program's own grids, as fake quantization does."""
    if op.kind != Kind.REQUANTIZE:
        return None
    (storage, quant), scale = grid_of(op), np.float32(op.attrs["quant"].scale)
    low, high = (limit - quant.zero_point for limit in storage.limits)
    steps = (new[op.inputs[0]].in_float32() * float(1 / scale)).clamp(low, high)
    return (rounded(steps) * float(scale)).cast(op.output.dtype)
