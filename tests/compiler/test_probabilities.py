"""A probability that a model returns can reach 0 and 1, whichever classes calibration saw."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tosac
from toolkit import KEEP_ON_THE_HOST, U55, U85, Net, OnTheHost, assert_whole, build, decibels, draw, settled

MICRO, NEUTRON = "tflite-micro", "neutron-imxrt700"
CLASSES = 4


def scene(label=None):
    """Channel c is bright where class c is. The last channel is always bright, so the input's range is whole."""
    x = torch.rand(1, CLASSES + 1, 4, 4) * 0.2
    x[0, -1] = 1
    if label is not None:
        x[0, label, :2] = 1
    return x


NOTHING = draw(scene, count=6)
ALL_BUT_THE_LAST = [draw(lambda seed=seed: scene(seed % 3), count=1, seed=seed)[0] for seed in range(6)]
THE_LAST = draw(lambda: scene(3), count=1, seed=9)[0]


def classifier(gain=14.0, bias=-8.0, boxes=0):
    layer = settled(nn.Conv2d(CLASSES + 1, boxes + CLASSES, 1))
    layer.weight[boxes:] = gain * torch.eye(CLASSES, CLASSES + 1)[..., None, None]
    layer.bias[boxes:] = bias
    return layer


def assert_reaches_one(model, samples, target, scores=lambda y: y, **options):
    compiled = build(model.eval(), samples, target, **options)
    outside = compiled.on("reference")
    assert scores(model(*THE_LAST)).max() > 0.95
    for sample in THE_LAST, samples[0]:
        torch.testing.assert_close(scores(outside(*sample)), scores(model(*sample)), atol=0.035, rtol=0)
    return compiled


def against_background(z):
    return torch.cat([z[:, :1] * 0.01, z], 1)


def by_hand(z):
    e = (z - z.amax(1, True)).exp()
    return e / e.sum(1, True)


def among_many(z, count):
    """With that many more classes, all of which are unlikely."""
    row = z[:, :, 0, 0] * 2 + 8
    return torch.cat([row, torch.zeros(1, count)], 1)


def peaks(z):
    heat = z.sigmoid().clamp(1e-4, 1 - 1e-4)
    return heat * (F.max_pool2d(heat, 3, 1, 1) >= heat - 0.1).float()


HEADS = {
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
    "by_tanh": lambda z: ((z / 2).tanh() + 1) / 2,
    "log_sigmoid": lambda z: F.logsigmoid(z).exp(),
    "by_exp": lambda z: 1 / (1 + (-z).exp()),
    "softmax": lambda z: against_background(z).softmax(1)[:, 1:],
    "log_softmax": lambda z: against_background(z).log_softmax(1).exp()[:, 1:],
    "logsumexp": lambda z: ((y := against_background(z)) - y.logsumexp(1, True)).exp()[:, 1:],
    "by_hand": lambda z: by_hand(against_background(z))[:, 1:],
    "any_class": lambda z: against_background(z).softmax(1)[:, 1:].sum(1),
    "cumsum": lambda z: against_background(z).softmax(1).flip(1).cumsum(1)[:, :-1],
    "cumsum_in_blocks": lambda z: among_many(z, 200).softmax(1).cumsum(1)[:, :8],
    "cumsum_after_a_sort": lambda z: among_many(z, 20).softmax(1).sort(1, descending=True).values.cumsum(1)[:, :2],
    "softsign": lambda z: (F.softsign(z * 2) + 1) / 2,
    "product": lambda z: z.sigmoid() * z.amax(1, True).sigmoid(),
    "best": lambda z: z.sigmoid().flatten(2).amax(2),
    "top_k": lambda z: z.sigmoid().flatten(1).topk(3).values,
    "top_k_of_logits": lambda z: z.flatten(1).topk(3).values.sigmoid(),
    "pooled": lambda z: z[:, :, :2].mean((2, 3)).sigmoid(),
    "resized": lambda z: F.interpolate(z, scale_factor=2.0, mode="bilinear").sigmoid(),
    "ensemble": lambda z: (z.sigmoid() + z.flip(3).sigmoid()) / 2,
    "peaks": peaks,
    "attention_pooling": lambda z: (z.sigmoid().flatten(2) * z.flatten(2).softmax(2)).sum(2),
    "linear_pooling": lambda z: ((p := z.sigmoid().flatten(2)) * p).sum(2) / (p.sum(2) + 1e-7),
    "pooling_by_class": lambda z: (z.sigmoid() * (w := z.softmax(1).clamp(1e-7, 1))).sum(3) / w.sum(3),
    "threshold_of_logits": lambda z: (z > 0).flatten(2).any(2).float(),
    "threshold": lambda z: (z.sigmoid() * z.flip(3).sigmoid() > 0.5).float(),
}


