"""What a target takes, found by placing small example calls. The table says what to try, never what works."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tosac.compiler.placement import Numbers, Placer
from tosac.frontend.capture.control_flow import flattened
from tosac.frontend.capture.isolation import quiet_tracing
from tosac.frontend.capture.models import export_model
from tosac.frontend.importing.importer import import_program
from tosac.quantize.rules import Precisions
from tosac.targets.base import Target

INPUTS = {
    "x": torch.ones(1, 4, 8, 8),
    "y": torch.ones(1, 4, 8, 8),
    "seq": torch.ones(1, 4, 8),
    "volume": torch.ones(1, 4, 4, 8, 8),
    "ids": torch.zeros(1, 4, dtype=torch.int64),
    "mask": torch.ones(1, 4, 8, 8, dtype=torch.bool),
}

_TABLE = """
nn.Linear(8, 16)(seq); nn.Conv1d(4, 8, 3)(seq); nn.Conv2d(4, 8, 3, padding=1)(x); nn.Conv2d(4, 8, 3, groups=4)(x)
nn.Conv2d(4, 8, 3, groups=2)(x); nn.Conv2d(4, 8, 3, stride=4, padding=1)(x); nn.Conv2d(4, 8, 3, dilation=3)(x)
nn.Conv3d(4, 8, 3)(volume); nn.ConvTranspose1d(4, 8, 4, stride=2)(seq); nn.ConvTranspose2d(4, 8, 2, stride=2)(x)
nn.ConvTranspose2d(4, 8, 3, stride=3, groups=2)(x); x @ y; torch.einsum("bchw,bckw->bchk", x, y)
F.scaled_dot_product_attention(x, y, y); F.scaled_dot_product_attention(x, y, y, is_causal=True)
nn.MultiheadAttention(8, 2, batch_first=True)(seq, seq, seq); nn.TransformerEncoderLayer(8, 2, 16)(seq)
nn.RNN(8, 8)(seq); nn.GRU(8, 8)(seq); nn.LSTM(8, 8, bidirectional=True)(seq); nn.Embedding(10, 8)(ids)
nn.BatchNorm2d(4)(x); nn.LayerNorm(8)(x); nn.RMSNorm(8)(x); nn.GroupNorm(2, 4)(x); nn.InstanceNorm2d(4)(x)
F.normalize(x); F.local_response_norm(x, 3); F.max_pool1d(seq, 2); F.max_pool2d(x, 3, 2, 1)
F.max_pool2d(x, 2, dilation=2); F.max_pool3d(volume, 2); F.avg_pool1d(seq, 2); F.avg_pool2d(x, 3, 2, 1)
F.avg_pool3d(volume, 2); F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, 3); F.adaptive_max_pool2d(x, 2)
F.interpolate(x, scale_factor=2); F.interpolate(x, scale_factor=1.5); F.interpolate(x, (16, 16), mode="bilinear")
F.interpolate(x, (11, 11), mode="bilinear", align_corners=True); F.interpolate(x, (16, 16), mode="bicubic")
F.grid_sample(x, y[..., :2]); F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2); F.channel_shuffle(x, 2); F.unfold(x, 3)
F.relu(x); F.relu6(x); F.leaky_relu(x); nn.PReLU(4)(x); F.elu(x); F.selu(x); F.gelu(x); F.silu(x); F.mish(x)
F.hardswish(x); F.hardsigmoid(x); F.hardtanh(x); F.softplus(x); F.glu(x); x.sigmoid(); x.tanh(); x.softmax(-1)
x.softmax(1); x.log_softmax(-1); x + y; x - y; x * y; x / y; x % y; x // y; x ** 2; x ** y; -x; x.abs(); x.sign()
x.exp(); x.log(); x.sqrt(); x.rsqrt(); x.reciprocal(); x.sin(); x.cos(); x.atan(); x.erf(); x.floor(); x.ceil()
x.round(); x.clamp(-1, 1); x.maximum(y); x.minimum(y); x.lerp(y, 0.3); x.atan2(y); x > y; x == y; ~mask
mask & (x > 0); torch.where(mask, x, y); x.masked_fill(mask, 0); mask.float(); x.int(); ids + ids; ids * 3; ids // 2
x.sum(1); x.mean((2, 3)); x.amax(-1); x.amin(1); x.argmax(1); x.argmin(-1); x.max(1); x.prod(1); x.var(-1); x.std(-1)
x.norm(dim=1); x.logsumexp(-1); x.cumsum(-1); mask.any(1); mask.all(1); x.topk(2); x.sort(); x.nonzero()
x.reshape(4, 64); x.flatten(1); x.permute(0, 3, 1, 2); x.transpose(2, 3); x.expand(2, -1, -1, -1)
x.repeat(1, 2, 1, 1); x.repeat_interleave(2, 1); torch.cat([x, y], 1); torch.stack([x, y]); x.chunk(2, 1); x.unbind(1)
x[:, 1:3]; x[..., ::2]; x[:, [2, 0]]; x[0, ids[0]]; x.index_select(1, ids[0]); seq.gather(2, ids[..., None])
seq.scatter(2, ids[..., None], 1.0); F.one_hot(ids, 10); x.flip(3); x.roll(1, 2); x.tril(); x.diagonal(0, 2, 3)
F.pad(x, (1, 2)); F.pad(x, (1, 1, 1, 1), "reflect"); F.pad(x, (1, 1, 1, 1), "replicate")
F.pad(x, (1, 1, 1, 1), "circular"); torch.fft.rfft(seq).abs(); torch.fft.irfft(torch.fft.rfft(seq)); torch.fft.fft2(x)
torch.stft(x.flatten(1), 32, return_complex=True); torch.istft(torch.complex(x, y)[0], 14); torch.polar(x, y)
torch.complex(x, y) * torch.complex(y, x); torch.complex(x, y).angle(); x.index_copy(1, ids[0], y)
x.index_add(1, ids[0], y); seq.index_put((ids[0] * 0, ids[0]), seq[0]); seq.scatter_add(2, ids[..., None], seq)
x.slice_scatter(y[:, :2], 1, 0, 4, 2); F.fold(seq, (3, 5), 2); F.max_pool2d(x, 2, return_indices=True)
F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2); x.cumprod(-1); x.cummax(-1); torch.cdist(seq, seq)
nn.Bilinear(8, 8, 4)(seq, seq); F.grid_sample(x, torch.linspace(-1, 1, 32).view(1, 4, 4, 2)); x.byte(); x.double() * 2
torch.cond(x.sum() > 0, lambda x: x.relu(), lambda x: x.tanh(), (x,))
torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127)
"""
CALLS = tuple(re.split(r"; |\n", _TABLE.strip()))


class _Call(nn.Module):
    """One entry of the table as a model. A layer is built once, outside `forward`, so that its weights are stored."""

    def __init__(self, call: str) -> None:
        super().__init__()
        self.names = [name for name in INPUTS if re.search(rf"\b{name}\b", call)]
        layer = re.fullmatch(r"(nn\..*\))(\(.*\))", call)
        self.layer = eval(layer[1], {"nn": nn}) if layer else None
        self.expression = f"layer{layer[2]}" if layer else call

    def forward(self, *tensors: Tensor) -> Any:
        inputs = dict(zip(self.names, tensors, strict=True))
        return eval(self.expression, {"torch": torch, "F": nn.functional, "layer": self.layer, **inputs})


def survey(call: str, targets: Sequence[Target]) -> dict[str, str | None]:
    """For each target, why one of `CALLS` is not wholly delegated, or None if it is."""
    with quiet_tracing():
        torch.manual_seed(0)
        model = _Call(call).eval()
    imported = import_program(flattened(export_model(model, tuple(INPUTS[name] for name in model.names))))
    reasons = {}
    for target in targets:
        numbers = Numbers.CALIBRATED if target.activation_types else Numbers.FLOAT
        causes = Placer([target], numbers, Precisions()).place(imported).host_ops
        reasons[target.name] = f"{causes[0].op}: {causes[0].reason}" if causes else None
    return reasons
