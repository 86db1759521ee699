"""State in a .pte file."""

import torch
from torch import nn

from executorch_flow.flow import lower


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.25, -7.5, 3.0, 99.0]))

    def forward(self, x):
        self.total.copy_(self.total + x)
        return self.total * 2


def test_the_file_holds_the_first_value():
    model = Summing()
    data = lower(torch.export.export(model, (torch.zeros(4),)), "tosa-1.0+fp").to_executorch().buffer
    assert model.total.numpy().tobytes() in bytes(data)
