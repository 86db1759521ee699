"""Checking indices with builtins, so that a split model's file fails on a bad one whatever calls it."""

from tosac.ir.primitives import Kind
from tosac.tflite.builder import TfliteBuilder
from tosac.tflite.lowering import lowers
from tosac.tflite.plain import as_int32, binary
from tosac_schemas.graph import DType, Op, TensorType, Value, constant


@lowers(Kind.IN_RANGE, quantized=False)
def _in_range(b: TfliteBuilder, op: Op, x: Value) -> Value:
    """TFLite Micro's GATHER trusts its indices, and GATHER_ND does not. So a value out of range looks up row 1 of 1."""
    column = b.reshape(x, (x.type.size, 1))
    clamped = binary(b, "MINIMUM", binary(b, "MAXIMUM", column, op.attrs["low"]), op.attrs["high"])
    is_outside = b.elementwise("NOT_EQUAL", TensorType(column.shape, DType.BOOL), column, clamped)
    one_row = constant([[0]], DType.INT8)
    zeros = b.emit("GATHER_ND", TensorType(column.shape, DType.INT8), one_row, as_int32(b, is_outside))
    # The sum keeps the check from being pruned, and ahead of whatever uses the indices.
    return b.reshape(binary(b, "ADD", clamped, as_int32(b, zeros)), x.shape)
