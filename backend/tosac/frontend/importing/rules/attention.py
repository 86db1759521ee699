"""Attention, and what PyTorch gives for a query whose keys are all hidden.

Under minus infinity it gives zeros. Under a finite mask as deep as -1e9, float32 loses the scores, and the query
attends evenly to the keys that are hidden least.
"""

import math
from typing import Any

import numpy as np

from tosac.frontend.importing.registry import rule
from tosac.ir import compose
from tosac.ir.compose import matmul
from tosac.ir.expr import Expr
from tosac.ir.forms import either
from tosac.ir.primitives import Kind
from tosac.passes.affine import SCORES_LOST_BELOW
from tosac_schemas.errors import require
from tosac_schemas.graph import DType, TensorType

_HIDDEN_BELOW = -50.0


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
        if mask is None:
            scores = scores + earlier.where(scores.constant(0), -math.inf)
        elif mask.dtype is DType.BOOL:
            mask = earlier & mask
        else:
            mask = mask + earlier.where(mask.constant(0), -math.inf)
    if mask is None or (mask.is_constant and mask.dtype is DType.BOOL and mask.data.all()):
        return matmul(scores.op(Kind.SOFTMAX), value)
    if mask.dtype is DType.BOOL:
        weights = (scores + mask.where(scores.constant(0), _lowest(scores))).op(Kind.SOFTMAX)
        sees = mask.reduce(Kind.ANY, [-1]).cast(scores.dtype)
    elif mask.is_constant:
        weights = _under_constant_mask(scores, mask).op(Kind.SOFTMAX)
        sees = _sees(mask).cast(scores.dtype)
    else:
        weights = _under_mask(scores, mask)
        sees = _sees(mask).cast(scores.dtype)
    attended = matmul(weights, value)
    return attended if sees.is_constant and sees.data.all() else attended * sees


@rule("_safe_softmax")
def _safe_softmax(x: Expr, dim: int, *_: Any, like: TensorType) -> Expr:
    """Gives zeros where a whole row is minus infinity."""
    rows = compose.as_rows(x.cast(like.dtype), dim)
    finite = either(x.builder, lambda: rows.clamp(low=-3e38), lambda: _sees(rows).where(rows, 0))
    return (finite.op(Kind.SOFTMAX) * _sees(rows).cast(like.dtype)).move(-1, dim).reshape(*x.shape)


def _lowest(scores: Expr) -> float:
    """A softmax of nothing but infinities would be NaN."""
    return -6e4 if scores.dtype is DType.FP16 else -1e38


def _sees(mask: Expr) -> Expr:
    """Whether a row holds more than minus infinity. In floats, TFLite's maximum never gives that number."""
    return either(
        mask.builder,
        lambda: mask.reduce(Kind.AMAX, [-1]) > -math.inf,
        lambda: (mask > -math.inf).reduce(Kind.ANY, [-1]),
    )


def _under_mask(scores: Expr, mask: Expr) -> Expr:
    def in_floats() -> Expr:
        masked = scores.in_float32() + _sees(mask).where(mask, 0).in_float32()
        return masked.op(Kind.SOFTMAX).cast(scores.dtype)

    return either(scores.builder, lambda: (scores + mask.clamp(low=_lowest(scores))).op(Kind.SOFTMAX), in_floats)


def _under_constant_mask(scores: Expr, mask: Expr) -> Expr:
    """Quantized, every hidden score is the same. So a row that is hidden whole is worked out here."""
    data = np.atleast_1d(mask.data).astype(np.float64)
    peaks = data.max(-1, keepdims=True)
    is_even = (data == peaks).all(-1, keepdims=True)
    loses_scores = peaks < SCORES_LOST_BELOW
    is_raised = (peaks < _HIDDEN_BELOW) & ~(loses_scores & is_even)
    if (is_raised & loses_scores).any():
        scores = scores * scores.constant(~(is_raised & loses_scores))
    return scores + scores.constant(data - np.where(is_raised, peaks, 0)).clamp(low=_lowest(scores))
