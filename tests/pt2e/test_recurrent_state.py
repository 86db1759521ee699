"""State in buffers survives the quantizer."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from toolkit import U55, draw, settled
from tosac.pt2e import Quantizer


class Streaming(nn.Module):
    def __init__(self, layer, shape):
        super().__init__()
        self.layer = layer
        self.register_buffer("h", torch.zeros(shape))
        self.register_buffer("c", torch.zeros(shape))

    def forward(self, x):
        has_a_cell = isinstance(self.layer, nn.LSTM | nn.LSTMCell | Joining)
        result = self.layer(x, (self.h, self.c) if has_a_cell else self.h)
        state = result[1] if isinstance(self.layer, nn.RNNBase) else result
        if has_a_cell:
            self.c.copy_(state[1])
            state = state[0]
        self.h.copy_(state)
        return state * 2


class Joining(nn.Module):
    """Its states first meet in a list, on the CPU."""

    class OnTheCpu(nn.Module):
        def forward(self, parts):
            return torch.cat(parts, 1)

    def __init__(self):
        super().__init__()
        self.join, self.linear = self.OnTheCpu(), nn.Linear(16, 8)

    def forward(self, x, state):
        return self.linear(self.join(state)) + x, x * 3


LAYERS = {
    "lstm_cell": (nn.LSTMCell(8, 8), (1, 8)),
    "gru_cell": (nn.GRUCell(8, 8), (1, 8)),
    "rnn_cell": (nn.RNNCell(8, 8), (1, 8)),
    "lstm": (nn.LSTM(8, 8), (1, 8)),
    "batched_gru": (nn.GRU(8, 8), (1, 1, 8)),
    "batched_rnn": (nn.RNN(8, 8), (1, 1, 8)),
    "joined_on_the_cpu": (Joining(), (1, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_recurrent_layer_keeps_its_state(name):
    layer, shape = LAYERS[name]
    model, frames = settled(Streaming(layer, shape)), draw(shape, count=24)
    quantizer = Quantizer(U55, overrides={Joining.OnTheCpu: "float"} if name == "joined_on_the_cpu" else None)
    prepared = prepare_pt2e(torch.export.export(settled(model), frames[0]).module(), quantizer)
    for frame in frames:
        prepared(*frame)
        model(*frame)
    converted = convert_pt2e(prepared)
    expected, actual = (torch.cat([run(*frame) for frame in frames]) for run in (model, converted))
    assert (expected - actual).norm() < 0.04 * expected.norm()
