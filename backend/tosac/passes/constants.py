"""Tidying the constants that other passes leave: copies of one weight, and constants where a tensor was."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch

from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph, Op, Value


def share_weights(graph: Graph) -> Graph:
    """Layers with equal weights read one constant, as do the readers of equal tables."""
    known: defaultdict[Hashable, list[Value]] = defaultdict(list)

    def sharing(op: Op) -> Op:
        index = 1 if traits(op).has_weights else 0 if op.kind in (Kind.GATHER, Kind.MATMUL) else None
        if index is None or not (weight := op.inputs[index]).is_constant:
            return op
        alike = known[weight.type, weight.data.flat[:16].tobytes()]  # which spares most of them a whole comparison
        if twin := next((other for other in alike if np.array_equal(other.data, weight.data)), None):
            return replace(op, inputs=(*op.inputs[:index], twin, *op.inputs[index + 1 :]))
        alike.append(weight)
        return op

    return replace(graph, ops=tuple(map(sharing, graph.ops)))


def bind_host_constants(graph: Graph) -> Graph:
    """A CPU operator reads only what is computed at run time, so its call takes an operand that was folded."""

    def bound(op: Op) -> Op:
        if op.kind != Kind.HOST or not any(value.is_constant for value in op.inputs):
            return op
        constants = {index: torch.tensor(value.data) for index, value in enumerate(op.inputs) if value.is_constant}
        computed = tuple(value for value in op.inputs if not value.is_constant)
        return replace(op, inputs=computed, attrs={**op.attrs, "call": op.attrs["call"].with_constants(constants)})

    return replace(graph, ops=tuple(map(bound, graph.ops)))
