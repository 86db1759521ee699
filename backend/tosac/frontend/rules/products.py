"""Linear layers, matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tosac.frontend.registry import rule
from tosac.ir import compose
from tosac.ir.compose import matmul
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind
from tosac_schemas.errors import require
from tosac_schemas.graph import DType, TensorType

rule("matmul mm bmm mv dot _sparse_mm.default")(lambda a, b: matmul(a, b))


@rule("linear")
def linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    is_layer = weight.is_constant and weight.rank == 2 and x.dtype.is_float
    if is_layer and bias is not None and bias.is_constant and bias.shape == weight.shape[:1]:
        return compose.linear(x, weight.data, bias.data)
    product = matmul(x, weight.move(0, -1))
    return product if bias is None else product + bias


@rule("addmm baddbmm addmv _sparse_addmm")
def _addmm(bias: Expr, a: Expr, b: Expr, *, beta: float = 1, alpha: float = 1) -> Expr:
    product = matmul(a, b) * alpha
    return product + bias * beta if beta else product


@rule("bilinear")
def _bilinear(a: Expr, b: Expr, weight: Expr, bias: Expr | None, *, like: TensorType) -> Expr:
    outputs, first, second = weight.shape
    matrices = matmul(a.reshape(-1, first), weight.move(1, 0).reshape(first, -1)).reshape(-1, outputs, second)
    product = matmul(matrices, b.reshape(-1, second, 1)).reshape(*like.shape)
    return product if bias is None else product + bias


@rule("einsum")
def _einsum(equation: str, operands: Sequence[Expr], *, like: TensorType, path: Any = None) -> Expr:
    terms, arrow, wanted = equation.replace(" ", "").partition("->")
    widest = 0
    labelled = []
    for term, x in zip(terms.split(","), operands, strict=True):
        hidden = x.rank - len(term.replace("...", ""))
        widest = max(widest, hidden)
        labelled.append(_without_units_or_repeats(x, term.replace("...", _ellipsis(hidden))))
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in terms if label.isalpha() and terms.count(label) == 1))
    wanted = wanted.replace("...", _ellipsis(widest))
    (x, labels), *rest = labelled
    while rest:
        (y, others), *rest = rest
        x, labels = _contract(x, labels, y, others, wanted + "".join(later for _, later in rest))
    x, labels = _summed(x, labels, wanted)
    return x.permute(*(labels.index(label) for label in wanted if label in labels)).reshape(*like.shape)


def _ellipsis(count: int) -> str:
    """Labels for the axes that `...` hides, aligned from the right."""
    return "".join(chr(0x100 + index) for index in reversed(range(count)))


def _without_units_or_repeats(x: Expr, labels: str) -> tuple[Expr, str]:
    kept = "".join(label for label, size in zip(labels, x.shape, strict=True) if size > 1)
    require(len(set(kept)) == len(kept), f"the term {labels} repeats a label", "take the diagonal first")
    return x.reshape(*(size for size in x.shape if size > 1)), kept


def _summed(x: Expr, labels: str, needed: str) -> tuple[Expr, str]:
    total = x.reduce(Kind.SUM, [axis for axis, label in enumerate(labels) if label not in needed])
    kept = [axis for axis, label in enumerate(labels) if label in needed]
    return total.reshape(*(x.shape[axis] for axis in kept)), "".join(labels[axis] for axis in kept)


def _contract(a: Expr, a_labels: str, b: Expr, b_labels: str, needed: str) -> tuple[Expr, str]:
    a, a_labels = _summed(a, a_labels, needed + b_labels)
    b, b_labels = _summed(b, b_labels, needed + a_labels)
    sizes = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def grouped(x: Expr, labels: str, *groups: list[str]) -> Expr:
        x = x.permute(*(labels.index(label) for group in groups for label in group))
        return x.reshape(*(math.prod(sizes[label] for label in group) for group in groups))

    left, right = grouped(a, a_labels, batch, rows, inner), grouped(b, b_labels, batch, inner, columns)
    labels = "".join(batch + rows + columns)
    return (matmul(left, right) if inner else left * right).reshape(*(sizes[label] for label in labels)), labels


@rule("scaled_dot_product_attention")
def _attention(
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Expr:
    require(not dropout, "its dropout draws random numbers", "pass dropout_p=0 in eval mode")
    if enable_gqa:
        heads = query.shape[-3]
        key, value = (compose.take(x, -3, np.arange(heads) // (heads // x.shape[-3])) for x in (key, value))
    scores = matmul(query, key.move(-1, -2)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        earlier = query.builder.constant(np.tri(scores.shape[-2], scores.shape[-1]), DType.BOOL)
        scores = scores + earlier.where(scores.constant(0), -math.inf)
    if mask is None or (mask.is_constant and mask.dtype is DType.BOOL and mask.data.all()):
        return matmul(scores.op(Kind.SOFTMAX), value)
    # PyTorch gives zeros for a row that sees nothing, where a softmax of infinities would give NaN.
    lowest = -6e4 if scores.dtype is DType.FP16 else -1e38
    if mask.dtype is DType.BOOL:
        mask, sees = mask.where(scores.constant(0), lowest), mask.reduce(Kind.ANY, [-1]).cast(scores.dtype)
    else:
        mask, sees = mask.clamp(low=lowest), (mask.reduce(Kind.AMAX, [-1]) > -math.inf).cast(scores.dtype)
    attended = matmul((scores + mask).op(Kind.SOFTMAX), value)
    return attended if sees.is_constant and sees.data.all() else attended * sees
