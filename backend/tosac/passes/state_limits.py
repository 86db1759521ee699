"""Clamping a state as it leaves the graph."""

from collections.abc import Mapping

from tosac.ir.builder import Rebuilder
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Graph


def with_clamped_outputs(graph: Graph, limits: Mapping[int, float]) -> Graph:
    """`limits` are by position. A result of the CPU is left alone, since its clamp might be a partition of its own."""
    new = Rebuilder(graph)
    for op in graph.ops:
        new.append(op)
    outputs = list(graph.outputs)
    for position, limit in limits.items():
        maker = new.makers.get(outputs[position])
        if maker and maker.kind != Kind.HOST:
            new.origin = maker.origin
            outputs[position] = new[outputs[position]].clamp(-limit, limit).value
    return new.graph(graph.inputs, outputs)
