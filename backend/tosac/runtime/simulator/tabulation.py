"""Replaces runs of elementwise operators on one or two int8 tensors with a table of all their results.

The operators' own kernels fill the table, so it cannot disagree with them.
"""

from typing import NamedTuple

import numpy as np

from tosac.runtime.simulator.kernels import KernelFunction, find_kernel, is_overridden, register_kernel
from tosac.runtime.simulator.numerics import Unpredictable
from tosac_schemas.graph import Array, DType, Graph, Op, Value

_LOOKUP = "tosac.LOOKUP"
_MOST_TABLES = 128  # each of 64 KiB at most
_ELEMENTWISE = frozenset(
    {"ABS", "ADD", "ARITHMETIC_RIGHT_SHIFT", "CLAMP", "MAXIMUM", "MINIMUM", "MUL", "NEGATE", "RESCALE", "SUB", "TABLE"}
)


class _Formula(NamedTuple):
    sources: tuple[Value, ...]  # int8 tensors
    ops: tuple[Op, ...]  # which compute the result from them and from scalars, in order


@register_kernel(_LOOKUP)
def lookup(op: Op) -> KernelFunction:
    table: Array = op.attrs["table"]

    def of_two(first: Array, second: Array) -> Array:
        index = first.view(np.uint8).astype(np.uint16)
        index *= np.uint16(256)
        return table.take(index | second.view(np.uint8), mode="wrap")  # the mode saves a check of each index

    return of_two if len(op.inputs) == 2 else lambda x: table.take(x.view(np.uint8), mode="wrap")


def _formula(op: Op, known: dict[Value, _Formula], read_once: set[Value]) -> _Formula | None:
    if op.kind not in _ELEMENTWISE or is_overridden(op.kind) or not op.output.dtype.is_integer or not op.output.rank:
        return None
    operands = op.inputs[:1] if op.kind == "TABLE" else op.inputs
    if any(value.is_constant and value.type.size > 1 for value in operands):
        return None
    variables = [value for value in operands if not value.is_constant]
    # Any other formula starts afresh at an int8 tensor, or it would soon have too many sources.
    extends = len(variables) == 1 and variables[0] in read_once and op.output.dtype is DType.INT8
    sources: list[Value] = []
    ops: list[Op] = []
    for value in variables:
        if value in known and (value.dtype is not DType.INT8 or extends):
            sources += known[value].sources
            ops += known[value].ops
        elif value.dtype is DType.INT8:
            sources.append(value)
        else:
            return None
    formula = _Formula(tuple(dict.fromkeys(sources)), (*dict.fromkeys(ops), op))
    return formula if len(formula.sources) <= 2 else None


def _table(formula: _Formula) -> Array:
    """The results, by the sources' bit patterns. The first source is the high byte of the index."""
    patterns = np.arange(256, dtype=np.uint8).view(np.int8)
    grids = np.meshgrid(*[patterns] * len(formula.sources), indexing="ij", sparse=True)
    tensors = dict(zip(formula.sources, grids, strict=True))
    for op in formula.ops:
        operands = [value.data if value.is_constant else tensors[value] for value in op.inputs]
        tensors[op.output] = np.asarray(find_kernel(op, ())(op)(*operands), op.output.dtype.numpy)
    return tensors[formula.ops[-1].output].ravel()


def tabulated(graph: Graph) -> Graph:
    """`graph` with lookups for its largest runs. The other operators are the same objects."""
    readers = graph.readers()
    read_once = {value for value, uses in readers.items() if len(uses) == 1}
    known: dict[Value, _Formula] = {}
    for op in graph.ops:
        if formula := _formula(op, known, read_once):
            known[op.output] = formula

    inner = {op for formula in known.values() for op in formula.ops[:-1]}
    runs = [
        formula
        for value, formula in known.items()
        if value.dtype is DType.INT8 and formula.sources and len(formula.ops) > 1 and formula.ops[-1] not in inner
    ]
    runs.sort(key=lambda formula: formula.ops[-1].output.type.size, reverse=True)
    lookups = {}
    for formula in runs[:_MOST_TABLES]:
        last = formula.ops[-1]
        try:
            lookups[last] = Op(_LOOKUP, formula.sources, last.outputs, {"table": _table(formula)}, last.origin)
        except Unpredictable:
            continue  # the operators stay, to refuse such data if it ever comes

    ops = tuple(lookups.get(op, op) for op in graph.ops)
    unread = [value for value in graph.producers() if value not in readers]  # which are still checked
    return Graph(graph.inputs, Graph(graph.inputs, ops, (*graph.outputs, *unread)).pruned().ops, graph.outputs)
