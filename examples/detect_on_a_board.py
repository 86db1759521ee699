"""A detector with its suppression, from a PyTorch module to C for a named board."""

import torch
from torch import nn

import tosac


class Detector(nn.Sequential):
    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        corners, sizes, scores = super().forward(image).flatten(2)[0].t().sigmoid().split(2, 1)
        boxes = torch.cat([corners, corners + sizes / 8], 1)
        return boxes[kept := tosac.nms(boxes, scores[:, 0], iou_threshold=0.5, max_count=10)], kept


model = Detector(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 5, 3, 3)).eval()  # yours is trained
images = torch.randn(8, 3, 96, 96)  # and these are real
tosac.compile(model, images[:1], board="alif-e7-hp", calibration=images, formats="c").save("build/detector")
