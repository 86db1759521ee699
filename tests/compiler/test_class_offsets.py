"""Suppression by class, written with an offset for each class."""

import pytest
import torch

import tosac
from toolkit import U55, U85, build, settled

CLASSES = 80
SHIFTS = {
    "product": lambda boxes, labels: boxes + labels[:, None] * 7680.0,
    "whole product": lambda boxes, labels: (labels * 4096).unsqueeze(1) + boxes,
    "greatest coordinate": lambda boxes, labels: boxes + (labels.float() * (boxes.max() + 1))[:, None],
    "repeated": lambda boxes, labels: boxes - (labels.float() * 7680)[:, None].repeat(1, 4),
}


def detector(shift):
    def detect(corners, logits):
        boxes = torch.cat([corners * 160, corners * 160 + 30], 1)
        scores, labels = logits.sigmoid().max(1)
        return tosac.nms(shift(boxes, labels), scores, 0.45, 12, 0.25)

    return settled(detect)


def scene(labels, places):
    """Each object is found by four anchors."""
    corners = torch.rand(32, 2)
    logits = torch.randn(32, CLASSES) * 0.3 - 6
    logits[:, 0] = -4
    for index, (label, place) in enumerate(zip(labels, places, strict=True)):
        anchors = slice(4 * index, 4 * index + 4)
        corners[anchors] = place + 0.003 * torch.randn(4, 2)
        logits[anchors, label] = 1 + torch.rand(4)
    return corners, logits


def samples():
    torch.manual_seed(0)
    return [scene([1, 5, 9], torch.rand(3)) for _ in range(4)]


@pytest.mark.parametrize(
    ("shift", "target"), [*((name, U85) for name in SHIFTS), ("product", U55), ("product", "neutron-imxrt700")]
)
def test_each_object_is_kept_once_even_of_classes_that_calibration_never_saw(shift, target):
    compiled = build(detector(SHIFTS[shift]), samples(), target, activations="int8")
    kept = compiled(*scene([78, 79, 3, 3], [0.5, 0.5, 0.2, 0.8]))
    assert sorted((kept[kept >= 0] // 4).tolist()) == [0, 1, 2, 3]


def test_boxes_without_offsets_are_decoded_on_the_npu():
    model = detector(lambda boxes, _: boxes + boxes.flip(0) * 0.01 + 3)
    (partition,) = build(model, samples(), U85, activations="int8").report.partitions
    assert [tuple(port.shape) for port in partition.outputs].count((32, 4)) == 1