@pytest.mark.parametrize("target", [U85, MICRO])
@pytest.mark.parametrize("name", HEADS)
def test_a_class_is_found_though_calibration_held_none(name, target):
    assert_reaches_one(Net(lambda layer, x: HEADS[name](layer(x)), classifier()), NOTHING, target)


@pytest.mark.parametrize(("target", "width"), [(U55, "int8"), (U55, "int16"), (MICRO, "int16"), (NEUTRON, "int8")])
@pytest.mark.parametrize("name", ["sigmoid", "softmax"])
def test_on_every_target_and_in_both_widths(name, target, width):
    model = Net(lambda layer, x: HEADS[name](layer(x)), classifier())
    assert_whole(assert_reaches_one(model, NOTHING, target, activations=width))


@pytest.mark.parametrize("target", [U55, MICRO])
def test_a_log_probability_can_reach_zero(target):
    model = Net(lambda layer, x: against_background(layer(x)).log_softmax(1), classifier())
    assert_reaches_one(model, NOTHING, target, lambda y: y[:, 1:].exp())


@pytest.mark.parametrize("target", [U55, U85, MICRO, NEUTRON])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_log_sigmoid_reaches_both_ends(sign, target):
    model = Net(lambda layer, x: F.logsigmoid(layer(x)), classifier(14 * sign, -8 * sign))
    assert_reaches_one(model, NOTHING, target, torch.exp)


LOGARITHMS = {
    "joined": lambda z: torch.cat([F.logsigmoid(z), F.logsigmoid(z.flip(3))], 1),
    "averaged": lambda z: F.logsigmoid(z)[:, :, :2].mean((2, 3)),
    "added": lambda z: F.logsigmoid(z) + F.logsigmoid(z.flip(3)),
}


@pytest.mark.parametrize("name", LOGARITHMS)
def test_a_log_sigmoid_reaches_zero_through_later_steps(name):
    model = Net(lambda layer, x: LOGARITHMS[name](layer(x)), classifier())
    assert_reaches_one(model, NOTHING, U55, torch.exp)


GUARDED_LOGARITHMS = {
    "sigmoid": lambda z: (z.sigmoid() + 1e-6).log(),
    "product": lambda z: (z.sigmoid() * z.flip(3).sigmoid() + 1e-6).log(),
    "clamped_product": lambda z: (z.sigmoid() * z.flip(3).sigmoid()).clamp(min=1e-6).log(),
    "mean": lambda z: (z.sigmoid()[:, :, :2].mean((2, 3)) + 1e-6).log(),
}


@pytest.mark.parametrize("target", [U55, NEUTRON])
@pytest.mark.parametrize("name", GUARDED_LOGARITHMS)
def test_the_logarithm_of_a_probability_reaches_zero(name, target):
    model = Net(lambda layer, x: GUARDED_LOGARITHMS[name](layer(x)), classifier())
    assert_reaches_one(model, NOTHING, target, torch.exp)


WRITTEN_OUT = {
    "epsilon": lambda z: (e := z.exp()) / (e.sum(1, True) + 1e-7),
    "epsilon_that_matters": lambda z: (e := (z - 7).exp()) / (e.sum(1, True) + 1e-4),
    "peak_and_epsilon": lambda z: (e := (z - z.amax(1, True)).exp()) / (e.sum(1, True) + 1e-7),
    "reciprocal": lambda z: (e := z.exp()) * (1 / e.sum(1, True)),
}


@pytest.mark.parametrize("target", [U55, NEUTRON])
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_other_spellings_of_a_softmax_reach_one(name, target):
    model = Net(lambda layer, x: WRITTEN_OUT[name](F.pad(layer(x), (0, 0, 0, 0, 1, 0))), classifier())
    assert_reaches_one(model, NOTHING, target)


def test_a_softsign_that_the_cpu_computes_reaches_one():
    assert_reaches_one(Net(lambda layer, x: HEADS["softsign"](layer(x)), classifier()), NOTHING, NEUTRON)


