"""Each lowering, on LiteRT and TFLite Micro, against PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tosac_schemas.graph import DType

ALL = ("float", "int8", "int16", "micro", "micro-int16", "neutron")
IMAGE, ROWS, FIVE, SIX = (1, 4, 6, 7), (2, 5, 16), (2, 3, 2, 3, 4), (2, 3, 2, 3, 2, 3)
_draw = torch.Generator().manual_seed(1)
POSITIVE, OTHER = (torch.rand(ROWS, generator=_draw) + 0.5 for _ in range(2))
LEVELS, OTHER_LEVELS = (torch.randint(-4, 5, ROWS, generator=_draw) for _ in range(2))
BYTES = torch.randint(0, 256, IMAGE, generator=_draw).to(torch.uint8)
TABLE = torch.randn(9, 8, generator=_draw)


def case(model, *inputs, but=""):
    """`but` names the modes that leave some of it on the CPU."""
    return model, inputs, but.split()


CASES = {
    "arithmetic": case(lambda a, b: (a + b, a - b, a * b, torch.maximum(a, b), torch.minimum(a, b)), ROWS, ROWS),
    "scalars": case(lambda x: (x + 2, 2 - x, x * -0.3, x * 4 + 1, 1 - x * 3, -x, x / 7), ROWS),
    "broadcast_both": case(lambda a, b: a - b, (2, 1, 5), (1, 3, 5)),
    "broadcast_rank_6": case(lambda a, b: a * b, SIX, (2, 1, 2, 1, 2, 1)),
    "rank_0": case(lambda x: (x.sum() * 2).sigmoid(), POSITIVE[0, 0, :2] - 0.6),
    "clamps": case(lambda x: (x, x.relu(), F.relu6(x * 4), x.clamp(-0.5, 0.7), x.clamp(max=0.2)), ROWS),
    "squashes": case(lambda x: (x.sigmoid(), x.tanh(), F.silu(x), x.softmax(1)), ROWS),
    "piecewise": case(lambda x: (F.hardswish(x), F.hardsigmoid(x), F.leaky_relu(x, 0.2), x.abs()), ROWS),
    "rsqrt": case(torch.rsqrt, POSITIVE),
    "tables": case(
        lambda x: (x.exp(), x.log(), x.sqrt(), x.sin(), x.cos(), 1 / x, x**1.5), POSITIVE, but="micro-int16 neutron"
    ),
    "gelu": case(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), x.erf()), ROWS, but="micro-int16 neutron"),
    "divide": case(torch.div, POSITIVE, OTHER, but="neutron"),
    "compare_numbers": case(lambda x: (x > 0.5, x >= 1.5, x < -1.5, x <= 2.5, x == 0), LEVELS.float(), but="neutron"),
    "compare_tensors": case(lambda a, b: (a > b, a <= b), LEVELS.float(), OTHER_LEVELS * 2 + 0.5, but="neutron"),
    "where": case(lambda a, b: torch.where(a > 0.5, a, b) + (a < 1.5), LEVELS.float(), ROWS, but="neutron"),
    "logic": case(lambda a, b: (a & b, a | ~b, a ^ b), LEVELS > 0, OTHER_LEVELS > 0, but="neutron"),
    "integers": case(
        lambda a, b: (a.int() * b.int() - a.int() + 1, a.maximum(b), a > b, torch.div(a, 3, rounding_mode="trunc")),
        LEVELS,
        OTHER_LEVELS,
        but="neutron",
    ),
    "narrow_integers": case(lambda a: a * 100 + a, LEVELS.to(torch.int8), but="neutron"),
    "integers_to_reals": case(lambda a: (a.float() * 0.5, (a * 30000).float()), LEVELS, but="neutron"),
    "bytes": case(lambda x: (x.transpose(1, 3).float() / 255, x[:, 1:]), BYTES, but="neutron"),
    "bytes_to_integers": case(lambda x: x.int(), BYTES, but="neutron"),
    "sums": case(lambda x: (x.sum(1), x.mean((0, 2))), POSITIVE),
    "extremes": case(lambda x: (x.amax(1), x.amin(-1)), ROWS),
    "reduce_rank_5": case(lambda x: (x + 3).mean((1, 3, 4)), FIVE),
    "argmax": case(lambda x: x.argmax(1), torch.randperm(60, generator=_draw).view(3, 5, 4).float(), but="neutron"),
    "any_all": case(lambda x: (x.any(1), x.all(0)), LEVELS > 0, but="neutron"),
    "permute_rank_6": case(lambda x: x.permute(5, 3, 1, 4, 2, 0).flatten() * 2, SIX),
    "move_rank_5": case(lambda x: torch.cat([F.pad(x[:, 1:, :, :2], (1, 2, 0, 1), value=0.5).flip(3)] * 2, 2), FIVE),
    "many_parts": case(lambda x: torch.cat(x.split(1, 2)[::-1] * 2, 1).repeat(2, 1, 13), ROWS),
    "embedding": case(lambda i: F.embedding(i, TABLE), LEVELS[0] + 4, but="micro-int16 neutron"),
    "gather": case(lambda x, i: x.gather(2, i), ROWS, LEVELS + 4, but="neutron"),
    "matmul": case(lambda a, b: a @ b.transpose(1, 2), ROWS, POSITIVE),
    "linear": case(lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 1)), ROWS),
    "grouped": case(lambda: nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.Conv2d(6, 12, 2, groups=6)), IMAGE),
    "transposed": case(lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1), IMAGE),
    "norms": case(
        lambda x: (F.layer_norm(x, [16]), F.rms_norm(x, [16]), F.layer_norm(x, [16], eps=0.5)), ROWS, but="neutron"
    ),
    "attention": case(F.scaled_dot_product_attention, (1, 2, 4, 8), (1, 2, 6, 8), (1, 2, 6, 8)),
    "ports": case(lambda x: (x, y := x + 1, y, torch.ones(3)), ROWS),
}


@pytest.mark.filterwarnings("ignore::tosac.TosacWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_mode_agrees_with_pytorch(subject, name):
    model, inputs, excepted = CASES[name]
    model = subject(model() if getattr(model, "__code__", None) and not model.__code__.co_argcount else model, *inputs)
    for mode in ALL:
        if mode in excepted:
            assert model.compile(mode).report.host_ops, f"{mode} takes this now"
            continue
        graph = model.check(mode)
        floats = [value for op in graph.ops for value in (*op.inputs, op.output) if value.dtype.is_float]
        assert mode == "float" or not floats


@pytest.mark.parametrize("mode", ["int8", "micro"])
def test_a_long_flat_softmax_does_not_abort_the_runtime(subject, mode):
    logits = torch.randn(2, 1000) * 0.01
    logits[1, 7] = 9
    assert subject(lambda x: x.softmax(-1), logits).check(mode, floor=20).outputs[0].dtype is DType.INT8


@pytest.mark.parametrize("mode", ["int8", "micro"])
def test_attention_over_many_positions_keeps_small_probabilities(subject, mode):
    attend = subject(F.scaled_dot_product_attention, (1, 1, 8, 8), (1, 1, 600, 8), (1, 1, 600, 8))
    assert "BATCH_MATMUL" in {op.kind for op in attend.check(mode, floor=28).ops}


@pytest.mark.parametrize("mode", ["int8", "int16", "micro", "micro-int16"])
def test_a_norm_survives_outlier_channels(subject, mode):
    model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64))
    model[0].weight.data[3] *= 25
    assert "MEAN" in {op.kind for op in subject(model, (1, 128, 16)).check(mode, floor=23).ops}


@pytest.mark.parametrize("mode", ["int8", "int16", "micro", "micro-int16"])
def test_scales_far_apart_neither_abort_nor_overflow(subject, mode):
    sparse = torch.tensor([[1e4, 0, 0, 0], [0, 0, 0, 0]])
    model = subject(
        lambda a, b, c: (a - b + c, a * b.flip(0) + c, (c * 1e-6).softmax(-1)),
        sparse,
        sparse.clone(),
        POSITIVE[0, :2, :4] * 1e-4,
    )
    assert len(model.check(mode).outputs) == 3


@pytest.mark.parametrize("mode", ["float", "micro"])
def test_an_activation_is_fused_unless_its_operand_has_another_reader(subject, mode):
    layer = nn.Linear(16, 8).requires_grad_(False)
    shared = subject(lambda x: (y := layer(x), y.relu()), (4, 16)).check(mode)
    assert [op.kind for op in shared.ops] == ["FULLY_CONNECTED", "RELU"]
    (alone,) = subject(nn.Sequential(layer, nn.ReLU6()), (4, 16)).check(mode).ops
    assert alone.attrs["fused_activation_function"] == (3 if mode == "float" else 0)  # in int8, saturation does it


def test_one_layer_can_have_16_bits(subject):
    model = subject(nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 4)), ROWS)
    graph = model.check("micro", overrides={"2": "int16"})
    assert [op.output.dtype for op in graph.ops if op.kind in ("FULLY_CONNECTED", "CONV_2D")] == [
        "int8",
        "int16",
        "int8",
    ]
