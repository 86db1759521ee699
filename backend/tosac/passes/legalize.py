"""Making a graph fit its targets. Support is a trial of the real lowering, and there is no list of operators."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tosac.ir import indexed  # noqa: F401 (its expansions register)
from tosac.ir.builder import Builder, Rebuilder
from tosac.ir.expansions import EXPANSIONS
from tosac.ir.expr import Expr
from tosac.ir.forms import FloatBuilder, IntegerBuilder
from tosac.ir.primitives import Kind, traits
from tosac.passes.running import after_pass
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType, Graph, Op

SupportTrial = Callable[[Op], Unsupported | None]
_DEEPEST_EXPANSION = 8


class Legalized(NamedTuple):
    graph: Graph
    expanded: bool
    rejections: dict[str, Unsupported]  # by source node


def legalize(graph: Graph, trial: SupportTrial, in_floats: bool = True) -> Legalized:
    """Expands each rejected operator into simpler ones. If those fail too, its own reason is the one to report."""
    new = Rebuilder(graph)
    rejections: dict[str, Unsupported] = {}
    hosted = {op.origin.node for op in graph.ops if op.kind == Kind.HOST}

    def rule(op: Op) -> Expr | None:
        reason = None if op.kind == Kind.HOST else trial(op)
        if reason is None:
            return None
        result = None
        if reason.expandable:
            result = _expand(new, op, new.operands(op), trial, in_floats, _DEEPEST_EXPANSION)
        if result is None:
            # A transpose that was made for a port or a CPU operator has that node's origin, and its operand's layout.
            blamed = new.producers.get(new[op.inputs[0]].value, op) if op.origin.node in hosted else op
            rejections.setdefault(blamed.origin.node, reason)
            if not reason.expandable:  # nor may the nodes that it was merged from run one by one
                for node in blamed.origin.nodes:
                    if node not in hosted:
                        rejections.setdefault(node, reason)
        return result

    return Legalized(after_pass("legalize", new.run(rule)), bool(new.replaced), rejections)


def _expand(
    new: Builder, op: Op, operands: list[Expr], trial: SupportTrial, in_floats: bool, depth: int
) -> Expr | None:
    has_bytes = op.kind != Kind.CAST and any(value.dtype is DType.UINT8 for value in op.inputs)
    expansion = functools.partial(_without_bytes, op) if has_bytes else EXPANSIONS.get(op.kind)
    if expansion is None or not depth:
        return None
    scratch = FloatBuilder() if in_floats else IntegerBuilder()
    scratch.origin = op.origin
    try:
        result = expansion(*(Expr(scratch, x.value) for x in operands), **op.attrs).value
    except Unsupported:
        return None
    inner = Rebuilder(scratch.graph((), [result]))
    inner.ops, inner.producers, inner.origin = new.ops, new.producers, op.origin
    for step in inner.source.ops:
        if trial(step) is None:
            inner.keep(step)
        elif expanded := _expand(inner, step, inner.operands(step), trial, in_floats, depth - 1):
            inner.replace(step, expanded)
        else:
            return None
    return Expr(new, inner[result].value)


def _without_bytes(op: Op, *operands: Expr, **attrs: Any) -> Expr:
    """No target computes in unsigned numbers."""
    require(not traits(op).on_grid, "its bytes stand for real numbers")
    first, *rest = (x.cast(DType.INT32) if x.dtype is DType.UINT8 else x for x in operands)
    return first.op(op.kind, *rest, **attrs).cast(op.output.dtype)
