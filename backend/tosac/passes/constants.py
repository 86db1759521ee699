"""Giving equal weights one identity again, after the passes that worked on each layer's own copy."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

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
