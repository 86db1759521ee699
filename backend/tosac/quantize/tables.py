"""Embedding tables in four bits. An NPU does not compress what it looks up, so two codes are packed in each byte."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tosac.ir.grids import to_reals
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Array, DType, Graph, Op, Quant, Value, constant

_LEAST_BYTES = 4096
_ROUNDS = 30


def is_packable(op: Op) -> bool:
    table = op.inputs[0]
    is_large = op.kind == Kind.GATHER and table.is_constant and table.type.size >= _LEAST_BYTES
    return is_large and table.dtype is DType.INT8 and table.type.quant is not None and table.shape[2] % 2 == 0


def with_packed_tables(graph: Graph) -> Graph:
    """Of a quantized graph. Every tensor but the tables keeps its identity."""
    return replace(graph, ops=tuple(each for op in graph.ops for each in (_packed(op) if is_packable(op) else [op])))


def _packed(op: Op) -> Iterator[Op]:
    (table, indices), half = op.inputs, op.output.shape[2] // 2
    levels = _sixteen_levels(table.data)
    nearest = abs(np.arange(-128, 128)[:, None] - levels).argmin(1).astype(np.int16)
    codes = nearest[table.data.astype(np.int16) + 128]
    packed = constant(codes[..., :half] * 16 + codes[..., half:] - 128, DType.INT8, Quant(1.0))
    halved = op.output.type.with_shape((*op.output.shape[:2], half))
    rows, parts = Value(replace(halved, quant=Quant(1.0))), (Value(halved), Value(halved))
    yield replace(op, inputs=(packed, indices), outputs=(rows,))
    for part, unit in zip(parts, (16, 1), strict=True):
        decode = functools.partial(_decoded, torch.from_numpy(to_reals(levels, table.type)).float(), unit)
        yield Op(Kind.FUNCTION, (rows,), (part,), {"name": f"code times {unit}", "call": decode}, op.origin)
    yield Op(Kind.CONCAT, parts, op.outputs, {"axis": 2}, op.origin)


def _decoded(reals: Tensor, unit: int, packed: Tensor) -> Tensor:
    return reals[(packed.round().long() + 128) // unit % 16]


def _sixteen_levels(table: Array) -> Array:
    """By Lloyd's algorithm, from the spacing that is best for many levels."""
    stored, counts = np.arange(-128, 128), np.bincount(table.astype(np.int16).ravel() + 128, minlength=256)
    density = np.cumsum(np.cbrt(counts))
    levels = np.interp((np.arange(16) + 0.5) / 16 * density[-1], density, stored)
    for _ in range(_ROUNDS):
        nearest = abs(stored[:, None] - levels).argmin(1)
        members = np.bincount(nearest, counts, 16)
        levels = np.where(members > 0, np.bincount(nearest, counts * stored, 16) / np.maximum(members, 1), levels)
    return np.rint(levels).astype(np.int64)
