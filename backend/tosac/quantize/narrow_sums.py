"""Sums and means that cannot keep their operand's scale, because a clamp then keeps only a few of its steps."""

from collections.abc import Collection, Mapping

from tosac.ir.primitives import Kind, only_copies
from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Graph, Op, Value

_NARROWING = 16


def narrowly_clamped(graph: Graph, kinds: Collection[str], statistics: Mapping[Value, Statistics]) -> frozenset[Op]:
    """Among the operators of those kinds."""
    sources: dict[Value, Op] = {}
    clamped: set[Value] = set()
    found = set()
    for op in graph.ops:
        if op.kind in kinds and op.inputs[0] in statistics:
            sources[op.output] = op
        elif only_copies(op) and len(op.inputs) == 1 and op.inputs[0] in sources:
            source = sources[op.output] = sources[op.inputs[0]]
            if op.kind == Kind.CLAMP or op.inputs[0] in clamped:
                clamped.add(op.output)
            if op.output in clamped and op.output in statistics:
                kept = _span(statistics[op.output])
                if 0 < kept * _NARROWING < _span(statistics[source.inputs[0]]):
                    found.add(source)
    return frozenset(found)


def _span(seen: Statistics) -> float:
    return float(seen.peaks.max(1).clip(0).sum())
