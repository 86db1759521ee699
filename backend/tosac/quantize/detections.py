"""Judging a detector by its detections: F1 against those of the float model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_LEAST_SCORE = 0.25
_OVERLAP_OF_DUPLICATES = 0.45
_OVERLAP_OF_A_MATCH = 0.5
_MOST_CANDIDATES = 1000
_FORMS = (
    "detections needs boxes with scores: [N, 4 + classes] or its transpose, [N, 6] that ends in a score and a class, "
    "or [N, 4] beside [N, classes]"
)


class _Boxes(NamedTuple):
    """Of one image."""

    coordinates: Tensor  # [N, 4]
    scores: Tensor
    classes: Tensor

    def pick(self, rows: Tensor) -> "_Boxes":
        return _Boxes(self.coordinates[rows], self.scores[rows], self.classes[rows])


class _Convention(NamedTuple):
    """How a model writes its rows. The float model's results show that, and it then holds for both."""

    ends_in_a_class: bool
    has_logits: bool
    has_corners: bool  # and not a centre and a size

    @classmethod
    def of(cls, rows: Tensor) -> "_Convention":
        last = rows[:, -1]
        ends_in_a_class = rows.shape[1] == 6 and torch.equal(last, last.round())
        scores = rows[:, 4:5] if ends_in_a_class else rows[:, 4:]
        has_logits = bool(((scores < 0) | (scores > 1)).any())
        has_corners = bool((rows[:, 2:4] >= rows[:, :2]).all())
        return cls(ends_in_a_class, has_logits, has_corners)

    def read(self, rows: Tensor) -> _Boxes:
        if self.ends_in_a_class:
            scores = rows[:, 4]
            classes = rows[:, 5].round()
        else:
            scores, classes = rows[:, 4:].max(1)
        if self.has_logits:
            scores = scores.sigmoid()
        coordinates = rows[:, :4]
        if not self.has_corners:
            centres, sizes = coordinates.split(2, 1)
            coordinates = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
        return _Boxes(coordinates, scores, classes)


def f1_of_detections(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """Each item is one sample's result. It is 1 if neither model detects anything."""
    wanted_images = [image for result in expected for image in _rows_by_image(result)]
    got_images = [image for result in actual for image in _rows_by_image(result)]
    convention = _Convention.of(torch.cat(wanted_images))
    matches = 0
    detections = 0
    for pair in zip(wanted_images, got_images, strict=True):
        wanted, got = (_suppressed(convention.read(rows)) for rows in pair)
        matches += _count_matches(wanted, got)
        detections += len(wanted.scores) + len(got.scores)
    return 2 * matches / detections if detections else 1.0


def _rows_by_image(result: Any) -> Tensor:
    """[images, N, 4 + scores]."""
    tensors = [leaf.float() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    boxes = next((each for each in tensors if each.ndim > 1 and each.shape[-1] == 4), None)
    others = [each for each in tensors if each is not boxes]
    if boxes is not None and others:
        leading = boxes.shape[:-1]
        columns = [each.reshape(*leading, -1) for each in others if each.shape[: len(leading)] == leading]
        rows = torch.cat([boxes, *columns], -1)
    else:
        rows = tensors[0]
        if rows.ndim > 1 and 4 < rows.shape[-2] < rows.shape[-1] and rows.shape[-1] != 6:
            rows = rows.mT
    if rows.ndim not in (2, 3) or rows.shape[-1] < 5:
        raise ValueError(_FORMS)
    return rows if rows.ndim == 3 else rows[None]


def _overlaps(first: _Boxes, second: _Boxes) -> Tensor:
    """Intersection over union for each pair, and 0 where the classes differ."""
    a = first.coordinates[:, None]
    b = second.coordinates[None]
    common = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - common
    return (common / union).nan_to_num(1.0) * (first.classes[:, None] == second.classes[None])


def _suppressed(boxes: _Boxes) -> _Boxes:
    """The confident ones, the best first, without duplicates."""
    order = boxes.scores.argsort(descending=True, stable=True)[:_MOST_CANDIDATES]
    boxes = boxes.pick(order[boxes.scores[order] >= _LEAST_SCORE])
    duplicates = (_overlaps(boxes, boxes) > _OVERLAP_OF_DUPLICATES).triu(1)
    is_kept = torch.ones(len(duplicates), dtype=torch.bool)
    for row, later in enumerate(duplicates):
        if is_kept[row]:
            is_kept &= ~later
    return boxes.pick(is_kept)


def _count_matches(wanted: _Boxes, got: _Boxes) -> int:
    overlaps = _overlaps(wanted, got)
    count = 0
    for row in overlaps:
        if len(row) and row.max() >= _OVERLAP_OF_A_MATCH:
            overlaps[:, row.argmax()] = 0
            count += 1
    return count
