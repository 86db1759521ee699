"""Choosing the best of many, with ties settled by position, so that Python and C choose alike."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Ranked = tuple[Tensor, Tensor]  # values, and their indices


def first(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """As `torch.topk`."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if x.ndim else (values, indices)


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Ranked:
    values, indices = (each.narrow(dim, k - 1, 1) for each in first(torch.atleast_1d(x), k, dim, largest=False))
    return (values, indices) if keepdim and x.ndim else (values.squeeze(dim), indices.squeeze(dim))


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Ranked:
    values, indices = x.median(dim, keepdim)
    settled = _kth(x, (torch.atleast_1d(x).shape[dim] + 1) // 2, dim, keepdim)[1]
    return values, torch.where(values.isnan(), indices, settled)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Ranked:
    values, indices = x.sort(dim=dim, descending=descending, stable=True)
    return values, indices


def _argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Tensor:
    return _sort(x, dim, descending)[1]


# PyTorch leaves open which of equal values these pick, and quantized tensors are full of equal values.
WITH_TIES_SETTLED: dict[str, Callable[..., Ranked | Tensor]] = {
    "aten.sort.default": _sort,
    "aten.sort.stable": _sort,
    "aten.argsort.default": _argsort,
    "aten.argsort.stable": _argsort,
    "aten.topk.default": first,
    "aten.kthvalue.default": _kth,
    "aten.median.dim": _median,
}


def suppress(boxes: Tensor, scores: Tensor, candidates: Tensor, count: int, most_overlap: float) -> Tensor:
    kept, left = torch.full((count,), -1), candidates.nonzero().ravel()
    left = left[scores[left].argsort(descending=True, stable=True)]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for place in range(count):
        if not len(left):
            break
        best, left = left[0], left[1:]
        sides = torch.minimum(boxes[best, 2:], boxes[left, 2:]) - torch.maximum(boxes[best, :2], boxes[left, :2])
        shared = sides.clamp(min=0).prod(1)
        overlap = shared / (areas[best] + areas[left] - shared)
        kept[place], left = best, left[~(overlap.double() > most_overlap)]
    return kept


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int, min_score: float = -math.inf) -> Tensor:
    """Non-maximum suppression with a result of fixed size: `max_count` indices, the best first, and -1 for no box.

    `boxes` is [N, 4] as x1, y1, x2, y2, and `scores` is [N]. A box is dropped if its score is not above `min_score`, or
    if its intersection over union with a better box that was kept is above `iou_threshold`.
    """
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or max_count < 1:
        raise ValueError(
            "nms takes boxes of [N, 4], scores of [N] and a max_count of 1 or more, "
            f"not {list(boxes.shape)}, {list(scores.shape)} and {max_count}."
        )
    kept: Tensor = torch.ops.tosac.nms(boxes.detach().float(), scores.detach(), iou_threshold, max_count, min_score)
    return kept


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, max_count: int, min_score: float) -> Tensor:
    return suppress(boxes, scores, scores > min_score, max_count, iou_threshold)


_LIBRARY = torch.library.Library("tosac", "DEF")
_LIBRARY.define("nms(Tensor boxes, Tensor scores, float iou_threshold, int max_count, float min_score) -> Tensor")
_LIBRARY.impl("nms", _nms, "CPU")
_LIBRARY.impl("nms", lambda boxes, _, __, max_count, ___: boxes.new_empty(max_count, dtype=torch.int64), "Meta")
