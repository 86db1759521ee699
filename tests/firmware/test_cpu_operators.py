"""Each kind of CPU operator in C, against the Python object."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tosac
from catalogue import EVERYWHERE, WITH_LOOKUPS, ids, signed_ids
from firmware_rig import assert_c_agrees
from toolkit import U55, Net, build, draw, settled

WINDOW = torch.hann_window(12)


def boxes():
    corners = torch.rand(30, 2)
    return torch.cat([corners, corners + 0.2 + torch.rand(30, 2)], 1)


def ranks(x):
    ends = (*x.topk(3, 0, largest=False), *x.kthvalue(2), *x.median(1), x.median(), x.argmax(), x.argmin(0))
    return *x.sort(dim=0, descending=True, stable=True), *x.topk(4), *ends, *x.cummax(1), *x.cummin(0)


def writes(x, i, y):
    reduced = [x.scatter_reduce(1, i, y, how, include_self=False) for how in ("sum", "prod", "mean", "amax", "amin")]
    rows = x.index_add(0, i[0, :2], x[:2], alpha=2), x.index_fill(1, i[1], -1), x.index_copy(0, i[0, :1], x[1:2])
    return x.scatter(1, i[:, :1], y), *reduced, *rows, x.index_put((i[0], i[1]), y[0], accumulate=True)


def spectra(x):
    bins = torch.stft(x, 12, 4, window=WINDOW, return_complex=True)
    whole = torch.fft.fft(x, norm="ortho"), torch.fft.rfft2(x.reshape(6, 10)), torch.fft.irfft(torch.fft.rfft(x, 31))
    return bins.abs(), torch.istft(bins * bins.conj() / (1 + bins.abs()), 12, 4, window=WINDOW), *whole


def selections(x):
    chosen = x[:, 0] > 0
    return x[chosen] * 2, chosen.nonzero(), x[chosen][:2].amax(1), x.masked_select(x > 1)


def after_a_mask(x):
    rows, labels = x[x[:, 0] > 0], x.argmax(1)
    totals = rows.sum(0), rows.mean(), rows.shape[0] + labels, 60 // labels[labels > 0]
    return (
        rows[:, 1].sort(descending=True),
        rows[:, [2, 0]],
        x[torch.where(x > 0)],
        *totals,
        labels.unique_consecutive(),
    )


def functions(x, y):
    library = x.atan(), x.atan2(y), x.hypot(y), x.expm1(), x.round(), x.fmod(y), x % y, x // y, x.copysign(-1)
    return *library, x.abs() ** y, torch.bucketize(x, torch.tensor([-1, 0, 0.5])), x.cumprod(1), (x * 9).long()


def integers(a, b):
    return a // (b + 1), a % (b + 1), a.fmod(b + 1), a & b, a ^ b, (a > b).any(0), a.cumsum(1), a.abs().amax(1), a == a


KINDS = {
    "ranks": (ranks, (5, 9)),
    "ranks_with_ties": (lambda x: ranks(x.round()), (5, 9)),
    "ranks_of_integers": (ranks, signed_ids(3, 5, 9)),
    "writes": (writes, (4, 6), ids(4, 4, 3), (4, 3)),
    "spectra": (spectra, (1, 60)),
    "selections": (selections, (7, 3)),
    "after_a_mask": (after_a_mask, (7, 3)),
    "shifts": (lambda x: (x << 3, x >> 2), signed_ids(1000, 9)),
    "bags": (nn.EmbeddingBag(10, 4), ids(10, 3, 5)),
    "functions": (functions, (4, 5), (4, 5)),
    "integers": (integers, signed_ids(1000, 4, 5), ids(9, 4, 5)),
    "suppression": (
        lambda b, s: (tosac.nms(b, s, 0.3, 8), tosac.nms(b, s.round(), 0.1, 40, min_score=0)),
        boxes,
        (30,),
    ),
    "specials": (lambda x: (x.log().sort(), (1 / x.relu()).amax(0), x.sqrt().clamp(0, 1), x.sqrt().argmax(1)), (4, 5)),
    "resize": (lambda x: (F.interpolate(x, (5, 11), mode="bilinear"), F.interpolate(x, (9, 3))), (1, 2, 4, 5)),
    "half": (lambda x: (x.round().half() * 2).float(), (4, 5)),
}


def on_the_cpu(model, *inputs):
    samples = draw(*inputs, count=3)
    outer = Net(lambda inner, *xs: inner(*xs), settled(model)).eval()
    return build(
        outer, samples, U55, npu_compiler=True, check=True, formats="c", overrides={"parts.0": "float"}
    ), samples


@pytest.mark.parametrize("name", KINDS)
def test_operators_that_only_the_cpu_has(name, tmp_path):
    compiled, samples = on_the_cpu(*KINDS[name])
    assert not compiled.report.partitions
    assert_c_agrees(compiled, samples, tmp_path)


@pytest.mark.parametrize("name", [*EVERYWHERE, *WITH_LOOKUPS])
def test_any_layer_can_be_kept_in_float(name, tmp_path):
    assert_c_agrees(*on_the_cpu(*(EVERYWHERE | WITH_LOOKUPS)[name]), tmp_path)


def test_suppression_keeps_the_best_of_boxes_that_overlap():
    corners = torch.tensor([[0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30], [0, 0, 10, 5], [40, 40, 41, 41.0]])
    scores = torch.tensor([0.8, 0.9, 0.3, 0.3, -math.inf])
    assert tosac.nms(corners, scores, 0.5, 5).tolist() == [1, 2, 3, -1, -1]
    assert tosac.nms(corners, scores, 0.7, 3, min_score=0.3).tolist() == [1, 0, -1]
    with pytest.raises(ValueError, match=r"boxes of \[N, 4\]"):
        tosac.nms(corners[None], scores, 0.5, 5)


def test_a_table_is_stored_in_the_integers_that_its_reader_takes():
    model, samples = settled(nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 2))), draw(ids(4000, 1, 16))
    assert 4000 * 64 < build(model, samples, U55, npu_compiler=True).report.flash_bytes < 4000 * 64 + 2048
