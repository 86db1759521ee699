"""Numbers that a model compares a tensor with, such as -1 for a missing reading. Its grid must hold them exactly."""

import math

import numpy as np

from tosac.ir.evaluate import is_scalar
from tosac.ir.grids import Range, grid_for
from tosac.ir.primitives import Kind
from tosac_schemas.graph import DType, Op, Quant

_TABLE_STEP = {DType.INT8: 1, DType.INT16: 128}  # the levels between a table's entries


def markers_of(reader: Op) -> list[float]:
    """Those that it compares its one tensor with. Zero is on every grid."""
    body = reader.attrs["body"] if reader.kind == Kind.MAP else None
    tests = [op for op in body.ops if body.inputs[0] in op.inputs] if body else [reader]
    numbers = (value.data.item() for op in tests if op.kind == Kind.EQ for value in op.inputs if is_scalar(value))
    return [number for number in numbers if number and math.isfinite(number)]


def grid_with_marker(covered: Range, marker: float, dtype: DType, symmetric: bool) -> Quant:
    """The finest grid on which a level stands for exactly `marker`, in float32."""
    plain, spacing = grid_for(covered, dtype, symmetric), _TABLE_STEP[dtype]
    assert isinstance(plain.scale, float)
    is_near = covered.low - covered.span / 8 <= marker <= covered.high + covered.span / 8
    if not is_near:
        return plain
    wider = grid_for(covered | Range(marker, marker), dtype, symmetric)
    assert isinstance(wider.scale, float)
    for steps in range(int(abs(marker) / wider.scale / spacing) * spacing, 0, -spacing):
        scale = np.float32(abs(marker) / steps)
        if np.float32(steps) * scale == np.float32(abs(marker)):
            return Quant(float(scale), wider.zero_point)
    return plain
