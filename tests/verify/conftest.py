from collections import OrderedDict

import pytest
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 8, 3, 2, 1), norm=nn.BatchNorm2d(8), act=nn.ReLU()))
        self.middle, self.skip = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(8 * 4 * 4, 10)
        nn.init.uniform_(self.stem.norm.running_var, 0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.middle(x).relu() + self.skip(x)).flatten(1))


class Outlier(nn.Module):
    """`squeeze` gives its result a large offset, which leaves 8 bits almost nothing for the signal."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.squeeze, self.last = (nn.Linear(32, 32) for _ in range(4))
        nn.init.constant_(self.squeeze.bias, 60)

    def forward(self, x):
        return self.last(self.squeeze(self.second(self.first(x).relu()).relu()).softmax(-1) * 32 - 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def net():
    return Net().eval()


@pytest.fixture
def images():
    return [torch.randn(1, 3, 8, 8) for _ in range(12)]


@pytest.fixture
def outlier():
    return Outlier().eval()


@pytest.fixture
def rows():
    return [torch.randn(16, 32) for _ in range(8)]
