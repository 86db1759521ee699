"""Linear layers and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from tosac.frontend.importing.registry import rule
from tosac.ir import compose
from tosac.ir.compose import matmul
from tosac.ir.expr import Expr
from tosac.ir.forms import either
from tosac.ir.primitives import Kind
from tosac.ir.sparse import mix_by_lookups
from tosac_schemas.errors import require
from tosac_schemas.graph import Array, TensorType


def _is_sparse(argument: Any) -> bool:
    return isinstance(argument, Node) and getattr(argument.meta.get("val"), "layout", torch.strided) != torch.strided


def _product(a: Expr, b: Expr, arguments: Sequence[Any]) -> Expr:
    """`arguments` are the two as the model gives them. A sparse constant is imported as a dense one."""

    def in_floats(x: Expr, axis: int, matrix: Array) -> Expr:
        return either(x.builder, lambda: matmul(a, b), lambda: mix_by_lookups(x, axis, matrix))

    if a.is_constant and a.rank == 2 and _is_sparse(arguments[0]):
        return in_floats(b, max(b.rank - 2, 0), a.data)
    if b.is_constant and b.rank == 2 and _is_sparse(arguments[1]):
        return in_floats(a, -1, b.data.T)
    return matmul(a, b)


@rule("matmul mm bmm mv dot _sparse_mm.default")
def _matmul(a: Expr, b: Expr, *, node: Node) -> Expr:
    return _product(a, b, node.args)


@rule("linear")
def _linear(x: Expr, weight: Expr, bias: Expr | None, *, node: Node) -> Expr:
    if not _is_sparse(node.args[1]):
        return linear(x, weight, bias)
    product = _product(x, weight.move(0, -1), node.args)
    return product if bias is None else product + bias


def linear(x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    is_layer = weight.is_constant and weight.rank == 2 and x.dtype.is_float
    if is_layer and bias is not None and bias.is_constant and bias.shape == weight.shape[:1]:
        return compose.linear(x, weight.data, bias.data)
    product = matmul(x, weight.move(0, -1))
    return product if bias is None else product + bias


@rule("addmm baddbmm addmv _sparse_addmm")
def _addmm(bias: Expr, a: Expr, b: Expr, *, beta: float = 1, alpha: float = 1, node: Node) -> Expr:
    product = _product(a, b, node.args[1:]) * alpha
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
