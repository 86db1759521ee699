"""Showing an NPU's compiler each shared layer at one size, in every method.

An Ethos-U reads its weights in blocks whose depth depends on the size of the layer's input, so a layer that sees 32
tokens in one method and 1 in another is encoded in two ways. The smaller input is padded, which costs next to nothing
while the NPU waits for the weights anyway. A larger one goes in several turns.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph, Op, Shape, constant

_LEAST_WEIGHTS = 2048  # The commands for the padding take a tenth of that.
Sizes = Mapping[Op, Shape]  # of each layer's input, without its channels


def shared_layers(graphs: Mapping[str, Graph]) -> list[list[Op]]:
    """Groups of layers that have equal weights, and lie in more than one of these quantized graphs."""
    twins = defaultdict[Hashable, dict[Op, str]](dict)
    for method, graph in graphs.items():
        for op in graph.ops:
            if traits(op).has_weights and op.inputs[1].type.size >= _LEAST_WEIGHTS:
                x, weight, _ = op.inputs
                twins[weight.shape, hash(weight.data.tobytes()), x.dtype, *op.attrs.items()][op] = method
    return [list(methods) for methods in twins.values() if len(set(methods.values())) > 1]


def common_sizes(graphs: Mapping[str, Graph], most_rows: int) -> Sizes:
    sizes: dict[Op, Shape] = {}
    if not most_rows:
        return sizes
    for ops in shared_layers(graphs):
        are_unlike = len(set(map(_size, ops))) > 1
        if are_unlike and (size := _common_size(ops, most_rows)):
            sizes |= dict.fromkeys(ops, size)
    return sizes


def _size(op: Op) -> Shape:
    shape = op.inputs[0].shape[:-1]
    return (math.prod(shape),) if op.kind == Kind.LINEAR else shape


def _common_size(ops: list[Op], most_rows: int) -> Shape | None:
    largest = tuple(map(max, zip(*map(_size, ops), strict=True)))
    if ops[0].kind == Kind.LINEAR:
        turns = math.ceil(largest[0] / most_rows)
        return (math.ceil(largest[0] / turns),)
    pixels = max(math.prod(op.output.shape[:-1]) for op in ops)
    return largest if pixels <= most_rows else None


@as_pass
def at_sizes(new: Rebuilder, op: Op, sizes: Sizes) -> Expr | None:
    """The graph's ports keep their identity."""
    if op not in sizes:
        return None
    x, weight, bias = new.operands(op)

    def apply(padded: Expr) -> Expr:
        return padded.op(op.kind, weight, bias, like=op.output.type, **op.attrs)

    if op.kind != Kind.LINEAR:  # The zeros stand where the layer's own padding would.
        missing = {axis: (0, wanted - x.shape[axis]) for axis, wanted in enumerate(sizes[op])}
        return apply(x.pad(missing)).slice((0,) * x.rank, op.output.shape)
    (step,) = sizes[op]
    rows = x.reshape(-1, x.shape[-1])
    results = []
    for start in range(0, rows.shape[0], step):
        count = min(step, rows.shape[0] - start)
        turn = _with_rows(rows.narrow(0, start, count), step)
        results.append(apply(turn).narrow(0, 0, count))
    return concat(results, 0).reshape(*op.output.shape)


def _with_rows(x: Expr, count: int) -> Expr:
    """Any values will do for the new ones. Vela would store zeros in flash, whereas a broadcast is nearly free."""
    rows, channels = x.shape
    if rows == count:
        return x
    copies = math.ceil(count / rows)
    lowest = constant(np.full((copies, 1), x.dtype.limits[0]), x.dtype, x.type.quant)
    spread = x.reshape(1, -1).op(Kind.MAXIMUM, Expr(x.builder, lowest))
    return spread.reshape(-1, channels).narrow(0, 0, count)
