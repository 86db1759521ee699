"""Tests for what a mask hides, as PyTorch's decomposition of attention writes them.

    scores + mask == -inf      becomes      mask == -inf

Quantized, a hidden score lies just below the lowest that calibration saw, and so may a visible one. A mask is clear.
"""

from collections.abc import Mapping

import numpy as np

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.evaluate import is_scalar
from tosac.ir.expr import Expr, binary
from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Op, Value


def tests_for_a_mask(op: Op) -> bool:
    return op.kind in (Kind.EQ, Kind.GT) and is_scalar(op.inputs[1]) and bool(np.isneginf(op.inputs[1].data).all())


@as_pass
def compare_masks_alone(new: Rebuilder, op: Op) -> Expr | None:
    source = new.makers.get(op.inputs[0]) if tests_for_a_mask(op) else None
    axes = ()
    if source and source.kind == Kind.AMAX:
        axes = source.attrs["axes"]
        source = new.makers.get(source.inputs[0])
    if not source or source.kind != Kind.ADD:
        return None
    masks = [value for value in source.inputs if not _is_a_product(value, new.makers)]
    if len(masks) != 1:
        return None
    return binary(Kind(op.kind), new[masks[0]].reduce(Kind.AMAX, axes), -np.inf).broadcast(op.output.shape)


@as_pass
def find_hidden_rows(new: Rebuilder, op: Op) -> Expr | None:
    """A model may test a softmax for NaN, which no integer holds. It is NaN where a row is all minus infinity."""
    if op.kind != Kind.EQ or op.inputs[0] is not op.inputs[1]:
        return None
    views = []
    source = new.makers.get(op.inputs[0])
    while source and source.kind == Kind.VIEW:
        views.append(source)
        source = new.makers.get(source.inputs[0])
    if not source or source.kind != Kind.SOFTMAX:
        return None
    is_a_number = (new[source.inputs[0]].reduce(Kind.AMAX, [-1]) > -np.inf).broadcast(source.output.shape)
    for view in reversed(views):
        is_a_number = new.view(is_a_number, **view.attrs)
    return is_a_number


def _is_a_product(value: Value, makers: Mapping[Value, Op]) -> bool:
    op = makers.get(value)
    if op and (op.kind == Kind.VIEW or (op.kind in (Kind.MUL, Kind.DIV) and is_scalar(op.inputs[1]))):
        return _is_a_product(op.inputs[0], makers)
    return traits(op).is_product or traits(op).has_weights
