"""A small object detector, from a PyTorch module to C sources that fit 256 KiB on an Ethos-U85.

    python examples/detector.py

The weights and the camera frames are random: put your own in their place. `calibration` may be a folder of photos.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

import tosac


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())


def halving(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(block(inputs, inputs, stride=2, groups=inputs), block(inputs, outputs, kernel=1))


class Detector(nn.Module):
    """A box and three class scores for each 8x8 cell. They are separate outputs, so each has a scale of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(block(3, 24, stride=2), halving(24, 48), halving(48, 64))
        self.coarse = nn.Sequential(halving(64, 96), block(96, 64))
        self.boxes, self.scores = nn.Conv2d(64, 4, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        fine = self.fine(image)
        features = fine + functional.interpolate(self.coarse(fine), scale_factor=2)
        return {"boxes": self.boxes(features), "scores": self.scores(features).sigmoid()}


if __name__ == "__main__":
    torch.manual_seed(0)
    model, image = Detector().eval(), torch.zeros(1, 3, 192, 192)
    frames = torch.randint(256, (8, 192, 192, 3), dtype=torch.uint8)

    camera = {"pixel_input": True, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    firmware = {"sram_budget": "256K", "formats": "c", "name": "detector"}
    compiled = tosac.compile(model, image, target="ethos-u85-256", calibration=frames, **camera, **firmware)
    compiled.save("build/detector")
    print(compiled.report)
    print("Best score:", float(compiled(frames[:1])["scores"].max()))
