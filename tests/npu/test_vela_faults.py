"""Each form that Vela miscompiles gives an exact stream at the first try, with no help from the compile's check."""

import importlib.metadata

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tosac
from tangled_models import verdict_on
from toolkit import U55, U85, Net, assert_whole, build, draw, settled
from tosac.passes.choices import RewriteCandidate

U65 = "ethos-u65-256"


def twins(first, second, x):
    return first(x), second(x.flip(1))


def with_equal_weights():
    """The results have one range too, because a bias is only moved to another channel."""
    model = settled(Net(twins, nn.Conv2d(1, 2, 1), nn.Conv2d(1, 2, 1)))
    for layer, bias in zip(model.parts, ([0.0, 1.0], [1.0, 0.0]), strict=True):
        layer.weight.fill_(0.5)
        layer.bias.copy_(torch.tensor(bias))
    return model


def case(model, *shapes, on=U55, bits=8, **options):
    model = model() if model is with_equal_weights else settled(model)
    return model, shapes, on, {"activations": f"int{bits}", "calibration_method": "minmax", **options}


def after(function, layer):
    return Net(lambda layer, x: layer(function(x)), layer)


IMAGE = (1, 8, 7, 9)
STEERED_AROUND = {
    "mean_in_48_bits": case(lambda x: x.mean(-1), (3, 40), on=U85, bits=16),
    "norm_in_48_bits": case(nn.LayerNorm(40), (1, 5, 40), on=U85, bits=16),
    "slice_before_a_maximum": case(lambda x: x[..., 3:].amax(-1), (1, 20, 9)),
    "slice_before_a_softmax": case(lambda x: x[:, 2:].softmax(-1), (1, 9, 14), on=U85),
    "maximum_into_a_join": case(lambda x, y: torch.cat([y, x.amax(-1, True)], -1), (1, 6, 9), (1, 6, 3), on=U85),
    "slice_before_a_product": case(lambda x: x[..., 5:] @ x[..., :5].mT, (2, 7, 10), on=U65),
    "product_into_a_pad": case(lambda x: F.pad(x @ x.mT, (1, 2)), (2, 7, 5)),
    "two_tables_in_a_chain": case(
        Net(lambda cell, x: cell(x)[0], nn.LSTM(5, 8, batch_first=True)), (1, 2, 5), on=U85, bits=16
    ),
    "widening_rescale": case(lambda x: x * (F.max_pool2d(x, 3, 1, 1) == x), (1, 8, 9, 11), on=U85, bits=16),
    "long_padding": case(nn.Conv1d(16, 16, 259, padding=129), (1, 16, 280)),
    "pad_of_stored_zeros": case(
        after(lambda x: F.pad(x, (1, 1, 1, 1), value=0.5), nn.Conv2d(8, 4, 3)), lambda: torch.rand(IMAGE)
    ),
    "slice_before_a_padded_batch": case(after(lambda x: x[:, :, 2:, 3:], nn.Conv2d(4, 4, 3, padding=1)), (2, 4, 8, 9)),
    "slice_before_a_long_dilation": case(
        after(lambda x: x[:, :, 2:, 3:], nn.Conv2d(4, 4, 3, padding=3, dilation=3)), (1, 4, 12, 13), on=U85
    ),
    "slice_before_a_wide_rescale": case(lambda x: x[:, 2:] / (x[:, :-2].abs() + 0.5), (3, 8, 5)),
    "slice_before_a_comparison": case(lambda x, y: x[..., 3:] > 3 * y, (3, 7, 9), (3, 7, 6)),
    "slice_before_a_fifth_axis": case(
        lambda x, y: x[:, 2:5][None] + y, (2, 8, 6, 5), (2, 2, 3, 6, 5), on=U85, layout="pytorch"
    ),
    "phase_of_padding": case(nn.Conv2d(4, 4, 3, padding=(4, 1), dilation=(3, 1)), (1, 4, 2, 9)),
    "double_broadcast": case(lambda x, y: (x.flatten(), x[:, None] * y[None]), (6, 4), (5, 4)),
    "first_scalar_at_rank_five": case(lambda x: F.normalize(x, dim=-1), (1, 4, 6, 2, 9), on=U65, bits=16),
    "select_of_a_reshaped": case(lambda x: torch.where(x > x.flip(1), x, 2 * x.flip(1)), (2, 3, 13, 10), on=U85),
    "reduction_of_a_reshaped": case(lambda x: x.mean(-1).amax(-1), (2, 3, 5, 6)),
    "returned_and_transposed": case(lambda x: (y := x.amax(1), y @ y.mT), (3, 4, 5)),
    "returned_reshaped_and_transposed": case(
        lambda q, k, c: (y := k + c, q @ y.mT), (1, 4, 1, 16), (1, 4, 1, 16), (1, 4, 12, 16), on=U85, layout="pytorch"
    ),
    "equal_weights": case(with_equal_weights, (1, 1, 4, 4)),
}
# These are lowered in another way from the start.
NEVER_EMITTED = {
    "residual_sum": case(Net(lambda layer, x: layer(x) + x, nn.Conv2d(8, 8, 3, padding=1)), IMAGE),
    "residual_difference": case(Net(lambda layer, x: x - layer(x), nn.Conv2d(8, 8, 1)), IMAGE, on=U65, bits=16),
    "sum_of_unlike_ranges": case(lambda x, y: x * 1e-5 + y, IMAGE, IMAGE),
    "maximum_of_unlike_ranges": case(lambda x, y: torch.maximum(x.sigmoid(), y), IMAGE, IMAGE),
    "minimum": case(lambda x: x.amin(-1), (1, 6, 10)),
    "minimum_at_rank_five": case(lambda x: x.amin(-1), (2, 2, 3, 4, 5), on=U65),
    "softmax": case(nn.Softmax(-1), (8, 60), on=U85),
}


