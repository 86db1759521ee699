import pytest
import torch
from torch import nn

import tosac
from toolkit import FLOAT, INTEGER, U55, U85, Net, build, decibels, draw, operators, settled
from tosac_serializer.tosa import read_tosa

Seq, Linear = nn.Sequential, nn.Linear


def tosa_graph(compiled, tmp_path):
    compiled.save(tmp_path)
    return read_tosa((tmp_path / "partition0.tosa").read_bytes())


def test_batch_norm_and_relu_cost_no_operator():
    model = settled(Seq(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()))
    assert operators(build(model, draw((1, 3, 8, 8)), INTEGER)) == {"CONV2D": 1, "RESCALE": 1}


def test_a_norm_is_not_folded_into_a_layer_that_something_else_reads():
    model = settled(Net(lambda conv, norm, x: norm(y := conv(x)) + y, nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))
    samples = draw((1, 3, 8, 8))
    assert decibels(model, build(model, samples, FLOAT), samples) > 100


def test_weights_have_a_scale_for_each_channel():
    """One scale for all, set by a huge weight on a silent input, would round every other weight to zero."""
    model = settled(Linear(16, 8, bias=False))
    model.weight[:2] = 0
    model.weight[0, 0] = 1000
    samples = [(x.index_fill(1, torch.tensor(0), 0),) for (x,) in draw((4, 16))]
    assert decibels(model, build(model, samples, INTEGER), samples) > 32


@pytest.mark.parametrize("size", [1e-12, 1e-4, 1e5, 1e12])
def test_the_size_of_the_values_does_not_matter(size):
    model = settled(
        Net(lambda a, b, x: (a(x) + x).relu() @ b(x).t(), Linear(8, 8, bias=False), Linear(8, 8, bias=False))
    )
    samples = [(x * size,) for (x,) in draw((4, 8))]
    assert decibels(model, build(model, samples, INTEGER), samples) > 28


def test_a_bias_that_dwarfs_the_weights_and_a_dead_layer():
    model = settled(Seq(Linear(4, 4), nn.ReLU(), Linear(4, 3)))
    model[0].bias.fill_(-50)
    model[2].weight.mul_(1e-9)
    samples = draw((2, 4))
    assert decibels(model, build(model, samples, U55, npu_compiler=True), samples) > 35


def test_least_error_widens_ranges_that_few_values_set():
    model, few, unseen = (
        settled(Seq(Linear(32, 32), nn.ReLU(), Linear(32, 8))),
        draw((1, 32)),
        draw((1, 32), count=60, seed=1),
    )
    scores = {
        method: decibels(model, build(model, few, INTEGER, calibration_method=method), unseen)
        for method in ("mse", "minmax")
    }
    assert scores["mse"] > scores["minmax"] + 2


def test_percentile_ignores_a_stray_value():
    samples = draw((1, 4, 100, 100))
    samples[0][0][0, 0, 0, 0] = 500
    model = settled(nn.Conv2d(4, 4, 1))
    scores = [
        decibels(model, build(model, samples, INTEGER, calibration_method=m), samples[1:])
        for m in ("percentile", "minmax")
    ]
    assert scores[0] > 30 > scores[1] + 10


def test_bias_correction_removes_the_drift_of_rounded_weights():
    model = settled(Linear(256, 16))
    samples = [(x * 0.05 + 3,) for (x,) in draw((32, 256))]
    compiled = build(model, samples, U85, weights="int4")
    drift = torch.stack([compiled(x) - model(x) for (x,) in samples]).mean((0, 1))
    assert drift.abs().max() < 0.02  # uncorrected, it is about 0.1


def with_an_outlier(layer, later=None):
    layer.weight[0] *= 40
    layer.bias[0] *= 40
    if later is not None:
        later.weight[0 if later.groups > 1 else (slice(None), 0)] /= 40


