"""The benchmark's models: common kinds, kept small, with seeded weights and data."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CALIBRATION_SAMPLES, HELD_OUT_SAMPLES = 8, 4


def unit(
    inputs: int,
    outputs: int,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def keyword_cnn() -> nn.Module:
    pairs = [layer for _ in range(3) for layer in (unit(48, 48, groups=48), unit(48, 48, 1))]
    return nn.Sequential(unit(1, 48, 5, 2), *pairs, *head(48, 12))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first, self.second = unit(inputs, outputs, 3, stride), unit(outputs, outputs, activation=nn.Identity)
        self.shortcut = nn.Identity() if stride == 1 else unit(inputs, outputs, 1, 2, activation=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(self.first(x)) + self.shortcut(x))


def residual_net() -> nn.Module:
    blocks = [ResidualBlock(*widths) for widths in pairwise((24, 24, 48, 96))]
    return nn.Sequential(unit(3, 24), *blocks, *head(96, 10))


def resnet18() -> nn.Module:
    blocks = [ResidualBlock(*widths) for widths in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    return nn.Sequential(unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *blocks, *head(512, 1000))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        wide, self.keeps_shape = 4 * inputs, inputs == outputs
        self.layers = nn.Sequential(
            unit(inputs, wide, 1, activation=nn.ReLU6),
            unit(wide, wide, 3, 1 if self.keeps_shape else 2, wide, nn.ReLU6),
            unit(wide, outputs, 1, activation=nn.Identity),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.keeps_shape else self.layers(x)


def mobile_net() -> nn.Module:
    blocks = [Bottleneck(*widths) for widths in pairwise((16, 24, 24, 32, 64, 64))]
    return nn.Sequential(unit(3, 16, 3, 2, activation=nn.ReLU6), *blocks, unit(64, 256, 1), *head(256, 100))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(unit(3, 16), unit(16, 16))
        self.middle = nn.Sequential(nn.MaxPool2d(2), unit(16, 32))
        self.coarse = nn.Sequential(nn.MaxPool2d(2), unit(32, 64), nn.ConvTranspose2d(64, 32, 2, 2))
        self.middle_up = nn.Sequential(unit(64, 32), nn.ConvTranspose2d(32, 16, 2, 2))
        self.fine_up = nn.Sequential(unit(32, 16), nn.Conv2d(16, 4, 1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        middle = self.middle(fine)
        x = self.middle_up(torch.cat([middle, self.coarse(middle)], 1))
        return self.fine_up(torch.cat([fine, x], 1))


class Detector(nn.Module):
    """A backbone, a top-down path, and dense predictions at two scales."""

    def __init__(self) -> None:
        super().__init__()
        stages = (unit(*widths, 3, 2, activation=nn.SiLU) for widths in pairwise((3, 16, 32, 64)))
        self.backbone = nn.Sequential(*stages)
        self.deeper = nn.Sequential(unit(64, 96, 3, 2, activation=nn.SiLU), unit(96, 64, 1, activation=nn.SiLU))
        self.fuse = unit(128, 64, activation=nn.SiLU)
        self.small_objects, self.large_objects = nn.Conv2d(64, 24, 1), nn.Conv2d(64, 24, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.backbone(x)
        coarse = self.deeper(fine)
        fused = self.fuse(torch.cat([fine, F.interpolate(coarse, scale_factor=2.0)], 1))
        return self.small_objects(fused), self.large_objects(coarse)


def super_resolution() -> nn.Module:
    features = [nn.Conv2d(3, 32, 5, padding=2), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*features, nn.Conv2d(32, 12, 3, padding=1), nn.PixelShuffle(2))


class DilatedTcn(nn.Module):
    """Takes and returns [batch, time, channels], so that no tool has to transpose at a port."""

    def __init__(self) -> None:
        super().__init__()
        self.widen, self.narrow = nn.Conv1d(16, 48, 1), nn.Conv1d(48, 8, 1)
        self.layers = nn.ModuleList(nn.Conv1d(48, 48, 3, padding=step, dilation=step) for step in (1, 2, 4, 8))

    def forward(self, x: Tensor) -> Tensor:
        x = self.widen(x.transpose(1, 2))
        for layer in self.layers:
            x = x + F.relu(layer(x))
        return self.narrow(x).transpose(1, 2)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cells, self.classify = nn.LSTM(24, 64, batch_first=True), nn.Linear(64, 6)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.cells(x)[0][:, -1])


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2)]
        x = x + self.mix(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 96, 8, 8), nn.Parameter(0.1 * torch.randn(1, 64, 96))
        self.blocks = nn.Sequential(TransformerBlock(96, 3), TransformerBlock(96, 3), nn.LayerNorm(96))
        self.classify = nn.Linear(96, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.classify(self.blocks(tokens).mean(1))


def warm_up() -> nn.Module:
    return nn.Sequential(unit(3, 4), ResidualBlock(4, 4), *head(4, 2))


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]


MODELS = {
    "keyword_cnn": Recipe(keyword_cnn, (1, 1, 48, 16)),
    "residual_net": Recipe(residual_net, (1, 3, 32, 32)),
    "mobile_net": Recipe(mobile_net, (1, 3, 96, 96)),
    "unet": Recipe(UNet, (1, 3, 64, 64)),
    "detector": Recipe(Detector, (1, 3, 128, 128)),
    "super_resolution": Recipe(super_resolution, (1, 3, 64, 64)),
    "dilated_tcn": Recipe(DilatedTcn, (1, 128, 16)),
    "lstm": Recipe(Lstm, (1, 6, 24)),
    "vit": Recipe(Vit, (1, 3, 64, 64)),
}
WARM_UP = Recipe(warm_up, (1, 3, 8, 8))
RESNET18 = Recipe(resnet18, (1, 3, 224, 224))


@dataclass(frozen=True)
class Case:
    model: nn.Module
    calibration: list[Tensor]
    held_out: list[Tensor]


def make_sample(shape: tuple[int, ...]) -> Tensor:
    """Noise. Images also get broad patches, or every one of them would pool to the same features."""
    noise = torch.randn(shape)
    if len(shape) != 4:
        return noise
    return 0.3 * noise + F.interpolate(torch.randn(*shape[:2], 4, 4), shape[2:], mode="bilinear")


@torch.no_grad()
def make_case(recipe: Recipe) -> Case:
    torch.manual_seed(0)
    model = recipe.build().requires_grad_(False)
    # Batch norms that have seen data keep the activations alive through the depth, as training would.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.cat([make_sample(recipe.shape) for _ in range(8)]))
    samples = [make_sample(recipe.shape) for _ in range(CALIBRATION_SAMPLES + HELD_OUT_SAMPLES)]
    return Case(model.eval(), samples[:CALIBRATION_SAMPLES], samples[CALIBRATION_SAMPLES:])
