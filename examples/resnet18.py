"""Compile pretrained ResNet-18 for an Ethos-U55, and classify photographs on its command stream.

    python examples/resnet18.py FOLDER_OF_PHOTOGRAPHS

The first 32 photographs calibrate it. The others, or the same ones if there are no more, go through the functional
model of the NPU, the simulator and PyTorch. Needs `transformers`, and downloads the weights from huggingface.co.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

import tosac

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def pretrained_resnet18() -> nn.Module:
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        model.add_module(f"layer{number}", nn.Sequential(Block(inputs, outputs), Block(outputs, outputs)))
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def photograph(path: Path) -> torch.Tensor:
    pixels = torch.from_numpy(np.array(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))))
    return ((pixels / 255 - MEAN) / STD).permute(2, 0, 1)[None]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    paths = sorted(path for path in Path(sys.argv[1]).iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    model, images = pretrained_resnet18(), [photograph(path) for path in paths]
    compiled = tosac.compile(model, images[0], target="ethos-u55-128", calibration=images[:32])
    compiled.save("build/resnet18")
    print(compiled.report, end="\n\n")

    on_npu, tests = tosac.load("build/resnet18").on("npu"), list(zip(paths, images, strict=True))
    tests, exact, agreeing = tests[32:] or tests, 0, 0
    for path, image in tests:
        scores, float_class = on_npu(image), int(model(image).argmax())
        exact += torch.equal(scores, compiled(image))
        agreeing += int(scores.argmax()) == float_class
        print(f"{path.name}: class {int(scores.argmax())}, and {float_class} in float")
    print(f"Of {len(tests)} photographs, {exact} have the simulator's exact scores and {agreeing} PyTorch's class.")
    sys.exit(exact < len(tests))
