import math

import pytest
import torch
from torch.nn import functional as F

import tosac
from pt2e.helpers import quantize
from toolkit import U55, Net, assert_whole, draw


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_a_row_that_a_float_mask_hides(fill):
    model, heads = Net(F.scaled_dot_product_attention).eval(), (1, 2, 8, 16)
    samples = draw(heads, heads, lambda: torch.randn(heads) + 1, lambda: torch.full((8, 8), fill).triu(1))
    assert_whole(compiled := tosac.compile(quantize(model, samples), target=U55, npu_compiler=False))
    samples[0][3][:, 0] = fill
    torch.testing.assert_close(compiled(*samples[0])[:, :, 0], model(*samples[0])[:, :, 0], atol=0.1, rtol=0)
