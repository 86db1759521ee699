"""Operators that slide a window over a channels-last image: convolutions, pools and resizing."""

from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import DType, Shape, TensorType, Value
from tosac_schemas.tosa import checks
from tosac_schemas.tosa.checks import ALL_SPECS, NAN_MODE
from tosac_schemas.tosa.library import register_fake_tosa_op

_CONV_TYPES = {
    (DType.INT8, DType.INT8, DType.INT32): "INT",
    (DType.INT8, DType.INT4, DType.INT32): "int4",
    (DType.INT16, DType.INT8, DType.INT48): "int16",
    (DType.FP16, DType.FP16, DType.FP16): "FP",
    (DType.FP16, DType.FP16, DType.FP32): "FP",
    (DType.BF16, DType.BF16, DType.FP32): "bf16",
    (DType.FP32, DType.FP32, DType.FP32): "FP",
}
_AVERAGE_TYPES = {
    (DType.INT8, DType.INT32): "INT",
    (DType.INT16, DType.INT32): "int16",
    **{(dtype, acc): needs for (dtype, _, acc), needs in _CONV_TYPES.items() if dtype.is_float},
}
_INTERPOLATED = {DType.INT8: DType.INT32, DType.INT16: DType.INT48}
_RESIZE_MAX_SIZE, _RESIZE_MAX_NUMERATOR, _RESIZE_MAX_SHRINK = 16383, 2048, 16


def _conv_schema(name: str, geometry: str) -> str:
    operands = "Tensor input, Tensor weight, Tensor bias, Tensor input_zp, Tensor weight_zp"
    return f"{name}({operands}, {geometry}, ScalarType acc_type, bool local_bound=False) -> Tensor"


def _check_conv(operands: tuple[Value, ...], acc_type: DType, rank: int, depthwise: bool = False) -> tuple[int, DType]:
    """Check all but the geometry, and give the output's channel count and type."""
    input, weight, bias, input_zp, weight_zp = operands
    checks.check_type((input.dtype, weight.dtype, acc_type), _CONV_TYPES, "(input, weight, acc_type)")
    checks.check_rank("input", input, rank)
    checks.check_rank("weight", weight, rank)
    if input.shape[-1] != weight.shape[2 if depthwise else -1]:
        raise TosaValueError(f"the channels of input {input.type} and weight {weight.type} differ")
    channels = weight.shape[2] * weight.shape[3] if depthwise else weight.shape[0]
    dtype = input.dtype if input.dtype in checks.FLOATS else acc_type
    if bias.dtype is not dtype or bias.shape not in ((channels,), (1,)):
        raise TosaValueError(f"bias must be {dtype}[{channels}] or {dtype}[1], not {bias.type}")
    checks.check_zero_point("input_zp", input_zp, input.dtype)
    checks.check_zero_point("weight_zp", weight_zp, weight.dtype)
    return channels, dtype


