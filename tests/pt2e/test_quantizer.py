import copy

import pytest

pytest.importorskip("torchao")

import torch
from torch import nn
from torch.nn import functional as F
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import tosac
from pt2e.helpers import IMAGE, TOKENS, U55, U85, Wired, draw, norm, quantize, small_cnn, sqnr
from tosac.pt2e import Quantizer


def write_through_view(x):
    y = x * 2
    y[:, :2] += 3
    return y.sigmoid()


def masked_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.ones(6, 6, dtype=torch.bool).tril())


def conv():
    return nn.Conv2d(4, 4, 1)


MODELS = {
    "cnn": (small_cnn, IMAGE),
    "second reader before a norm": (lambda: Wired(lambda c, n, x: n(y := c(x)) + y, conv(), norm()), IMAGE),
    "one conv, two norms": (lambda: Wired(lambda c, a, b, x: b(c(a(c(x)))), conv(), norm(), norm()), IMAGE),
    "shared linear": (lambda: Wired(lambda f, n, x: f(n(f(x))), nn.Linear(4, 4), norm(nn.BatchNorm1d)), (8, 4)),
    "unbatched conv": (lambda: nn.Sequential(nn.Conv1d(4, 4, 1), norm(nn.BatchNorm1d)), (4, 4)),
    "grouped deconv": (lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2, groups=2), norm()), IMAGE),
    "write through a view": (lambda: Wired(write_through_view), IMAGE),
    "chain": (lambda: Wired(lambda x: torch.where(x > 0, x, x.exp() - 1)), IMAGE),
    "hard sigmoid by hand": (lambda: Wired(lambda c, x: F.relu6(c(x) + 3) / 6, conv()), IMAGE),
    "concatenation": (lambda: Wired(lambda c, x: torch.cat([c(x).relu(), x, x], 1), conv()), IMAGE),
    "layer norm": (lambda: nn.Sequential(norm(nn.LayerNorm, 16), nn.Linear(16, 8)), TOKENS),
    "prelu": (lambda: nn.Sequential(conv(), norm(nn.PReLU)), IMAGE),
    "variance": (lambda: Wired(lambda x: x.var(-1)), TOKENS),
    "log softmax": (lambda: nn.LogSoftmax(-1), TOKENS),
    "causal attention": (lambda: Wired(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)), *[TOKENS] * 3),
    "masked attention": (lambda: Wired(masked_attention), *[TOKENS] * 3),
    "lstm": (lambda: nn.LSTM(16, 8, bidirectional=True), (2, 1, 16)),
    "gru": (lambda: nn.GRU(16, 8, 2, bias=False, batch_first=True), (1, 2, 16)),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_is_annotated_compiles_whole_and_matches_pytorch(name):
    build, *shapes = MODELS[name]
    model, samples = build(), draw(*shapes)
    compiled = tosac.compile(quantize(model, samples), target=U55, npu_compiler=False)
    assert (len(compiled.report.partitions), compiled.report.host_ops) == (1, ())
    assert sqnr(model(*samples[0]), compiled(*samples[0])) > 25


def grids(program):
    return [node for node in program.graph.nodes if ".quantize_per_tensor" in str(node.target)]


def test_no_grid_splits_what_the_npu_fuses():
    model = Wired(lambda a, b, x: (y := b(a(x).relu())) * (1.7 * y).sigmoid(), conv(), conv())
    quantized = [node.args[0].name for node in grids(quantize(model, draw(IMAGE)))]
    assert quantized == ["inputs_0", "relu", "conv2d_1", "mul_1"]


def test_a_rejected_operator_is_not_annotated():
    model, samples = Wired(lambda a, b, x: b(a(x).sort(-1)[0].sort(-2)[0]), conv(), conv()), draw(IMAGE)
    second = next(node for node in quantize(model, samples).graph.nodes if node.name == "sort_1")
    assert "quantize" not in str(second.args[0].target)


@pytest.mark.parametrize("key", ["layers.1", nn.Linear])
def test_an_override_leaves_a_module_in_float(key):
    model, samples = Wired(lambda c, f, x: f(c(x)), conv(), nn.Linear(8, 3)), draw(IMAGE)
    program = quantize(model, samples, Quantizer(U55, overrides={key: "float"}))
    compiled = tosac.compile(program, target=U55, npu_compiler=False)
    assert [each.module for each in compiled.report.host_ops] == ["layers.1"]
    assert sqnr(model(*samples[0]), compiled(*samples[0])) > 30


def test_an_override_widens_a_module():
    model, samples = Wired(lambda a, b, x: b(a(x)), conv(), nn.Tanh()), draw(IMAGE)
    program = quantize(model, samples, Quantizer(U85, overrides={nn.Tanh: "int16"}))
    compiled = tosac.compile(program, target=U85, npu_compiler=False)
    (partition,) = compiled.report.partitions
    assert (partition.inputs[0].dtype, partition.outputs[0].dtype) == ("int8", "int16")
    assert sqnr(model(*samples[0]), compiled(*samples[0])) > 30