@pytest.mark.parametrize("target", [U55, MICRO, NEUTRON])
def test_the_running_sum_of_a_softmax_reaches_one(target):
    model = Net(lambda layer, x: against_background(layer(x)).roll(-1, 1).softmax(1).cumsum(1), classifier())
    assert_reaches_one(model, NOTHING, target, lambda y: y[:, :-1])


def test_attention_pooling_without_int16_is_refused_until_it_can_reach_one():
    model = nn.Sequential(classifier(), OnTheHost(HEADS["attention_pooling"])).eval()
    with pytest.raises(tosac.TosacError, match="weighted mean of probabilities"):
        build(model, NOTHING, NEUTRON)
    assert_reaches_one(model, NOTHING, NEUTRON, overrides=KEEP_ON_THE_HOST)
    assert_reaches_one(model, ALL_BUT_THE_LAST, NEUTRON)


def test_a_probability_that_calibration_saw_only_high_can_reach_zero():
    model = Net(lambda layer, x: layer(x).sigmoid(), classifier(-14, 8))
    compiled = build(model, NOTHING, U55)
    assert compiled(*THE_LAST).min() < 0.01


def test_the_logits_of_a_sigmoid_on_the_cpu_reach_far_enough():
    model = nn.Sequential(classifier(), OnTheHost(torch.sigmoid))
    assert_reaches_one(model, NOTHING, U55, overrides=KEEP_ON_THE_HOST)


def test_a_wake_word_that_calibration_never_heard_is_smoothed_over_time():
    class Smoothed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = classifier()
            self.register_buffer("level", torch.zeros(1, CLASSES))

        def forward(self, x):
            self.level = 0.5 * self.level + 0.5 * self.layer(x).sigmoid().amax((2, 3))
            return self.level

    compiled = build(Smoothed().eval(), NOTHING, U55)
    assert [compiled(*THE_LAST).max() for _ in range(6)][-1] > 0.95


def yolo_v8(fine, coarse, x):
    both = torch.cat([fine(x).flatten(2), coarse(F.max_pool2d(x, 2)).flatten(2)], 2)
    boxes, classes = both.split([4, CLASSES], 1)
    return torch.cat([(boxes + torch.arange(20.0)) * 16, classes.sigmoid()], 1)


def yolo_v5(fine, coarse, x):
    rows = []
    for stride, y in (8, fine(x)), (16, coarse(F.max_pool2d(x, 2))):
        xy, wh, scores = y.permute(0, 2, 3, 1).sigmoid().split([2, 2, CLASSES], 3)
        cells = torch.arange(y.shape[3] * 2.0).reshape(-1, 2)
        rows.append(torch.cat([(xy * 2 + cells) * stride, (wh * 2) ** 2 * 10 * stride, scores], 3).flatten(1, 2))
    return torch.cat(rows, 1).mT


def detector(head):
    return Net(head, classifier(boxes=4), classifier(boxes=4)).eval()


@pytest.mark.parametrize("target", [U55, MICRO, NEUTRON])
@pytest.mark.parametrize("head", [yolo_v5, yolo_v8])
def test_scores_beside_boxes_get_scales_of_their_own(head, target):
    model = detector(head)
    compiled = assert_reaches_one(model, ALL_BUT_THE_LAST, target, lambda y: y[:, 4:])
    assert_whole(compiled)
    sample = ALL_BUT_THE_LAST[0]
    assert (compiled(*sample) - model(*sample)).abs().max() < 4


def test_one_score_among_many_coordinates_survives():
    model = Net(
        lambda layer, x: torch.cat([(y := layer(x))[:, :16] * 100, y[:, -1:].sigmoid()], 1), classifier(boxes=16)
    )
    assert_whole(assert_reaches_one(model, NOTHING, U55, lambda y: y[:, -1]))


def best_rows(*arguments):
    rows = yolo_v8(*arguments)[0].T
    return rows[rows[:, 4:].amax(1).topk(2).indices]


def suppressed(*arguments):
    rows = yolo_v8(*arguments)[0].T
    scores = rows[:, 4:].amax(1)
    return scores[tosac.nms(rows[:, :4], scores, 0.5, 2)[:1]]


