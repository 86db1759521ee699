"""Small models in which something is dead, constant, flat or far out of scale."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tosac
from judging import LITERT, MICRO, assert_right_and_whole, on_targets, shipped, worst_decibels
from planted_faults import plant
from toolkit import FLOAT, U55, U85, Net, build, draw, settled
from tosac.targets.ethos_u.vela import Vela, VelaFault, VelaTimeout
from tosac_serializer.tosa import read_tosa


def large(*shape, gain=60.0, shift=128.0):
    return lambda: torch.randn(shape) * gain + shift


def overwritten(norm, x):
    y = x * 1.5
    y[:, :, 0::3] = 1.25
    return norm(y + y) + x


def filled_through_copies(x):
    y = x * 2
    copies = y.expand(3, 4, 6)
    copies[:, :, :2].zero_()
    copies[1:, 3].fill_(1.5)
    return copies + y


CASES = {
    "all_of_a_tensor_is_overwritten": ([FLOAT, MICRO], Net(overwritten, nn.BatchNorm3d(4)), (3, 4, 1, 4, 4)),
    "a_fill_through_an_expanded_tensor": ([FLOAT, U55], filled_through_copies, (1, 4, 6)),
    "flat_rows_with_an_offset": (
        [FLOAT, LITERT],
        Net(lambda norm, x: norm(torch.cat([x] * 9, 1)), nn.LayerNorm(9)),
        large(50, 1),
    ),
    "a_narrow_clamp_after_copies": (
        [U55, MICRO],
        lambda x: (F.pad(x.relu(), (2, 0), value=1.0).clamp(0, 1e-4), x * x),
        lambda: torch.randint(-9, 9, (1, 31)) * 1.1,
    ),
    "the_sign_of_a_far_negative_tail": (
        [FLOAT],
        lambda x: tuple(F.normalize(each(x), dim=0) for each in (F.softplus, F.mish)),
        large(1, 64, gain=2, shift=-15),
    ),
    "a_scalar_of_rank_five": ([U55], lambda x: x.masked_fill(torch.arange(3) % 2 == 0, -1.0), (1, 257, 1, 5, 3)),
}


@on_targets(CASES)
def test_right_and_whole(target, case):
    assert_right_and_whole(target, *case)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.softmax(-1), lambda x: (x.sigmoid() + x.tanh(), x + x.flip(1))],
    ids=["softmax", "sigmoid_and_tanh"],
)
def test_exponentials_of_a_coarse_int16_grid(function):
    assert_right_and_whole(MICRO, function, large(40, 9, gain=1e5, shift=0), activations="int16")


def attention_with_little_focus(rows):
    return nn.functional.scaled_dot_product_attention(rows / 20, rows / 20, rows)


WIDE_LAYERS = {
    "linear": nn.Linear(12, 12),
    "convolution": nn.Conv2d(12, 6, 3),
    "depthwise": nn.Conv2d(12, 12, 3, groups=12),
    "matmul": lambda x: x @ x.flip(1),
    "attention": lambda x: attention_with_little_focus(x.reshape(1, 1, 144, 12)),
    "group_norm": nn.GroupNorm(3, 12),
    "sum": lambda x: x.sum(2),
    "mean": lambda x: x.mean(1),
    "add": lambda x: x + x.flip(1),
    "add_a_little": lambda x: x + x.flip(1) * 1e-3,
    "subtract_from_a_number": lambda x: 0.1 - x,
    "multiply": lambda x: x * x.flip(1),
    "pool": nn.AvgPool2d(2),
    "resize": nn.Upsample(scale_factor=2, mode="bilinear"),
}


@pytest.mark.filterwarnings("ignore::tosac.TosacWarning")
@pytest.mark.parametrize("target", [LITERT, MICRO])
@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_results_far_beyond_a_clamp_saturate(name, activations, target):
    pytest.importorskip("tflite_micro" if target == MICRO else "ai_edge_litert")
    layer, bound = settled(WIDE_LAYERS[name]), 1e-8
    ((x,),) = draw(large(1, 12, 12, 12, gain=5, shift=0), count=1)
    model = Net(lambda layer, x: layer(x).clamp(0, bound), layer).eval()
    compiled = tosac.compile(model, x, target=target, calibration=[x], activations=activations, check=False)
    wide = layer(x).detach()
    is_far = wide.abs() > 0.2 * wide.std()
    torch.testing.assert_close(compiled(x)[is_far], wide.clamp(0, bound)[is_far], atol=bound / 50, rtol=0)


@pytest.mark.parametrize("layer", [nn.Softmax(-1), nn.LayerNorm(128)], ids=["softmax", "norm"])
def test_a_tile_that_holds_only_a_constant(layer):
    prompt = torch.randn(1, 48, 128, generator=torch.Generator().manual_seed(0))
    model = Net(lambda layer, x: layer(torch.cat([prompt, x, x.sigmoid()], 1)).amax(-1), layer)
    assert_right_and_whole(U55, model, (1, 16, 128), optimize="sram", layout="pytorch")


@pytest.mark.parametrize("target", [U55, MICRO])
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_small_input_keeps_its_grid_when_a_part_of_it_joins_its_norm(activations, target):
    model = Net(lambda norm, x: torch.cat([norm(x), x[:2]]), nn.RMSNorm(384))
    assert_right_and_whole(target, model, large(6, 384, gain=1e-3, shift=0), activations=activations)


def constant_part(x):
    return torch.cat([x, torch.full_like(x, 1.25)])[1:]


def all_overwritten(x):
    y = x * 2
    y[0:3:2] = 1.25
    return y


@pytest.mark.parametrize("target", [FLOAT, U55, MICRO])
@pytest.mark.parametrize("constant", [constant_part, all_overwritten])
@pytest.mark.parametrize(
    "on_host", [lambda c, x: torch.igamma(c, x.abs()), lambda c, x: torch.igamma(c, c) + x], ids=["one", "all"]
)
def test_a_host_operand_turns_out_to_be_constant(on_host, constant, target, tmp_path):
    model, samples = Net(lambda x: on_host(constant(x), x) * 2).eval(), draw((1, 31))
    shipped(model, samples, target).save(tmp_path)
    loaded = tosac.load(tmp_path)
    assert "igamma" in loaded.report.host_ops[0].op
    assert worst_decibels(model, loaded, samples) > 25


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("steepness", [1e4, 1e6, 1e10])
@pytest.mark.parametrize("kernel", [1, 25])
def test_a_steep_channel_leaves_the_grid_of_the_others_alone(kernel, steepness, activations):
    layer = settled(nn.Conv2d(2, 2, kernel, groups=2, bias=False)).requires_grad_(False)
    layer.weight.sign_().mul_(torch.tensor([steepness, 1e-2]).view(2, 1, 1, 1) / kernel)
    model, gains = Net(lambda layer, x: layer(x).clamp(-1, 1), layer).eval(), torch.tensor([0.0, 30.0]).view(2, 1, 1)
    samples = draw(lambda: torch.randn(1, 2, 32, 32) * gains)
    compiled = shipped(model, samples, MICRO, equalize=False, activations=activations)
    assert worst_decibels(model, compiled, samples) > 28
    if (kernel, activations) == (1, "int8"):
        assert not compiled.report.host_ops


def test_an_output_channel_that_barely_varies():
    layer = settled(nn.Conv2d(3, 4, 3)).requires_grad_(False)
    layer.weight[0] *= 1e-7
    assert_right_and_whole(MICRO, Net(lambda layer, x: layer(x).square(), layer), (1, 3, 24, 24))


@pytest.mark.parametrize("target", [U85, MICRO])
def test_a_layer_without_weights_keeps_its_bias(target):
    layer, samples = nn.Linear(3, 2).requires_grad_(False), draw(large(5, 3))
    layer.weight.zero_(), layer.bias.copy_(torch.tensor([0.2, -0.1]))
    torch.testing.assert_close(build(layer, samples, target)(*samples[0]), layer(*samples[0]), atol=2e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*expanded tensors is deprecated")
@pytest.mark.parametrize("target", [FLOAT, U85, MICRO])
@pytest.mark.parametrize("mask", [torch.eye(3, 6) > 0, torch.arange(6) % 2 == 0, torch.tensor(False)])
def test_a_masked_fill_of_an_expanded_tensor_reaches_every_copy(mask, target):
    def function(x):
        row = x * 2
        return row.expand(3, 6).masked_fill_(mask, -1.0) + x, row

    assert_right_and_whole(target, Net(function), (1, 6))


@pytest.mark.filterwarnings("ignore:.*expanded tensors is deprecated")
def test_another_write_to_an_expanded_tensor_is_refused():
    model = Net(lambda x: (x * 2).expand(3, 4).index_fill_(0, torch.tensor([1]), 0.0))
    with pytest.raises(tosac.TosacError, match="index_fill_ writes to an expanded tensor"):
        build(model, draw((1, 4)), FLOAT)


def test_a_layer_that_vela_fails_on_is_kept_apart(monkeypatch):
    def crash(_):
        raise VelaFault("Vela crashed")

    model = Net(lambda layer, x: layer(x).amax(-1), nn.Linear(6, 9))
    assert not notes_of_layers_kept_apart(assert_right_and_whole(U55, model, (1, 20, 6)))
    plant(monkeypatch, crash)
    assert len(notes_of_layers_kept_apart(assert_right_and_whole(U55, model, (1, 20, 6)))) == 1


def notes_of_layers_kept_apart(compiled):
    return [line for line in str(compiled.report).splitlines() if "kept apart" in line]


def assert_kept_apart_on_vela_5_2(compiled):
    """Another version may not have the fault."""
    if importlib.metadata.version("ethos-u-vela").startswith("5.2."):
        assert notes_of_layers_kept_apart(compiled)


def test_a_layer_that_crashes_vela_is_kept_apart(monkeypatch):
    monkeypatch.setattr("tosac.targets.ethos_u.vela_faults.fences._adds_or_drops_a_fifth_axis", lambda op: False)
    spread = nn.ConvTranspose3d(12, 3, (2, 1, 2), (3, 3, 4), (2, 0, 1), (2, 2, 2))
    model = Net(lambda spread, x: F.max_pool3d(spread(x), (2, 5, 5), 4, (1, 2, 2), 2), spread)
    compiled = assert_right_and_whole(U55, model, (1, 12, 5, 5, 5), activations="int16", floor=50)
    assert_kept_apart_on_vela_5_2(compiled)


def test_a_layer_that_vela_gives_up_on_is_kept_apart():
    model = Net(lambda layer, x: (lambda y: y.mT @ y)(layer(x)), nn.Conv2d(6, 6, (3, 5), 3))
    compiled = assert_right_and_whole(U85, model, (1, 6, 12, 13), activations="int16", floor=35)
    assert_kept_apart_on_vela_5_2(compiled)


def test_a_vela_that_crashes_on_anything_is_no_fault_of_a_layer(monkeypatch):
    def crash(*_):
        raise VelaFault("Vela crashed")

    monkeypatch.setattr(Vela, "run", crash)
    with pytest.raises(VelaFault):
        build(Net(lambda x: (x + x.flip(1)).tanh()), draw((2, 8)), U55, npu_compiler=True)


def test_a_layer_that_is_too_long_for_vela_moves_to_the_host(monkeypatch):
    run = Vela.run

    def impatient(vela, tosa, *arguments):
        if len(read_tosa(tosa).ops) > 1000:
            raise VelaTimeout("Vela did not finish")
        return run(vela, tosa, *arguments)

    monkeypatch.setattr(Vela, "run", impatient)
    model, samples = Net(lambda layer, x: layer(x * 2)[0], nn.LSTM(4, 4)).eval(), draw((64, 1, 4), count=2)
    compiled = shipped(model, samples, U55)
    assert ["Vela did not finish" in op.reason for op in compiled.report.host_ops] == [True]
    assert worst_decibels(model, compiled, samples) > 30
