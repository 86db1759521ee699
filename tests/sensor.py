"""A model whose input and output both need a scale for each channel."""

import torch
from torch import nn

from toolkit import Net, draw, settled

SIZES = torch.tensor([900, 1, 0.01])[:, None]
MODEL = settled(Net(lambda conv, x: conv(x / SIZES - 3) * SIZES, nn.Conv1d(3, 3, 3)))
SAMPLES = draw(lambda: (torch.randn(1, 3, 9) + 3) * SIZES, count=16)