def stream_is_exact(model, shapes, target, options):
    samples = draw(*shapes, count=3)
    compiled = build(model, samples, target, npu_compiler=True, **options)
    assert_whole(compiled)
    results = ([compiled.on(runtime)(*x) for x in samples] for runtime in ("npu", "reference"))
    return all(map(torch.equal, *map(torch.utils._pytree.tree_leaves, results)))


@pytest.mark.parametrize("name", STEERED_AROUND | NEVER_EMITTED)
def test_the_first_stream_is_exact(name):
    assert stream_is_exact(*(STEERED_AROUND | NEVER_EMITTED)[name])


@pytest.mark.skipif(not importlib.metadata.version("ethos-u-vela").startswith("5.2."), reason="These are 5.2's faults")
@pytest.mark.parametrize("name", STEERED_AROUND)
def test_the_plain_form_is_miscompiled(name, without_steering, monkeypatch):
    monkeypatch.setattr(
        "tosac.targets.ethos_u.rewrites.convolutions.gather_taps", lambda *_: iter([RewriteCandidate("", bool)])
    )
    monkeypatch.setattr("tosac.passes.simplify.drop_idle_taps", lambda graph: graph)
    try:
        assert not stream_is_exact(*STEERED_AROUND[name])
    except tosac.TosacError as error:
        assert "command stream cannot run" in str(error) or "Vela crashed" in str(error)


def test_a_camera_before_a_patch_embedding():
    pixels = draw(lambda: torch.randint(256, (1, 16, 16, 3), dtype=torch.uint8), count=3)
    model, example = settled(nn.Conv2d(3, 6, 4, 4)), torch.zeros(1, 3, 16, 16)
    compiled = tosac.compile(
        model, example, target=U55, calibration=pixels, pixel_input=True, mean=0, std=1, check=False
    )
    assert torch.equal(compiled.on("npu")(*pixels[0]), compiled.on("reference")(*pixels[0]))


@pytest.mark.parametrize("seed", [*range(36), 76, 234, 288, 937, 1905])
def test_tangled_models(seed):
    assert verdict_on(seed) == "exact"
