"""How large an integer tensor's values can be."""

import math
from collections.abc import Mapping

import numpy as np

from tosac.ir.primitives import Kind, Role, traits
from tosac_schemas.graph import DType, Op, Value


def greatest(producers: Mapping[Value, Op], value: Value, depth: int = 8) -> float:
    """A bound on their size. A call may state one for each of its results, in the attribute `greatest`."""
    maker = producers.get(value)
    if value.is_constant:
        return float(np.abs(value.data.astype(np.float64)).max())
    if value.dtype.bits <= 16 and not value.dtype.is_float:
        return 1 if value.dtype is DType.BOOL else 1 << value.dtype.bits
    if maker is None or value.dtype.is_float or not depth:
        return math.inf
    if maker.kind == Kind.HOST:
        return float(dict(zip(maker.outputs, maker.attrs.get("greatest", ()), strict=False)).get(value, math.inf))
    if maker.kind in (Kind.ARGMAX, Kind.ARGSORT, Kind.NMS):
        return maker.inputs[0].type.size
    copies = traits(maker).role is Role.COPIES and not maker.attrs.get("value")
    if copies or maker.kind in (Kind.ADD, Kind.SUB, Kind.CAST, Kind.SUM):
        terms = maker.inputs[0].type.size // value.type.size if maker.kind == Kind.SUM else 1
        return terms * sum(greatest(producers, each, depth - 1) for each in maker.inputs)
    return math.inf
