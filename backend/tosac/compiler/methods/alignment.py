"""Showing an NPU's compiler each shared layer at one size, in every method.

An Ethos-U reads its weights in blocks whose depth depends on the size of the layer's input, so a layer that sees 32
tokens in one method and 1 in another is encoded in two ways. The smaller input is padded, which costs next to nothing
while the NPU waits for the weights anyway. A larger one goes in several turns.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.expr import Expr, concat
from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph, Op, Shape, constant

_LEAST_WEIGHTS = 2048  # The commands for the padding take a tenth of that.
_ROWS_AT_A_TIME = 32
_MOST_ROWS = 128
Sizes = Mapping[Op, Shape]  # of each layer's input, without its channels


def aligned_forms(graphs: Mapping[str, Graph]) -> Iterator[dict[str, Graph]]:
    """Of quantized graphs, whose ports keep their identity. The last form pads nothing."""
    twins = defaultdict[Hashable, dict[Op, str]](dict)
    for name, graph in graphs.items():
        for op in graph.ops:
            if traits(op).has_weights and (weight := op.inputs[1]).type.size >= _LEAST_WEIGHTS:
                twins[weight.shape, hash(weight.data.tobytes()), op.inputs[0].dtype, *op.attrs.items()][op] = name
    shared = [list(ops) for ops in twins.values() if len(set(ops.values())) > 1]
    unlike, tried = [ops for ops in shared if len(set(map(_size, ops))) > 1], list[Sizes]()
    for most_rows in (_MOST_ROWS, _ROWS_AT_A_TIME, 0) if shared else ():
        sizes = {op: size for ops in unlike if most_rows and (size := _common_size(ops, most_rows)) for op in ops}
        if sizes not in tried:
            tried.append(sizes)
            yield {name: _at_sizes(graph, sizes) for name, graph in graphs.items()}


def _size(op: Op) -> Shape:
    shape = op.inputs[0].shape[:-1]
    return (math.prod(shape),) if op.kind == Kind.LINEAR else shape


def _common_size(ops: list[Op], most_rows: int) -> Shape | None:
    largest = tuple(map(max, zip(*map(_size, ops), strict=True)))
    if ops[0].kind == Kind.LINEAR:
        return (math.ceil(largest[0] / math.ceil(largest[0] / most_rows)),)
    pixels = max(math.prod(op.output.shape[:-1]) for op in ops)
    return largest if pixels <= most_rows else None


@as_pass
def _at_sizes(new: Rebuilder, op: Op, sizes: Sizes) -> Expr | None:
    if op not in sizes:
        return None
    x, weight, bias = new.operands(op)

    def apply(part: Expr, size: Shape) -> Expr:
        missing = {axis: (0, wanted - part.shape[axis]) for axis, wanted in enumerate(size)}
        padded = _with_rows(part, size[0]) if op.kind == Kind.LINEAR else part.pad(missing)
        return padded.op(op.kind, weight, bias, like=op.output.type, **op.attrs)

    if op.kind != Kind.LINEAR:  # The zeros stand where the layer's own padding would.
        return apply(x, sizes[op]).slice((0,) * x.rank, op.output.shape)
    rows, (step,) = x.reshape(-1, x.shape[-1]), sizes[op]
    turns = (rows.narrow(0, start, min(step, rows.shape[0] - start)) for start in range(0, rows.shape[0], step))
    return concat([apply(turn, (step,)).narrow(0, 0, turn.shape[0]) for turn in turns], 0).reshape(*op.output.shape)


def _with_rows(x: Expr, count: int) -> Expr:
    """Any values will do for the new ones. Vela would store zeros in flash, whereas a broadcast is nearly free."""
    rows, channels = x.shape
    if rows == count:
        return x
    copies = math.ceil(count / rows)
    lowest = constant(np.full((copies, 1), x.dtype.limits[0]), x.dtype, x.type.quant)
    spread = x.reshape(1, -1).op(Kind.MAXIMUM, Expr(x.builder, lowest))
    return spread.reshape(-1, channels).narrow(0, 0, count)
