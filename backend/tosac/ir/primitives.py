"""The mid operators. Each states its type rule, its float meaning, its quantization role and how it permutes.

Operands of element-wise operators have equal ranks, and reductions keep their axes. Images are NHWC, and pads are
(top, bottom, left, right). Constant floats are held as float32 whatever their type.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tosac.ir.shuffle import Shuffle
from tosac_schemas.graph import DType, Graph, Op, Quant, Shape, TensorType
from tosac_schemas.registry import Registry

Attrs = Mapping[str, Any]


class Role(enum.Enum):
    COPIES = enum.auto()  # each result is one of the inputs' values or a bound, so all share one scale
    BLENDS = enum.auto()  # each result lies between inputs: one scale, which must cover the inputs
    WEIGHTED = enum.auto()  # (x, weight, bias): weights per output channel, and channels last on both sides
    COMPUTES = enum.auto()  # the result has a scale of its own


@dataclass(frozen=True)
class Primitive:
    shape: Callable[..., Sequence[int]]  # of the operands' shapes and the attributes
    meaning: Callable[..., Tensor]
    role: Role = Role.COMPUTES
    # The attributes that do the same job on operands that were all permuted; None if the layout is fixed.
    permute: Callable[[Attrs, Shape], Attrs] | None = None
    elementwise: bool = False
    dtype: DType | None = None  # of the result, when it is not the data operand's or the `dtype` attribute
    data_operand: int = 0

    def infer(self, types: Sequence[TensorType], attrs: Attrs) -> TensorType:
        data = types[self.data_operand]
        shape = tuple(self.shape(*(type.shape for type in types), **attrs))
        quant = data.quant if self.role in (Role.COPIES, Role.BLENDS) else None
        return TensorType(shape, self.dtype or attrs.get("dtype", data.dtype), quant)


PRIMITIVES: Registry[str, Primitive] = Registry("mid operator")
HOST = "host"  # an ATen call that stays in PyTorch; not a primitive


def only_copies(op: Op | None) -> bool:
    """Whether a reader leaves the range of its operand to its own readers."""
    if op is None or op.kind == HOST:
        return False
    return PRIMITIVES[op.kind].role is Role.COPIES or (op.kind == "resize" and op.attrs["mode"] != "bilinear")


def _define(name: str, *rules: Any, **traits: Any) -> None:
    PRIMITIVES.add([name], Primitive(*rules, **traits))


def _same(shape: Shape, *_: Shape, **__: Any) -> Shape:
    return shape


def _renumber(attrs: Attrs, perm: Shape) -> Attrs:
    if "axes" in attrs:
        return {"axes": tuple(sorted(perm.index(axis) for axis in attrs["axes"]))}
    return {"axis": perm.index(attrs["axis"])}


def _reorder(attrs: Attrs, perm: Shape) -> Attrs:
    return {key: tuple(v[axis] for axis in perm) if isinstance(v, tuple) else v for key, v in attrs.items()}


# Element-wise operators.


def _broadcast(*shapes: Shape, **_: Any) -> Shape:
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True))


def _pointwise(name: str, meaning: Callable[..., Tensor], role: Role = Role.COMPUTES, **traits: Any) -> None:
    _define(name, _broadcast, meaning, role, lambda attrs, _: attrs, elementwise=True, **traits)


def _run_body(x: Tensor, body: Graph) -> Tensor:
    values = {body.inputs[0]: x}
    for op in body.ops:
        operands = (torch.tensor(v.data.flat[0]) if v.is_constant else values[v] for v in op.inputs)
        values[op.output] = PRIMITIVES[op.kind].meaning(*operands, **op.attrs)
    return values[body.outputs[0]]


def _cast(x: Tensor, dtype: DType) -> Tensor:
    return x.to(torch.float32 if dtype.is_float else getattr(torch, dtype.value))


def _to_integers(x: Tensor, quant: Quant, dtype: DType) -> Tensor:
    assert isinstance(quant.scale, float)
    return _cast((torch.round(x / quant.scale) + quant.zero_point).clamp(*dtype.limits), dtype)


def _to_reals(x: Tensor, quant: Quant, dtype: DType) -> Tensor:
    assert isinstance(quant.scale, float)
    return (x.float() - quant.zero_point) * quant.scale


def _requantize(x: Tensor, quant: Quant, storage: DType) -> Tensor:
    return _to_reals(_to_integers(x, quant, storage), quant, DType.FP32)


for _name in ("abs", "neg", "exp", "log", "rsqrt", "sqrt", "reciprocal", "sigmoid", "tanh", "erf", "sin", "cos"):
    _pointwise(_name, getattr(torch, _name))
for _name in ("floor", "ceil", "add", "sub", "mul", "div", "pow", "bitwise_and", "bitwise_or", "bitwise_xor"):
    _pointwise(_name, getattr(torch, _name))
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not", "eq", "gt", "ge"):
    _pointwise(_name, getattr(torch, _name), dtype=DType.BOOL)
_pointwise("int_div", lambda a, b: torch.div(a, b, rounding_mode="trunc"))
_pointwise("gelu", lambda x, approximate: F.gelu(x, approximate=approximate))
_pointwise("hardswish", F.hardswish)
_pointwise("leaky_relu", lambda x, slope: F.leaky_relu(x, slope))
_pointwise("maximum", torch.maximum, Role.COPIES)
_pointwise("minimum", torch.minimum, Role.COPIES)
_pointwise("clamp", lambda x, low, high: x.clamp(low, high), Role.COPIES)  # floats only; a bound may be infinite
_pointwise("select", torch.where, Role.COPIES, data_operand=1)
_pointwise("cast", _cast)  # floats are truncated, and nothing is cast to bool
_pointwise("affine", lambda x, scale, shift: torch.addcmul(shift, x, scale))  # both are constants
_pointwise("map", _run_body)  # `body` is a graph of element-wise operators with one input and scalar constants
_pointwise("function", lambda x, name, call: call(x))  # any other ATen function of one tensor
_pointwise("requantize", _requantize)  # real values, rounded to a grid
_pointwise("quantize", _to_integers)  # to and from integer tensors that the model itself handles
_pointwise("dequantize", _to_reals)


# Data movement.


def _view(x: Tensor, shuffle: Shuffle, shape: Shape) -> Tensor:
    return x.reshape(shuffle.split).permute(shuffle.perm).reshape(shape) if shuffle.moves else x.reshape(shape)


def _concat_shape(*shapes: Shape, axis: int) -> Shape:
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    return values[torch.arange(len(values))[:, None], indices.reshape(len(values), -1).long()]


_define("view", lambda _, shuffle, shape: shape, _view, Role.COPIES)
_define(
    "slice",
    lambda _, start, size: size,
    lambda x, start, size: x[tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))],
    Role.COPIES,
    _reorder,
)
_define(
    "pad",
    lambda shape, pads, value: [size + sum(pair) for size, pair in zip(shape, pads, strict=True)],
    lambda x, pads, value: F.pad(x, [amount for pair in pads[::-1] for amount in pair], value=value),
    Role.COPIES,
    _reorder,
)
_define(
    "tile",
    lambda shape, multiples: [size * count for size, count in zip(shape, multiples, strict=True)],
    lambda x, multiples: x.repeat(multiples),
    Role.COPIES,
    _reorder,
)
_define("concat", _concat_shape, lambda *parts, axis: torch.cat(parts, axis), Role.COPIES, _renumber)
_define("reverse", _same, lambda x, axis: x.flip(axis), Role.COPIES, _renumber)
# Rows of [N, K, C] by N * W indices of any shape, to [N, W, C].
_define("gather", lambda x, indices: (x[0], math.prod(indices) // x[0], x[2]), _gather, Role.COPIES)


# Reductions.


def _reduced(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _reduction(name: str, meaning: Callable[..., Tensor], role: Role = Role.COMPUTES, **traits: Any) -> None:
    _define(name, _reduced, lambda x, axes: meaning(x, axes, keepdim=True), role, _renumber, **traits)


for _name in ("sum", "mean", "any", "all"):
    _reduction(_name, getattr(torch, _name))
_reduction("amax", torch.amax, Role.COPIES)
_reduction("amin", torch.amin, Role.COPIES)
_reduction("prod", lambda x, axes, keepdim: x.prod(axes[0], keepdim))  # over one axis, as is argmax
_reduction("argmax", lambda x, axes, keepdim: x.argmax(axes[0], keepdim), dtype=DType.INT32)


# Operators over the last axis.


def _normalize(x: Tensor, center: bool, eps: float, gains: Shape | None = None) -> Tensor:
    """`gains` are small whole numbers that multiply the channels first."""
    x = x if gains is None else x * torch.tensor(gains)
    return (F.layer_norm if center else F.rms_norm)(x, [x.shape[-1]], eps=eps)


_define("softmax", _same, lambda x: x.softmax(-1))
_define("normalize", _same, _normalize)
_define("linear", lambda x, weight, _: (*x[:-1], weight[0]), F.linear, Role.WEIGHTED)
_define("matmul", lambda a, b: (*a[:2], b[2]), torch.bmm)
# `long_tail` tells a lowering that many tiny probabilities add up to something.
_define("attend", lambda s, v, **_: (*s[:2], v[2]), lambda scores, v, long_tail=False: torch.bmm(scores.softmax(-1), v))


# Operators over images. Output sizes round down, as PyTorch's do.


def window_counts(image: Shape, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape = (1, 1)) -> Shape:
    return tuple(
        (image[1 + i] + pad[2 * i] + pad[2 * i + 1] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1
        for i in (0, 1)
    )


def _conv_shape(x: Shape, weight: Shape, _: Shape, stride: Shape, pad: Shape, dilation: Shape, groups: int) -> Shape:
    return (x[0], *window_counts(x, weight[1:3], stride, pad, dilation), weight[0])


def _pool_shape(x: Shape, kernel: Shape, stride: Shape, pad: Shape) -> Shape:
    return (x[0], *window_counts(x, kernel, stride, pad), x[3])


def _nchw(x: Tensor, pad: Shape = (0, 0, 0, 0), value: float = 0.0) -> Tensor:
    x = x.permute(0, 3, 1, 2)
    return F.pad(x, (*pad[2:], *pad[:2]), value=value) if any(pad) else x


def _conv(x: Tensor, weight: Tensor, bias: Tensor, stride: Shape, pad: Shape, dilation: Shape, groups: int) -> Tensor:
    if weight.numel() == groups and stride == (1, 1) and not any(pad):  # PyTorch's own kernel is slow on this one
        return torch.addcmul(bias, x, weight.ravel())
    even = pad[::2] == pad[1::2]
    image = _nchw(x) if even else _nchw(x, pad)
    return F.conv2d(image, _nchw(weight), bias, stride, pad[::2] if even else 0, dilation, groups).permute(0, 2, 3, 1)


def _max_pool(x: Tensor, kernel: Shape, stride: Shape, pad: Shape) -> Tensor:
    return F.max_pool2d(_nchw(x, pad, -math.inf), kernel, stride).permute(0, 2, 3, 1)


def _avg_pool(x: Tensor, kernel: Shape, stride: Shape, pad: Shape) -> Tensor:
    total, cells = (F.avg_pool2d(_nchw(t, pad), kernel, stride) for t in (x, torch.ones_like(x[:1, ..., :1])))
    return (total / cells).permute(0, 2, 3, 1)


def _resize(x: Tensor, size: Shape, mode: str, align_corners: bool) -> Tensor:
    return F.interpolate(_nchw(x), size, mode=mode, align_corners=align_corners or None).permute(0, 2, 3, 1)


_define("conv", _conv_shape, _conv, Role.WEIGHTED)  # weights are [out, height, width, in / groups]
_define("max_pool", _pool_shape, _max_pool, Role.COPIES)
_define("avg_pool", _pool_shape, _avg_pool, Role.BLENDS)  # padding does not count
# `mode` is "nearest", "nearest-exact" or "bilinear", sampled by the ratio of the sizes.
_define("resize", lambda x, size, **_: (x[0], *size, x[3]), _resize, Role.BLENDS)
