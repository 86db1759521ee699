"""The layers whose exact zeros can reach an output, as those of padding, silence or a ReLU that stays off do.

Zero is exact on every scale, so a zero stays one unless a layer that has no bias is given one.
"""

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph, Op, Value

_PROBES = np.array([-1e4, -1.0, 1.0, 1e4])


def passing_zeros_out(graph: Graph) -> set[Value]:
    """The tensors that may hold zeros of which an output's zeros are made."""
    may_be_zero = {value for value in graph.inputs if value.dtype.is_float}
    for op in graph.ops:
        if _may_give_zeros(op, may_be_zero):
            may_be_zero.update(op.outputs)
    found = may_be_zero.intersection(graph.outputs)
    for op in reversed(graph.ops):
        if not found.isdisjoint(op.outputs):
            found.update(may_be_zero.intersection(op.inputs))
    return found


def _may_give_zeros(op: Op, may_be_zero: set[Value]) -> bool:
    def holds_zeros(value: Value) -> bool:
        if not value.is_constant:
            return value in may_be_zero
        rows = value.data.reshape(-1, value.shape[-1]) if op.kind == Kind.GATHER else value.data.reshape(-1, 1)
        return not rows.any(1).all()

    reals = [value for value in op.inputs if value.dtype.is_float]
    if op.kind == Kind.HOST or not reals:
        return True
    if traits(op).has_weights:
        x, _, bias = op.inputs
        return holds_zeros(bias) and (holds_zeros(x) or any(op.attrs.get("pad", ())))
    function = scalar_function(op)
    if function and len(reals) == len(op.inputs):
        keeps_zero = not may_be_zero.isdisjoint(reals) and not function(np.zeros(1)).any()
        return keeps_zero or not function(_PROBES).all()
    if traits(op).is_sum:
        return all(map(holds_zeros, reals))
    if op.kind == Kind.PAD and op.attrs["value"] == 0:
        return True
    return any(map(holds_zeros, reals))
