"""Small models that cover the importer and the lowerings: (module or function, *inputs)."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from toolkit import Net

MAP, WIDE, SEQUENCE, ROWS, HEADS = (1, 6, 9, 10), (2, 4, 7, 13), (1, 5, 23), (2, 7, 12), (1, 2, 7, 8)
FUTURE = torch.ones(7, 7).triu(1)
Seq, Conv = nn.Sequential, nn.Conv2d


def above_zero(*shape):
    return lambda: torch.rand(shape) + 0.3


def ids(high, *shape):
    return lambda: torch.randint(0, high, shape)


def signed_ids(high, *shape):
    return lambda: torch.randint(-high, high, shape)


def padding_mask():
    return (torch.arange(7) < torch.randint(2, 7, (1, 1))).long()


def infinite_mask():
    return torch.zeros(7, 7).masked_fill(torch.rand(7, 7).fill_diagonal_(0) > 0.6, -math.inf)


def masked_by_hand(q, k, v, mask):
    bias = (1.0 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
    return (q @ k.transpose(-1, -2) / math.sqrt(8) + bias).softmax(-1) @ v


def causal_by_hand(q, k, v):
    future = torch.ones(7, 7, dtype=torch.bool).triu(1)
    return (q @ k.transpose(-1, -2) * 0.3).masked_fill(future, -1e9).softmax(-1) @ v


def write_through_views(x):
    y = x * 2
    y[:, 1:3].add_(1)
    y[..., 0] = x[..., 5]
    return y


def write_after_a_view(x):
    y = x + 1
    flat = y.view(-1)
    y.relu_()
    return flat


def write_through_dropout(x):
    y = x + 1
    z = F.dropout(y, 0.1, training=False)
    z += x
    return y * z


def without_gradients(x):
    with torch.no_grad():
        y = x.tanh()
    return y + x


def rotary(x):
    angles = torch.arange(7.0)[:, None] * torch.tensor([1.0, 0.3, 0.1, 0.03]).repeat(2)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


def fused_projection(project, x):
    q, k, v = project(x).reshape(2, 7, 3, 2, 6).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)[:, -1]


def two_heads(near, far, x):
    rows = torch.cat([near(x).flatten(2), far(F.max_pool2d(x, 2)).flatten(2)], 2)
    return rows[:, :2] * 40, rows[:, 2:].sigmoid()


def with_a_silent_row():
    return torch.randn(ROWS) * torch.tensor([1, 0, 0.5, 1, 1, 0.7, 1])[:, None]


def scores_with_a_sink():
    return F.pad(torch.randn(1, 5, 255) * 0.3, (1, 0), value=6.5)


def decode_in_place(head, x):
    y = head(x).permute(0, 2, 3, 1).sigmoid()
    y[..., :2] = (y[..., :2] * 2 + torch.arange(10.0)[:, None]) * 32
    y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * 40
    y = y.reshape(1, -1, 7)
    return y[..., :4], y[..., 4:5] * y[..., 5:]


def filtered(x):
    return torch.fft.irfft(torch.fft.rfft(x) * torch.polar(torch.linspace(1, 0.2, 7), torch.arange(7.0)))


def spectrogram(x):
    return torch.stft(x, 16, 6, window=torch.hann_window(16), return_complex=True).abs()


def warped(x):
    grid = F.affine_grid(torch.tensor([[[0.9, 0.3, 0.1], [-0.3, 0.9, 0.0]]]), (1, 6, 4, 5), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def interpolate(**options):
    return lambda x: F.interpolate(x, **options)


EVERYWHERE = {
    "conv_remainder": (Conv(6, 5, (4, 3), (3, 2), (2, 0)), MAP),
    "conv_same_dilated": (Conv(6, 4, (2, 4), padding="same", dilation=(3, 2)), MAP),
    "conv_long_stride_padded": (Conv(6, 8, 5, (5, 4), 3), (1, 6, 21, 18)),
    "conv_long_stride_depthwise": (Conv(4, 4, 3, 4, 1, groups=4), WIDE),
    "conv_replicate": (Conv(4, 6, 3, padding=2, padding_mode="replicate", groups=2), WIDE),
    "conv_multiplier": (Conv(6, 18, 3, 2, 1, groups=6), MAP),
    "conv_tall_kernel": (Conv(2, 3, (70, 1)), (1, 2, 80, 3)),
    "conv1d_audio": (nn.Conv1d(1, 8, 80, 16, 38), (1, 1, 400)),
    "conv1d_causal": (Seq(nn.ConstantPad1d((32, 0), 0), nn.Conv1d(5, 16, 3, dilation=16), nn.ReLU()), SEQUENCE),
    "conv1d_reflect": (nn.Conv1d(5, 4, 5, padding=2, padding_mode="reflect"), SEQUENCE),
    "conv3d_strided": (nn.Conv3d(4, 6, (3, 2, 3), 2, 1, groups=2), (1, 4, 5, 6, 7)),
    "conv_runtime_weights": (lambda x, w: F.conv2d(x, w, stride=2, groups=2), MAP, (4, 3, 2, 3)),
    "transposed_dilated": (nn.ConvTranspose2d(6, 4, 3, (2, 3), (2, 1), (1, 2), 2, dilation=2), MAP),
    "transposed_stride_5": (nn.ConvTranspose1d(5, 3, 3, 5, 1), SEQUENCE),
    "transposed_3d": (nn.ConvTranspose3d(2, 3, 2, 2), (1, 2, 2, 3, 4)),
    "transposed_then_norm": (Seq(nn.ConvTranspose2d(6, 4, 4, 2, 1), nn.BatchNorm2d(4), nn.ReLU()), MAP),
    "shuffle_after_activation": (Seq(Conv(6, 8, 3), nn.GELU(), nn.PixelShuffle(2), Conv(2, 3, 1)), MAP),
    "channel_shuffle": (Seq(Conv(6, 12, 1, groups=3), nn.ChannelShuffle(3), Conv(12, 12, 3, groups=12)), MAP),
    "norm_then_padded_conv": (Seq(nn.BatchNorm2d(6), Conv(6, 4, 3, padding=1)), MAP),
    "norm_then_plain_conv": (Seq(nn.BatchNorm2d(6), Conv(6, 4, 3, groups=2)), MAP),
    "norm_on_batch_statistics": (nn.BatchNorm2d(4, track_running_stats=False), WIDE),
    "max_pool_long_stride": (nn.MaxPool2d(5, 4, 2, ceil_mode=True), MAP),
    "max_pool_wide": (nn.MaxPool2d(7, 1, 3), MAP),
    "max_pool_3d": (nn.MaxPool3d(2, (1, 2, 2), 1), (1, 2, 4, 5, 6)),
    "avg_pool_divisor": (nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=4), MAP),
    "avg_pool_wide_padded": (nn.AvgPool2d(9, 1, 4, count_include_pad=False), above_zero(*MAP)),
    "avg_pool_long_stride": (nn.AvgPool1d(5, 5), SEQUENCE),
    "avg_pool_3d": (nn.AvgPool3d(2), (1, 2, 4, 4, 6)),
    "adaptive_max": (nn.AdaptiveMaxPool2d((4, 5)), MAP),
    "adaptive_up": (nn.AdaptiveAvgPool1d(30), SEQUENCE),
    "squeeze_excite": (Net(lambda c, x: x * c(x.mean((2, 3), keepdim=True)).sigmoid(), Conv(6, 6, 1)), MAP),
    "nearest_3x": (interpolate(scale_factor=3.0), MAP),
    "nearest_exact": (interpolate(size=(7, 23), mode="nearest-exact"), MAP),
    "nearest_from_a_pixel": (interpolate(size=(4, 4)), (1, 8, 1, 1)),
    "linear_1d": (interpolate(scale_factor=2.5, mode="linear"), SEQUENCE),
    "bilinear_4x": (interpolate(scale_factor=4.0, mode="bilinear"), MAP),
    "bilinear_down": (interpolate(size=(4, 3), mode="bilinear"), MAP),
    "bilinear_to_a_pixel": (interpolate(size=1, mode="bilinear", align_corners=True), MAP),
    "bicubic": (interpolate(scale_factor=1.5, mode="bicubic"), MAP),
    "antialiased": (interpolate(size=5, mode="bilinear", antialias=True), MAP),
    "trilinear": (interpolate(scale_factor=2.0, mode="trilinear"), (1, 2, 3, 3, 4)),
    "layer_norm_over_three_axes": (nn.LayerNorm(MAP[1:]), MAP),
    "layer_norm_on_channels": (Net(lambda n, x: n(x.movedim(1, -1)).movedim(-1, 1), nn.LayerNorm(6)), MAP),
    "group_norm_large": (nn.GroupNorm(1, 8), (1, 8, 96, 97)),
    "rms_norm_then_linear": (Seq(nn.RMSNorm(12), nn.Linear(12, 5)), ROWS),
    "softmax_long": (lambda x: (x * 3).softmax(-1), (2, 1000)),
    "softmax_first_axis": (nn.Softmax(0), ROWS),
    "softmax_of_one": (lambda x: x.softmax(-1) + x, (3, 1)),
    "activations": (lambda x: F.elu(x) + F.softplus(x) * F.hardsigmoid(x) - F.logsigmoid(x) + F.selu(x), ROWS),
    "gelu_tanh": (nn.GELU("tanh"), ROWS),
    "powers": (lambda x: x**2.5 + 2**x + x**-2 + x.sqrt() + x.log1p(), above_zero(*ROWS)),
    "clamp_by_tensors": (lambda x, y: x.clamp(-y.abs(), y.abs()), ROWS, (12,)),
    "deviation": (lambda x: x.std((0, 2)) + x.norm(dim=(0, 2)) + x.logsumexp((0, 2)), ROWS),
    "extremes": (lambda x: x.amax((0, 2)) - x.min(2).values.amin(0), ROWS),
    "mean_of_a_long_row": (lambda x: x.mean(-1), above_zero(2, 70001)),
    "mean_of_a_large_map": (lambda x: x.mean((2, 3)), above_zero(1, 3, 300, 260)),
    "cosine": (lambda a, b: F.cosine_similarity(a, a + b, -1), ROWS, ROWS),
    "einsum_three": (lambda a, b, c: torch.einsum("bij,jk,...k->bi", a, b, c), ROWS, (12, 5), (5,)),
    "matrix_times_vector": (lambda a, b: a @ b, ROWS, (12,)),
    "attention_by_hand": (causal_by_hand, HEADS, HEADS, HEADS),
    "attention_padding_mask": (masked_by_hand, HEADS, HEADS, HEADS, padding_mask),
    "attention_infinite_mask": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS, infinite_mask),
    "attention_grouped": (lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True), (1, 4, 7, 8), HEADS),
    "attention_long": (lambda q, k: F.scaled_dot_product_attention(q, k, k), (1, 2, 70, 8), (1, 2, 67, 8)),
    "attention_fused_projection": (Net(fused_projection, nn.Linear(12, 36)), ROWS),
    "attention_with_weights": (Net(lambda m, x: m(x, x, x), nn.MultiheadAttention(12, 3)), ROWS),
    "transformer": (nn.Transformer(12, 2, 1, 1, 16, 0.0, batch_first=True), ROWS, (2, 4, 12)),
    "mask_before_the_scale": (lambda q: (q @ q.mT + FUTURE * -1e20).div(16).softmax(-1) @ q, HEADS),
    "masked_maximum": (lambda x, m: (x + (1 - m[..., None].float()) * -1e9).amax(1), ROWS, padding_mask),
    "masked_logarithms": (lambda x: (x + FUTURE * -1e9).log_softmax(-1).exp(), (7, 7)),
    "normalize_a_silent_row": (lambda x: F.normalize(x, dim=-1), with_a_silent_row),
    "rms_norm_by_hand": (lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), with_a_silent_row),
    "channel_norm_by_hand": (lambda x: (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-6).sqrt(), MAP),
    "share_of_a_silent_row": (lambda x: x / (x.abs().sum(-1, True) + 1e-6), with_a_silent_row),
    "signed_divisor": (torch.div, ROWS, lambda: (torch.rand(ROWS) + 0.5) * torch.randn(ROWS).sign()),
    "labels_as_floats": (lambda x, m: x * (m == 1) + x * (m >= 3), ROWS, lambda: ids(8, *ROWS)().float()),
    "linear_of_many_inputs": (nn.Linear(70001, 8), (1, 70001)),
    "product_of_many_terms": (lambda a: a @ a.mT, lambda: torch.rand(1, 2, 40000) * 0.01 + 1),
    "upsampled_batch": (interpolate(scale_factor=2.0), WIDE),
    "upsampled_audio": (interpolate(scale_factor=2.0), (1, 2, 5000)),
    "wide_average": (nn.AvgPool1d(301, 1, 150), (1, 2, 400)),
    "attention_sink": (lambda s, v: s.softmax(-1) @ v, scores_with_a_sink, above_zero(1, 256, 4)),
    "rare_class": (lambda x: (x - torch.tensor([7.0, 0, 0])).softmax(-1)[:, 0] * 1000, (20, 3)),
    "log_of_softmax": (lambda x: (x * 3).softmax(-1).log(), ROWS),
    "least_exponential": (lambda x: x.exp().amin(-1), ROWS),
    "shallow_mask": (lambda x: (x + FUTURE * -100).softmax(-1), (7, 7)),
    "additive_mask_before_the_scale": (
        lambda x, m: ((x * 9 + (1 - m.float()) * -1e4) / 16).softmax(-1),
        (7, 7),
        padding_mask,
    ),
    "deep_values_that_are_no_mask": (
        lambda x: x.mean(0) + F.silu(x),
        lambda: torch.randn(9, 3) * 300 - torch.tensor([0, 0, 2e4]),
    ),
    "weight_before_the_norm": (
        lambda x: torch.arange(1.0, 13) * x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(),
        with_a_silent_row,
    ),
    "decode_in_place": (Net(decode_in_place, Conv(6, 7, 1)), MAP),
    "rotary": (rotary, HEADS),
    "lstm_with_state": (
        Net(lambda m, x, h, c: m(x, (h, c)), nn.LSTM(12, 6, 2, proj_size=4)),
        ROWS,
        (2, 7, 4),
        (2, 7, 6),
    ),
    "gru_bidirectional": (nn.GRU(12, 5, bidirectional=True, batch_first=True), ROWS),
    "rnn_relu": (nn.RNN(12, 5, nonlinearity="relu", bias=False), ROWS),
    "lstm_cell": (nn.LSTMCell(12, 5), (3, 12)),
    "two_heads": (Net(two_heads, Conv(6, 7, 1), Conv(6, 7, 1)), MAP),
    "rank_0": (lambda x, y: x * y + 1, (), ()),
    "rank_6": (lambda x: x.permute(5, 3, 0, 4, 1, 2).tanh() + 1, (2, 3, 2, 4, 3, 2)),
    "windows": (lambda x: x.view(1, 2, 4, 3, 4, 5).transpose(2, 3).reshape(6, 16, 5).softmax(1), (1, 8, 12, 5)),
    "long_transpose": (lambda c: c.t().contiguous() + c.reshape(-1, 2), (2, 70001)),
    "repeat_and_stack": (lambda x: torch.stack([x.repeat(1, 2, 1), x.repeat_interleave(2, 1)], -1), ROWS),
    "long_cumsum": (lambda x: x.cumsum(1), (2, 300, 3)),
    "small_bidirectional_lstm": (nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True), (2, 4, 6)),
    "many_parts": (lambda x: torch.cat([x[:, i % 7] * (1 + i / 70) for i in range(70)], 1), ROWS),
    "empty_part": (lambda x: torch.cat([x[:, :0], x, x[:, 7:]], 1) * 2, ROWS),
    "constant_indices": (lambda x: x[:, [5, 0, 2, 2, -1]][..., torch.tensor([[1, 9], [4, 3]])], ROWS),
    "unfold": (lambda x: F.unfold(x, 2, stride=2), (1, 2, 4, 6)),
    "triangle": (lambda x: x.tril(2) + x.flip(0, 1), ROWS),
    "write_through_views": (write_through_views, ROWS),
    "write_after_a_view": (write_after_a_view, ROWS),
    "write_through_dropout": (write_through_dropout, ROWS),
    "bytes_rearranged": (lambda x: x.flip(1)[:, :, ::2].float(), lambda: ids(256, *MAP)().byte()),
    "write_to_the_input": (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(12, 3)), ROWS),
    "without_gradients": (without_gradients, ROWS),
    "step_function": (lambda x: torch.where(x > 0.5, x * 2, F.hardtanh(x)), ROWS),
    "bytes": (lambda x: x.float() / 255, lambda: torch.randint(0, 256, MAP, dtype=torch.uint8)),
    "unchanged_and_constant": (lambda x, unused: (x, torch.arange(4.0), x + 1), ROWS, ROWS),
    "two_clamps": (lambda x: x.relu().clamp(-1, 0.7) + x.clamp(max=-0.5).clamp(0.25, 1) * x, ROWS),
    "complex_filter": (filtered, ROWS),
    "spectrogram": (spectrogram, (2, 50)),
    "constant_index_add": (lambda x, v: x.index_add(1, torch.tensor([5, 0, 5]), v), ROWS, (2, 3, 12)),
    "run_time_index_copy": (lambda x, i, v: x.index_copy(1, i, v), ROWS, ids(7, 1), (2, 1, 12)),
    "fold": (lambda x: F.fold(x, (4, 5), 2), (1, 8, 12)),
    "top_values": (lambda x: x.topk(3, 1).values, ROWS),
    "running_product": (lambda x: x.cumprod(1), above_zero(2, 5, 3)),
    "distances": (torch.cdist, ROWS, (5, 12)),
    "constant_warp": (warped, MAP),
    "gather": (lambda x, i: x.gather(1, i), ROWS, ids(7, 2, 3, 5)),
    "negative_indices": (lambda x, i, j: x[i, :, j], ROWS, signed_ids(2, 4), signed_ids(12, 3, 1)),
    "where": (lambda a, b, c: torch.where(c, a, b * 3), ROWS, (12,), lambda: torch.rand(7, 1) > 0.5),
    "boolean_logic": (lambda a, b: ((a > 3) & ~(b == 2) | (a <= b)).any(1), ids(5, 4, 2), ids(5, 4, 2)),
    "integer_arithmetic": (
        lambda a, b: (a * 3 - b % 9).t() // 4 % 5,
        signed_ids(10**6, 3, 4),
        signed_ids(9, 4),
    ),
    "attention_boolean_mask": (
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
        HEADS,
        lambda: (torch.rand(7, 7) > 0.5).index_fill(0, torch.tensor(3), False),
    ),
}

# The Ethos-U55 leaves the rows of a stored table to the CPU.
WITH_LOOKUPS = {"embedding": (nn.Embedding(30, 8), ids(30, 2, 3, 4))}
