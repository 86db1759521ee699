"""Making a split model's file fail where NaN would be quantized. TFLite's QUANTIZE turns it into some number."""

import numpy as np

from tosac.ir.primitives import Kind, only_copies
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.plain import as_int32
from tosac_schemas.graph import DType, Graph, Op, TensorType, Value

_MAKE_NAN = (Kind.DIV, Kind.LOG, Kind.SQRT, Kind.RSQRT, Kind.POW, Kind.FUNCTION, Kind.MAP, Kind.HOST)
_MAKE_INFINITY = (Kind.EXP, Kind.RECIPROCAL)


def may_hold_nan(graph: Graph) -> set[Value]:
    """The float inputs, the results of functions that are undefined somewhere, and what is computed from either."""
    found = {value for value in graph.inputs if value.dtype.is_float}
    infinite: set[Value] = set()
    for value in graph.constants():
        if value.dtype.is_float and np.isnan(value.data).any():
            found.add(value)
        elif value.dtype.is_float and np.isinf(value.data).any():
            infinite.add(value)
    for op in graph.ops:
        reals = [value for value in op.outputs if value.dtype.is_float]
        reads_infinity = not infinite.isdisjoint(op.inputs)
        if op.kind in _MAKE_NAN or not found.isdisjoint(op.inputs) or (reads_infinity and not only_copies(op)):
            found.update(reals)
        elif reads_infinity or _makes_infinity(op):
            infinite.update(reals)
    return found


def _makes_infinity(op: Op) -> bool:
    return op.kind in _MAKE_INFINITY or (op.kind == Kind.PAD and bool(np.isinf(op.attrs["value"])))


def failing_on_nan(b: TfliteBuilder, x: Value) -> Value:
    """`x` as the only row of a table. With NaN in it, GATHER_ND looks up row 1, and fails."""
    row = b.reshape(x, (1, x.type.size))
    sizes = b.emit("ABS", row.type, row)  # Infinities of both signs would add up to NaN.
    total = b.emit("SUM", row.type.with_shape((1, 1)), sizes, b.ints([1]), keep_dims=True)
    is_nan = b.emit("NOT_EQUAL", TensorType((1, 1), DType.BOOL), total, total)
    return b.reshape(b.emit("GATHER_ND", row.type, row, as_int32(b, is_nan)), x.shape)
