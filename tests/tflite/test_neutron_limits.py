"""What Neutron would get wrong takes another form, or goes to the CPU."""

import pytest
import torch
from torch import nn

from judging import shipped, worst_decibels
from toolkit import Net, assert_whole, draw, operators, settled

NEUTRON = "neutron-imxrt700"
pytest.importorskip("tflite_micro")


def test_a_flat_row_that_calibration_never_saw_aborts_no_long_softmax():
    model = Net(lambda x: (x * 4).softmax(-1)).eval()
    compiled = shipped(model, draw((2, 1000)), NEUTRON)
    torch.testing.assert_close(compiled(torch.zeros(2, 1000)), torch.full((2, 1000), 1e-3))


@pytest.mark.parametrize("reduction", [torch.mean, torch.sum])
def test_a_narrow_clamp_after_a_sum(reduction):
    model = Net(lambda x: reduction(x, 1, True).flatten().clamp(0, 1e-3)).eval()
    samples = draw((8, 16, 4))
    assert worst_decibels(model, shipped(model, samples, NEUTRON), samples) > 20


class ByChannel(nn.Linear):
    def forward(self, x):
        scales = torch.linspace(0.002, 0.02, 6)
        weight = torch.fake_quantize_per_channel_affine(self.weight, scales, torch.zeros(6).int(), 0, -127, 127)
        return nn.functional.linear(x, weight, self.bias)


def test_a_linear_layer_with_trained_scales_for_its_channels_is_a_convolution():
    model, samples = settled(ByChannel(16, 6)), draw((3, 16))
    assert_whole(compiled := shipped(model, samples, NEUTRON))
    assert "FULLY_CONNECTED" not in operators(compiled)
    assert worst_decibels(model, compiled, samples) > 30
