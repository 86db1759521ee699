"""Small models, and the PT2E steps that every test here and in executorch_flow repeats."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from tosac.pt2e import Quantizer

U55, U85 = "ethos-u55-128", "ethos-u85-256"
IMAGE, TOKENS = (1, 4, 8, 8), (1, 6, 16)


class Wired(nn.Module):
    def __init__(self, wiring, *layers):
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.wiring(*self.layers, *inputs)


def norm(kind=nn.BatchNorm2d, size=4, **options):
    """A normalization layer that is far from the identity."""
    layer = kind(size, **options)
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((-1, 1) if name in ("bias", "running_mean") else (0.4, 2)))
    return layer


def small_cnn():
    features = [nn.Conv2d(4, 8, 3, padding=1), norm(size=8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Conv2d(8, 8, 3, groups=8), nn.ReLU6(), nn.Flatten(), nn.Linear(32, 10))


def draw(*shapes, count=8):
    return [tuple(torch.randn(shape) for shape in shapes) for _ in range(count)]


def quantize(model, samples, quantizer=None):
    prepared = prepare_pt2e(torch.export.export(model.eval(), samples[0]).module(), quantizer or Quantizer(U55))
    for sample in samples:
        prepared(*sample)
    return torch.export.export(convert_pt2e(prepared), samples[0])


def sqnr(expected, actual):
    """Of the worst output, in dB."""
    pairs = [(a.detach(), b.detach()) for a, b in zip(tree_leaves(expected), tree_leaves(actual), strict=True)]
    assert all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    return min(float(20 * torch.log10(a.norm() / (a - b).norm())) for a, b in pairs)