@pytest.mark.parametrize("groups", [1, 16])
def test_equalization_across_layers(groups):
    model = settled(Seq(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, groups=groups)))
    with_an_outlier(model[0], model[3])
    samples = draw((1, 8, 16, 16))
    on, off = (decibels(model, build(model, samples, INTEGER, equalize=flag), samples) for flag in (True, False))
    assert on > off + 8


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_equalization_around_a_norm(activations):
    layers = Linear(16, 32), Linear(16, 32), nn.LayerNorm(32, elementwise_affine=False)
    model = settled(Net(lambda a, b, norm, x: norm(a(x) + b(x))[..., 1:], *layers))
    with_an_outlier(model.parts[0])
    samples = draw((1, 40, 16))
    on, off = (
        decibels(model, build(model, samples, U85, equalize=flag, activations=activations, npu_compiler=True), samples)
        for flag in (True, False)
    )
    assert on > (off + 5 if activations == "int8" else 40)


def test_a_mask_sets_no_range():
    def masked(scores):
        return (scores + torch.full((6, 6), -1e9).triu(1)).softmax(-1)

    samples = draw((6, 6))
    compiled = build(settled(masked), samples, U55)
    assert decibels(masked, compiled, samples) > 32
    assert compiled(*samples[0]).triu(1).abs().max() == 0


@pytest.mark.parametrize("target", [INTEGER, U55])
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_calibration_leaves_off_still_masks(additive, target):
    def attend(q, keep):
        if additive:
            return (q @ q.mT / 3 + (1 - keep.float()) * -1e4).softmax(-1) @ q
        return nn.functional.scaled_dot_product_attention(q, q, q, keep.bool())

    samples = draw((2, 6, 8), lambda: torch.ones(1, 6, dtype=torch.long))
    padded = [(q, torch.tensor([[1, 1, 1, 0, 0, 0]])) for q, _ in samples]
    assert decibels(attend, build(settled(attend), samples, target), padded) > 24


def test_a_mask_sets_no_range_in_front_of_a_host_softmax():
    def attend(q):
        return (q @ q.mT / 3 + torch.full((6, 6), -3e38).triu(1)).softmax(-1) @ q

    samples = draw((2, 6, 8))
    compiled = build(settled(attend), samples, U55, activations="int16")
    assert compiled.report.host_ops
    assert decibels(attend, compiled, samples) > 45


def test_a_long_quiet_row_is_normalized():
    model = settled(nn.InstanceNorm2d(4))
    samples = [(x * torch.tensor([1, 0.1, 0.02, 0.01])[:, None, None],) for (x,) in draw((1, 4, 150, 151), count=2)]
    assert decibels(model, build(model, samples, U55, activations="int16", npu_compiler=True), samples) > 30


def test_a_channel_that_its_bias_kills_does_not_overflow():
    model, samples = settled(Seq(Linear(4, 4), nn.ReLU())), draw((5, 4))
    model[0].bias[0] = -1e9
    assert decibels(model, build(model, samples, U55), samples) > 30


def test_positions_are_not_computed_in_eight_bits():
    model, samples = settled(nn.functional.grid_sample), draw((1, 1, 64, 64), lambda: torch.rand(1, 4, 4, 2) * 2 - 1)
    compiled = build(model, samples, U85)
    assert "positions" in compiled.report.host_ops[0].reason
    assert decibels(model, compiled, samples) > 100


def test_low_scores_are_not_taken_for_a_mask():
    model, samples = settled(nn.Softmax(-1)), [(x * 3 - 1000,) for (x,) in draw((4, 40))]
    assert decibels(model, build(model, samples, U85, activations="int16"), samples) > 35


def test_a_dead_branch_does_not_amplify_a_small_one():
    samples = draw(lambda: torch.randn(40) * 1e-7, lambda: torch.zeros(40))
    assert decibels(torch.add, build(settled(torch.add), samples, U55, npu_compiler=True), samples) > 30


def test_an_embedding_keeps_rows_that_calibration_never_saw():
    model = settled(nn.Embedding(10, 4))
    model.weight[9] *= 5
    compiled = build(model, draw(lambda: torch.randint(0, 5, (3,))), U85)
    assert decibels(model, compiled, [(torch.tensor([9, 9, 8]),)]) > 35