def _slide(input: Value, kernel: Shape, pad: Shape, stride: Shape, dilation: Shape = (1, 1)) -> list[int]:
    """The output's shape without its channels."""
    level = checks.level()
    checks.check_range("pad", pad, 0, level.max_kernel)
    checks.check_range("stride", stride, 1, level.max_stride)
    shape = [input.shape[0]]
    for axis, size in enumerate(input.shape[1:-1]):
        if min(kernel[axis], dilation[axis]) < 1 or kernel[axis] * dilation[axis] > level.max_kernel:
            raise TosaValueError(
                f"kernel {list(kernel)} and dilation {list(dilation)} must be positive, "
                f"with products of at most {level.max_kernel}"
            )
        padded, window = size + pad[2 * axis] + pad[2 * axis + 1], (kernel[axis] - 1) * dilation[axis] + 1
        if padded < window or (padded - window) % stride[axis]:
            raise TosaValueError(
                f"a window of {window} with stride {stride[axis]} does not fit exactly into axis {axis + 1} "
                f"of {input.type}, which is {padded} long with pad {list(pad)}"
            )
        shape.append((padded - window) // stride[axis] + 1)
    return shape


@register_fake_tosa_op(_conv_schema("CONV2D", "int[4] pad, int[2] stride, int[2] dilation"), ALL_SPECS)
@register_fake_tosa_op(_conv_schema("CONV3D", "int[6] pad, int[3] stride, int[3] dilation"), ALL_SPECS)
def conv(
    *operands: Value, pad: Shape, stride: Shape, dilation: Shape, acc_type: DType, local_bound: bool
) -> TensorType:
    channels, dtype = _check_conv(operands, acc_type, len(stride) + 2)
    input, weight = operands[:2]
    return TensorType((*_slide(input, weight.shape[1:-1], pad, stride, dilation), channels), dtype)


@register_fake_tosa_op(_conv_schema("DEPTHWISE_CONV2D", "int[4] pad, int[2] stride, int[2] dilation"), ALL_SPECS)
def depthwise_conv2d(
    *operands: Value, pad: Shape, stride: Shape, dilation: Shape, acc_type: DType, local_bound: bool
) -> TensorType:
    channels, dtype = _check_conv(operands, acc_type, 4, depthwise=True)
    input, weight = operands[:2]
    return TensorType((*_slide(input, weight.shape[:2], pad, stride, dilation), channels), dtype)


@register_fake_tosa_op(_conv_schema("TRANSPOSE_CONV2D", "int[4] out_pad, int[2] stride"), ALL_SPECS)
def transpose_conv2d(*operands: Value, out_pad: Shape, stride: Shape, acc_type: DType, local_bound: bool) -> TensorType:
    channels, dtype = _check_conv(operands, acc_type, 4)
    input, kernel, level = operands[0], operands[1].shape[1:3], checks.level()
    checks.check_range("kernel", kernel, 1, level.max_kernel)
    checks.check_range("stride", stride, 1, level.max_stride)
    shape = [input.shape[0]]
    for axis, size in enumerate(input.shape[1:3]):
        pads = out_pad[2 * axis : 2 * axis + 2]
        checks.check_range(f"for kernel {list(kernel)}, out_pad", pads, 1 - kernel[axis], level.max_kernel)
        shape.append((size - 1) * stride[axis] + sum(pads) + kernel[axis])
    return TensorType((*shape, channels), dtype)


def _pool(input: Value, kernel: Shape, stride: Shape, pad: Shape) -> TensorType:
    checks.check_rank("input", input, 4)
    shape = _slide(input, kernel, pad, stride)
    if max(pad[:2]) >= kernel[0] or max(pad[2:]) >= kernel[1]:
        raise TosaValueError(f"pad {list(pad)} must be smaller than kernel {list(kernel)}")
    return TensorType((*shape, input.shape[3]), input.dtype)


@register_fake_tosa_op(
    "AVG_POOL2D(Tensor input, Tensor input_zp, Tensor output_zp, int[2] kernel, int[2] stride, int[4] pad, "
    "ScalarType acc_type) -> Tensor",
    ALL_SPECS,
)
def avg_pool2d(
    input: Value, input_zp: Value, output_zp: Value, kernel: Shape, stride: Shape, pad: Shape, acc_type: DType
) -> TensorType:
    checks.check_type((input.dtype, acc_type), _AVERAGE_TYPES, "(input, acc_type)")
    checks.check_zero_point("input_zp", input_zp, input.dtype)
    checks.check_zero_point("output_zp", output_zp, input.dtype)
    return _pool(input, kernel, stride, pad)


@register_fake_tosa_op(
    f"MAX_POOL2D(Tensor input, int[2] kernel, int[2] stride, int[4] pad, {NAN_MODE}) -> Tensor", ALL_SPECS
)
def max_pool2d(input: Value, kernel: Shape, stride: Shape, pad: Shape, nan_mode: str) -> TensorType:
    checks.check_type(input.dtype, checks.ACTIVATIONS)
    checks.check_nan_mode(nan_mode)
    return _pool(input, kernel, stride, pad)


@register_fake_tosa_op(
    "RESIZE(Tensor input, int[4] scale, int[2] offset, int[2] border, str mode) -> Tensor", ALL_SPECS
)
def resize(input: Value, scale: Shape, offset: Shape, border: Shape, mode: str) -> TensorType:
    checks.check_type(input.dtype, checks.ACTIVATIONS)
    checks.check_rank("input", input, 4)
    checks.check_choice("mode", mode, ("NEAREST", "BILINEAR"))
    checks.check_range("the numerators of scale", scale[::2], 1, _RESIZE_MAX_NUMERATOR)
    sizes = []
    for size, n, d, start, end in zip(input.shape[1:3], scale[::2], scale[1::2], offset, border, strict=True):
        reach, max_scale = _RESIZE_MAX_SHRINK * n, checks.level().max_scale
        if not 0 < d < reach or n // d > max_scale:
            raise TosaValueError(f"scale {n}/{d} must be above 1/{_RESIZE_MAX_SHRINK} and at most {max_scale}")
        checks.check_range("offset", (start,), -n, reach - 1)
        checks.check_range("border", (end,), -reach, n - 1)
        steps, remainder = divmod((size - 1) * n - start + end, d)
        if remainder:
            raise TosaValueError(f"scale {n}/{d}, offset {start} and border {end} do not divide size {size} exactly")
        sizes.append(steps + 1)
    checks.check_range("the input and output sizes", (*input.shape[1:3], *sizes), 1, _RESIZE_MAX_SIZE)
    dtype = _INTERPOLATED.get(input.dtype, input.dtype) if mode == "BILINEAR" else input.dtype
    return TensorType((input.shape[0], *sizes, input.shape[3]), dtype)
