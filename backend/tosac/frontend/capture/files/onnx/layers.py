"""ONNX's convolutions, pools, norms and products."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tosac.frontend.capture.files import common
from tosac.frontend.capture.files.common import Pads
from tosac.frontend.capture.files.onnx import OPERATORS as operator
from tosac.frontend.capture.files.tape import Ints
from tosac_schemas.errors import require


class _OnnxWindow:
    def __init__(
        self,
        sizes: Ints,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        pads: Ints = (),
        strides: Ints = (),
        dilations: Ints = (),
        ceil_mode: int = 0,
    ) -> None:
        rank, self.kernel = len(sizes), list(kernel_shape)
        self.strides, self.dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        self.given: Pads = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
        if auto_pad.startswith("SAME"):
            self.given = common.same_pads(sizes, self.kernel, self.strides, self.dilations, auto_pad == "SAME_LOWER")
        self.pads = list(self.given)
        for axis, size in enumerate(sizes if ceil_mode else ()):
            (before, after), stride = self.given[axis], self.strides[axis]
            room = size + before + after - (self.kernel[axis] - 1) * self.dilations[axis] - 1
            starts_inside = math.ceil(room / stride) * stride < size + before
            self.pads[axis] = before, after + (-room % stride) * starts_inside


@operator("Conv")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any) -> Tensor:
    window = _OnnxWindow(x.shape[2:], geometry.pop("kernel_shape", weight.shape[2:]), **geometry)
    return common.convolve(x, weight, bias, window.pads, window.strides, window.dilations, groups=group)


@operator("ConvTranspose")
def _transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
    **geometry: Any,
) -> Tensor:
    sizes = x.shape[2:]
    window, pads = (
        _OnnxWindow(sizes, geometry.pop("kernel_shape", weight.shape[2:]), **geometry),
        list[tuple[int, int]](),
    )
    for axis, (size, extra) in enumerate(zip(sizes, output_padding or [0] * len(sizes), strict=True)):
        (before, after), stride = window.pads[axis], window.strides[axis]
        if output_shape or auto_pad.startswith("SAME"):
            whole = stride * (size - 1) + extra + (window.kernel[axis] - 1) * window.dilations[axis] + 1
            total = whole - (output_shape[axis - len(sizes)] if output_shape else size * stride)
            require(
                total >= 0 or output_shape,
                "its padding is SAME and its kernel is shorter than its stride, which runtimes take in different ways",
                "give it explicit pads and output_padding",
            )
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        pads.append((before, after - extra))
    return common.convolve_transposed(x, weight, bias, pads, window.strides, window.dilations, groups=group)


@operator("MaxPool")
def _max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **geometry: Any) -> Tensor:
    require(outputs == 1, "it returns the places of its maxima too")
    window = _OnnxWindow(x.shape[2:], **geometry)
    return common.max_pool(x, window.kernel, window.pads, window.strides, window.dilations)


@operator("AveragePool")
def _average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    window = _OnnxWindow(x.shape[2:], **geometry)
    counted = window.given if count_include_pad else [(0, 0)] * len(window.pads)
    return common.average_pool(x, window.kernel, window.pads, window.strides, window.dilations, counted)


@operator("LpPool")
def _norm_pool(x: Tensor, *, p: int = 2, **geometry: Any) -> Tensor:
    window = _OnnxWindow(x.shape[2:], **geometry)
    means = common.average_pool(x.abs() ** p, window.kernel, window.pads, window.strides, window.dilations, window.pads)
    return (means * math.prod(window.kernel)) ** (1 / p)


operator.unary({"GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True)})
operator.unary({"GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True)})


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require(spatial and not training_mode, "it is in training mode, or not by channel", "export it for inference")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    by_channel = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return F.group_norm(x, num_groups, next(by_channel), next(by_channel), epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape, axes = x.shape[axis:], list(range(axis % x.ndim, x.ndim))
    y = F.layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)
    return y if outputs == 1 else (y, x.mean(axes, True), (x.var(axes, correction=0, keepdim=True) + epsilon).rsqrt())


@operator("RMSNormalization")
def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), scale.expand(x.shape[axis:]), epsilon)


@operator("LpNormalization")
def _unit_length(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis)


@operator("LRN")
def _local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require(size % 2, "its window has no middle")
    return F.local_response_norm(x, size, alpha, beta, bias)


@operator("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, weight = a.T if transA else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c)
    y = F.linear(a, weight) * alpha
    return (y if c is None else y + c * beta).to(a.dtype)


@operator("Einsum")
def _einsum(*xs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *xs)


@operator("Dropout")
def _dropout(x: Tensor, ratio: Tensor | None = None, training_mode: int = 0, *, seed: int = 0, is_test: int = 1) -> Any:
    require(not training_mode, "it is in training mode", "export the model for inference")
    return x, torch.ones(x.shape, dtype=torch.bool)


@operator("GridSample")
def _sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.contiguous()) if x.shape[-1] == 2 else x[..., 0]


@operator("DFT")
def _fourier(
    x: Tensor, length: int | None = None, axis: int | None = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = ((-2 if opset >= 20 else 1) if axis is None else axis) % x.ndim
    if inverse and onesided:
        return torch.fft.irfft(_as_complex(x), length, axis)[..., None]  # type: ignore[no-any-return]
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(_as_complex(x), length, axis).resolve_conj())


@operator("STFT")
def _spectrogram(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1
) -> Tensor:
    signal, size = _as_complex(x) if x.ndim == 3 else x, length or (len(window) if window is not None else 0)
    spectra = torch.stft(signal, size, step, size, window, center=False, onesided=bool(onesided), return_complex=True)
    return torch.view_as_real(spectra).transpose(1, 2)
