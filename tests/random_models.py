"""Seeded random networks: branches, shared tensors, views and, on request, operators that no target takes."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from toolkit import settled


def _layer(rng, x):
    channels, side = x.shape[1], min(x.shape[2:])
    kernel = rng.choice([size for size in (1, 2, 3, 5) if size <= side])
    groups = rng.choice([count for count in (1, 1, 2, channels) if channels % count == 0])
    return rng.choice(
        [
            nn.Conv2d(
                channels,
                groups * rng.choice([1, 2, 4] if groups < 4 else [1]),
                kernel,
                rng.choice([1, 1, 2]),
                kernel // 2,
                groups=groups,
            ),
            nn.Conv2d(channels, 8, kernel, padding="same"),
            nn.BatchNorm2d(channels),
            nn.Linear(x.shape[3], rng.choice([4, 6])),
            rng.choice([nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.Tanh(), nn.LeakyReLU(0.2)]),
            rng.choice([nn.MaxPool2d, nn.AvgPool2d])(kernel, 1, kernel // 2),
            nn.Upsample(scale_factor=2) if x.numel() < 500 else nn.Identity(),
            nn.PixelShuffle(2) if channels % 4 == 0 and x.numel() < 3000 else nn.Identity(),
        ]
    )


def _function(rng, x):
    axis, order = rng.randrange(1, 4), [0, *rng.sample([1, 2, 3], 3)]
    size, scale = x.shape[axis], torch.rand(x.shape[1], 1, 1) + 0.5
    start = rng.randrange(size // 2 + 1)
    return rng.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.reshape([x.shape[index] for index in order]),
            lambda x: x.narrow(axis, start, max(size // 2, 1) if start else size),
            lambda x: x.flip(axis),
            lambda x: F.pad(x, (1, 0, 0, 1)),
            lambda x: x * scale - 0.25,
            lambda x: x - 0.5 * x.mean(axis, keepdim=True),
            lambda x: x + x.amax(axis, keepdim=True),
        ]
    )


def _join(rng, x, y):
    joins = [lambda a, b: a + b.mean(), lambda a, b: a * b.amax().sigmoid()]
    if x.shape == y.shape:
        joins = [torch.add, torch.maximum, lambda a, b: a * b.sigmoid(), lambda a, b: 2 * a - b]
    for axis in (1, 2, 3):
        if all(x.shape[other] == y.shape[other] for other in range(4) if other != axis):
            joins.append(lambda a, b, axis=axis: torch.cat([a, b], axis))
    return rng.choice(joins)


class RandomNet(nn.Module):
    def __init__(self, seed, length=10, on_host=0.0):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.shape = (rng.choice([1, 1, 2]), rng.choice([1, 3, 4, 8]), rng.randint(4, 9), rng.randint(4, 9))
        self.layers, self.steps = nn.ModuleList(), []
        tensors = [torch.randn(self.shape)]
        for _ in range(length):
            sources = [max(len(tensors) - rng.choice([1, 1, 1, 2, 3]), 0)]
            x, kind = tensors[sources[0]], rng.random()
            if rng.random() < on_host:
                step = rng.choice([lambda x: x.sort(-1).values, lambda x: x.sort(1, descending=True).values])
            elif kind < 0.5:
                self.layers.append(settled(_layer(rng, x), rng.randrange(1000)))
                step = self.layers[-1]
            elif kind < 0.75:
                step = _function(rng, x)
            else:
                sources.append(rng.randrange(len(tensors)))
                step = _join(rng, x, tensors[sources[1]])
            self.steps.append((step, sources))
            tensors.append(step(*(tensors[index] for index in sources)))
        self.results = [length, rng.randrange(1, length)]
        self.eval()

    def forward(self, x):
        tensors = [x]
        for step, sources in self.steps:
            tensors.append(step(*(tensors[index] for index in sources)))
        return [tensors[index] for index in self.results]
