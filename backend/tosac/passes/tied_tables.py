"""An output layer whose weights are an embedding's table.

A layer's weights are stored in the NPU's own code, which a lookup cannot read. As an operand of a matrix product, the
table serves both.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.expr import Expr
from tosac.ir.model import Model
from tosac.ir.primitives import Kind
from tosac_schemas.graph import Op


class TiedLayer(NamedTuple):
    lookup: Op
    layer: Op


def tied_layers(model: Model) -> Iterator[TiedLayer]:
    ops = [op for node in model.nodes.values() for op in node.body.ops]
    tables = [op for op in ops if op.kind == Kind.GATHER and op.inputs[0].is_constant and op.inputs[0].shape[0] == 1]
    for layer in (op for op in ops if op.kind == Kind.LINEAR and op.inputs[1].is_constant):
        if twin := next((op for op in tables if np.array_equal(op.inputs[0].data[0], layer.inputs[1].data)), None):
            yield TiedLayer(twin, layer)


@as_pass
def layers_as_products(new: Rebuilder, op: Op, nodes: Collection[str]) -> Expr | None:
    """Before anything is folded into the weights."""
    if op.kind != Kind.LINEAR or op.origin.node not in nodes:
        return None
    x, table, bias = new.operands(op)
    columns = x.reshape(1, -1, x.shape[-1]).permute(0, 2, 1)
    product = table.reshape(1, *table.shape).op(Kind.MATMUL, columns).permute(0, 2, 1).reshape(*op.output.shape)
    return product + bias if bias.data.any() else product