@pytest.mark.parametrize(
    ("head", "scores"),
    [
        (best_rows, lambda y: y[:, 4:]),
        (suppressed, lambda y: y),
        (lambda *arguments: yolo_v8(*arguments).repeat(1, 1, 8).flatten(), lambda y: y[640:]),
    ],
    ids=["best_rows", "suppressed", "flattened"],
)
def test_scores_survive_where_no_port_can_have_their_scales(head, scores):
    assert_reaches_one(detector(head), ALL_BUT_THE_LAST, U85, scores)


def test_each_method_keeps_its_scores():
    model, plain = detector(yolo_v8), Net(lambda layer, x: layer(x).sigmoid(), classifier()).eval()
    methods = {"detect": (model, NOTHING[0], NOTHING), "classify": (plain, NOTHING[0], NOTHING)}
    compiled = tosac.compile_methods(methods, target=U55, check=False)
    torch.testing.assert_close(compiled["detect"](*THE_LAST)[:, 4:], model(*THE_LAST)[:, 4:], atol=0.035, rtol=0)
    torch.testing.assert_close(compiled["classify"](*THE_LAST), plain(*THE_LAST), atol=0.035, rtol=0)


def test_channels_that_are_noise_do_not_cost_the_others_their_scales():
    layer = settled(nn.Conv2d(8, 12, 1))
    layer.weight[:4] *= 3000
    layer.weight[4:8] *= 10
    layer.weight[8:], layer.bias[8:] = 0, 0
    layer.weight[8:, 6:, 0, 0] = torch.tensor([10.0, -10.0])
    samples = draw((1, 8, 6, 6), count=8)
    for (x,) in samples:
        x[:, 7] = x[:, 6] + 0.005 * x[:, 7]
    compiled = build(layer, samples, U55)
    assert (compiled(*samples[0]) - layer(*samples[0]))[:, 4:8].abs().max() < 1


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: layer(x).sigmoid() * x[:, :CLASSES],
        lambda layer, x: F.conv2d(layer(x).sigmoid(), torch.arange(-4.0, 4).reshape(2, CLASSES, 1, 1)),
        lambda layer, x: layer(x).sigmoid() * 640,
    ],
    ids=["gate", "before_a_layer", "coordinate"],
)
def test_a_sigmoid_that_is_no_probability_keeps_its_calibrated_range(function):
    model = Net(function, classifier()).eval()
    assert decibels(model, build(model, NOTHING, U55), NOTHING) > 28


def test_tiny_logits_keep_their_precision_for_their_other_readers():
    model = Net(lambda layer, x: ((y := layer(x)), y.sigmoid()), classifier(0.1, 0)).eval()
    assert decibels(model, build(model, NOTHING, U55), NOTHING) > 28


def test_a_flat_softmax_is_neither_rounded_away_nor_kept_from_one():
    model = Net(lambda x: x.softmax(-1))
    samples = draw((2, 1000))
    compiled = build(model, samples, U55, npu_compiler=True)
    assert decibels(model, compiled, samples) > 25
    assert compiled(samples[0][0].index_fill(1, torch.tensor([7]), 15))[:, 7].min() > 0.99


@pytest.mark.parametrize(("target", "width", "classes"), [("tflite", "int16", 300), (MICRO, "int8", 4100)])
def test_a_softmax_that_is_too_long_for_the_target_reaches_one(target, width, classes):
    def head(layer, x):
        z = layer(x)[:, :, 0, 0] * 2 + 8
        return torch.cat([z, z[:, :1].expand(1, classes) * 0.01], 1).softmax(1)

    assert_reaches_one(Net(head, classifier()), NOTHING, target, activations=width)


@pytest.mark.parametrize("target", [U55, MICRO])
def test_a_probability_that_is_rounded_to_a_byte_reaches_255(target):
    model = Net(lambda layer, x: (layer(x).sigmoid() * 255).round().to(torch.uint8), classifier())
    assert_reaches_one(model, NOTHING, target, lambda y: y / 255)


@pytest.mark.parametrize("target", [U55, MICRO])
def test_attention_pooling_over_many_frames_keeps_its_small_terms(target):
    model = Net(lambda scores, attention: (scores.sigmoid() * attention.softmax(-1)).sum(-1)).eval()
    samples = draw(lambda: torch.randn(4, 100) - 2, (4, 100))
    assert decibels(model, build(model, samples, target), samples) > 28
