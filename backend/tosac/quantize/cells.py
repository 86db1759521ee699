"""Recurrent cells: states that are read through a function with flat ends, such as an LSTM's tanh."""

import math

from tosac.ir.grids import Range
from tosac.ir.primitives import Kind
from tosac.quantize.ranges import where_it_matters
from tosac_schemas.graph import DType, Graph, Value

_LEAST_NARROWING = 4  # A clamp that saves under two bits is not worth a change to the model.
_LIMITS_TRIED = 3


def limits_to_try(graph: Graph, leaving: Value, peak: float) -> list[float]:
    """Powers of two, the least first, beyond which such a function is flat. `peak` is the state's greatest size."""
    readers = graph.readers()
    reaches = []
    for value in _copies_of(graph, leaving):
        for op in readers[value]:
            if op and op.kind not in (Kind.HOST, Kind.CLAMP) and op.output.dtype.is_float:
                read = where_it_matters(op, Range(-peak, peak), math.inf, DType.INT8)
                # The range is sampled, so a second look at what is left finds the ends of a narrow function.
                read = where_it_matters(op, read, math.inf, DType.INT8)
                reaches.append(max(-read.low, read.high))
    reach = min(reaches, default=peak)
    if reach <= 0:
        return []
    least = 2.0 ** math.ceil(math.log2(reach))
    limits = (least * 2**doublings for doublings in range(_LIMITS_TRIED))
    return [limit for limit in limits if limit * _LEAST_NARROWING <= peak]


def _copies_of(graph: Graph, leaving: Value) -> set[Value]:
    """The tensors that it is joined from, and their views."""
    found = {leaving}
    for op in reversed(graph.ops):
        if op.kind in (Kind.VIEW, Kind.CONCAT) and op.output in found:
            found.update(op.inputs)
    for op in graph.ops:
        if op.kind == Kind.VIEW and op.inputs[0] in found:
            found.add(op.output)
    return found