def test_mistakes_are_explained():
    with pytest.raises(tosac.TosacError, match="computes in integers"):
        Quantizer("tosa-1.0+fp")
    with pytest.raises(tosac.TosacError, match="matches no module"):
        quantize(small_cnn(), draw(IMAGE), Quantizer(U55, overrides={"head": "float"}))
    with pytest.raises(tosac.TosacError, match="real inputs"):
        convert_pt2e(prepare_pt2e(torch.export.export(conv(), draw(IMAGE)[0]).module(), Quantizer(U55)))


def test_training_with_a_dynamic_batch_reaches_every_weight():
    layers = [nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4)]
    model, x = nn.Sequential(*layers), torch.randn(32, 16)
    exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    prepared = prepare_qat_pt2e(exported.module(), Quantizer(U55))
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 0.02), []
    for _ in range(30):
        optimizer.zero_grad()
        (loss := F.mse_loss(prepared(x[:20]), x[:20, :4])).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    assert all(parameter.grad.any() for parameter in prepared.parameters())
    assert len(prepared(x).unique()) < x[:, :4].numel()  # the results are on a grid
    converted = move_exported_model_to_eval(convert_pt2e(prepared))
    compiled = tosac.compile(converted, (x[:4],), target=U55, npu_compiler=False)
    assert not compiled.report.host_ops
    assert sqnr(converted(x[:4]), compiled(x[:4])) > 30


def test_training_with_batch_norms_folds_only_what_is_sound():
    model = Wired(lambda a, m, b, n, x: n(y := b(m(a(x)).relu())) + y, conv(), norm(), conv(), norm(eps=0.5))
    x = torch.randn(16, *IMAGE[1:])
    prepared = prepare_qat_pt2e(torch.export.export(copy.deepcopy(model), (x,)).module(), Quantizer(U55))
    for _ in range(60):  # the running statistics settle
        prepared(x), model(x)
    converted = move_exported_model_to_eval(convert_pt2e(prepared))
    compiled = tosac.compile(converted, (x,), target=U55, npu_compiler=False)
    assert (compiled.report.host_ops, compiled.report.partitions[0].operators["CONV2D"]) == ((), 2)
    assert sqnr(model.eval()(x), compiled(x)) > 25


def test_an_lstm_cell():
    model = Wired(lambda cell, x, h, c: cell(x, (h, c)), nn.LSTMCell(4, 4))
    samples = draw((8, 4), (8, 4), (8, 4))
    assert sqnr(model(*samples[0]), quantize(model, samples).module()(*samples[0])) > 25


def outlier_in_a_cnn():
    first, last = nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 1, groups=16)
    first.weight.data[3] *= 40
    last.weight.data[3] /= 40
    return nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), last), (1, 4, 16, 16)


def outlier_in_a_residual():
    first, linear, last = norm(nn.LayerNorm, 64), nn.Linear(64, 64), norm(nn.LayerNorm, 64)
    first.bias.data[3], last.weight.data[3] = 100, 0.01
    last.bias.data *= 0
    linear.weight.data[:, 3] /= 100
    return Wired(lambda a, b, c, x: c((y := a(x)) + b(y).mT.mT), first, linear, last), (1, 24, 64)


@pytest.mark.parametrize("make", [outlier_in_a_cnn, outlier_in_a_residual])
def test_outlier_channels_are_equalized_in_a_copy_of_the_weights(make):
    model, shape = make()
    *samples, new = draw(shape, count=9)
    expected = model.eval()(*new)
    plain = quantize(model, samples, Quantizer(U55, equalize=False))
    prepared = prepare_pt2e(torch.export.export(model, new).module(), Quantizer(U55))
    for sample in samples:
        prepared(*sample)
    program = torch.export.export(convert_pt2e(copy.deepcopy(prepared)), new)
    compiled = tosac.compile(program, target=U55)
    assert not compiled.report.host_ops and torch.equal(model(*new), expected) and sqnr(expected, prepared(*new)) > 90
    least = sqnr(expected, plain.module()(*new)) + 3
    assert sqnr(expected, program.module()(*new)) > least and sqnr(expected, compiled(*new)) > least


def test_complex_numbers_are_left_in_float():
    model, samples = Wired(lambda x: torch.fft.rfft(x.tanh()).abs().tanh()), draw((2, 8))
    compiled = tosac.compile(quantize(model, samples), target=U55, npu_compiler=False)
    assert [each.op for each in compiled.report.host_ops] == ["aten.fft_rfft.default", "aten.abs.default"]
    assert sqnr(model(*samples[0]), compiled(*samples[0])) > 30
