"""A quotient is as exact as its operands' rounding allows, however far its divisor lies below the greatest."""

import pytest
import torch

from toolkit import U55, U85, Net, assert_whole, build, draw

CHECKED = {"activations": "int16", "npu_compiler": True, "check": True}


@pytest.mark.parametrize("target", [U55, U85])
def test_a_quiet_row_over_its_own_peak(target):
    model = Net(lambda x: x / x.abs().amax(-1, keepdim=True)).eval()
    samples = draw((4, 32))
    compiled = build(model, samples, target, **CHECKED)
    x = samples[0][0] * torch.tensor([[1], [0.01], [0.001], [0]])
    assert_whole(compiled)
    torch.testing.assert_close(compiled.on("reference")(x), model(x).nan_to_num(0), atol=0.08, rtol=0)


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("bound", [1.0, 0.1])
def test_small_operands_beside_quotients_that_saturate(bound, target):
    model = Net(lambda x, y: (x / y).clamp(-bound, bound)).eval()
    compiled = build(model, draw((2, 32), (2, 32)), target, **CHECKED)
    x = torch.linspace(-1, 1, 32) * torch.tensor([[0.0005], [10]])
    y = torch.tensor([[0.0015 / bound], [-0.0001]]).repeat(1, 32)
    assert_whole(compiled)
    torch.testing.assert_close(compiled.on("reference")(x, y), model(x, y), atol=0.08 * bound, rtol=0)
