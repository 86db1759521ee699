"""TFLite's float arithmetic saturates: where PyTorch gives an infinity, it gives the largest float.

The infinity is put back where a model can tell: on the way to a test for one, and from a stored one to an output.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from tosac.ir.builder import Rebuilder
from tosac.ir.expr import Expr, binary
from tosac.ir.primitives import Kind, only_copies, traits
from tosac_schemas.graph import DType, Graph, Op, Value

_LARGEST = float(np.finfo(np.float32).max)
_ARITHMETIC = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.RECIPROCAL)
_LAYERS = (Kind.LINEAR, Kind.CONV, Kind.AVG_POOL, Kind.MAX_POOL)
_OTHERS = (Kind.ABS, Kind.NEG, Kind.LOG, Kind.SQRT, Kind.SUM, Kind.MEAN)


def with_infinities(graph: Graph) -> Graph:
    tests = [op for op in graph.ops if op.kind in (Kind.EQ, Kind.GT, Kind.GE) and _stores_infinity(op)]
    tested = _sources(graph, (value for op in tests for value in op.inputs))
    needed = tested | (_sources(graph, graph.outputs) & _after_stored_infinities(graph))
    new = Rebuilder(graph)

    def rule(op: Op) -> Expr | None:
        if op.kind not in (*_ARITHMETIC, *_LAYERS) or op.output not in needed or op.output.dtype is not DType.FP32:
            return None
        operands = new.operands(op)
        result = new.emit(op.kind, *operands, **op.attrs)
        is_infinite = result.op(Kind.ABS).eq(_LARGEST)
        if traits(op).elementwise:  # A mask of finfo.min is that number by right.
            largest = functools.reduce(functools.partial(binary, Kind.MAXIMUM), (x.op(Kind.ABS) for x in operands))
            is_infinite = is_infinite & ~largest.eq(_LARGEST)
        return is_infinite.where((result > 0).where(math.inf, -math.inf), result)

    return new.run(rule)


def _passes_infinities(op: Op) -> bool:
    return only_copies(op) or op.kind in (*_ARITHMETIC, *_OTHERS)


def _stores_infinity(op: Op) -> bool:
    constants = (value for value in op.inputs if value.is_constant and value.dtype.is_float)
    return math.isinf(op.attrs.get("value", 0)) or any(np.isinf(value.data).any() for value in constants)


def _sources(graph: Graph, ends: Iterable[Value]) -> set[Value]:
    found = set(ends)
    for op in reversed(graph.ops):
        if _passes_infinities(op) and op.output in found:
            found.update(op.inputs)
    return found


def _after_stored_infinities(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for op in graph.ops:
        if _passes_infinities(op) and (_stores_infinity(op) or not found.isdisjoint(op.inputs)):
            found.add(op.output)
    return found