def test_int4_weights(tmp_path):
    model, samples = settled(Seq(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16))), draw((1, 8, 9, 9))
    compiled = build(model, samples, U55, weights="int4", npu_compiler=True)
    assert {op.inputs[1].dtype for op in tosa_graph(compiled, tmp_path).ops if "CONV" in op.kind} == {"int4"}
    assert 16 < decibels(model, compiled, samples) < 30
    assert compiled.report.flash_bytes < build(model, samples, U55, npu_compiler=True).report.flash_bytes


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"overrides": {"2.0": "int16"}}, ["int8", "int16"]),
        ({"overrides": {"2": {"activations": "int16"}}}, ["int8", "int16"]),
        ({"overrides": {Linear: "int16"}}, ["int16", "int16"]),
        ({"overrides": {"Linear": "int16"}}, ["int16", "int16"]),
        ({"activations": "int16", "overrides": {"0": "int8"}}, ["int8", "int16"]),
    ],
)
def test_overrides(options, widths, tmp_path):
    model, samples = settled(Seq(Linear(8, 8), nn.Tanh(), Seq(Linear(8, 4)))), draw((3, 8))
    compiled = build(model, samples, U55, npu_compiler=True, **options)
    assert [op.inputs[0].dtype for op in tosa_graph(compiled, tmp_path).ops if op.kind == "CONV2D"] == widths
    assert decibels(model, compiled, samples) > 32


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (INTEGER, {"activations": "int16"}, "has no int16"),
        (INTEGER, {"overrides": {"0": "int4"}}, "int4 weights"),
        (U55, {"activations": "int16", "weights": "int4"}, "one of the two"),
        (U55, {"overrides": {"Lineal": "int16"}}, "Did you mean Linear"),
        (U55, {"overrides": {"0": "int32"}}, "int8, int16"),
    ],
)
def test_a_precision_that_is_not_there_is_an_error(target, options, message):
    with pytest.raises(tosac.TosacError, match=message):
        build(settled(Seq(Linear(4, 4))), draw((1, 4)), target, **options)


def test_int4_weights_clip_their_rare_extremes():
    model = settled(Linear(512, 8))
    model.weight.copy_(draw((8, 512))[0][0] ** 3 / 9 + draw((8, 512), seed=1)[0][0])
    steps = model.weight.abs().amax(1, True) / 7
    error = (model.weight / steps).round() * steps - model.weight
    unclipped_db = 10 * torch.log10(model.weight.square().sum() / error.square().sum())
    samples = draw((64, 512))
    assert decibels(model, build(model, samples, U85, weights="int4"), samples) > unclipped_db + 0.7


def test_a_recurrent_layers_steps_pool_their_ranges():
    model = settled(Net(lambda lstm, x: lstm(x)[0], nn.LSTM(4, 8)))
    compiled = build(model, draw((40, 1, 4), count=2), INTEGER, calibration_method="minmax")
    assert decibels(model, compiled, draw((40, 1, 4), seed=1)) > 22


def test_attention_keeps_a_long_tail_of_small_shares():
    def scores():
        return torch.randn(1, 8, 400).mul(0.2).index_fill(2, torch.tensor(0), 7)

    model, samples = settled(lambda s, v: s.softmax(-1) @ v), draw(scores, lambda: torch.rand(1, 400, 4) + 1)
    samples = [(s, v.index_fill(1, torch.tensor(0), 0)) for s, v in samples]
    assert decibels(model, build(model, samples, INTEGER), samples) > 25


def test_no_levels_are_spent_where_a_reader_is_flat():
    model, samples = settled(torch.tanh), draw(lambda: 40 * torch.randn(8, 64))
    assert decibels(model, build(model, samples, INTEGER), samples) > 35


def test_a_small_tensor_that_is_joined_to_a_large_one_stays_fine_for_its_other_readers():
    model = settled(lambda small, large: (torch.cat([small, large]), small.tanh()))
    samples = draw((4, 16), lambda: 100 * torch.randn(4, 16))
    assert decibels(model, build(model, samples, INTEGER), samples) > 30
