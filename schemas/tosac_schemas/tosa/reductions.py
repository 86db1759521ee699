"""Operators that sum or search along whole axes: reductions, matrix products and Fourier transforms."""

from functools import partial

from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import DType, TensorType, Value
from tosac_schemas.shapes import resized
from tosac_schemas.tosa import checks
from tosac_schemas.tosa.checks import ALL_SPECS, BOOLS, FLOATS, INTEGERS, NAN_MODE, ProfileByType
from tosac_schemas.tosa.library import register_fake_tosa_op

_REDUCTIONS: list[tuple[str, str, ProfileByType]] = [
    ("REDUCE_ALL REDUCE_ANY", "", BOOLS),
    ("REDUCE_MAX REDUCE_MIN", f", {NAN_MODE}", {**INTEGERS, **FLOATS}),
    ("REDUCE_PRODUCT", "", FLOATS),
    ("REDUCE_SUM", "", {DType.INT32: "INT", **FLOATS}),
]

_MATMUL_TYPES = {
    (DType.INT8, DType.INT32): "INT",
    (DType.INT16, DType.INT48): "int16",
    (DType.FP16, DType.FP16): "FP",
    (DType.FP16, DType.FP32): "FP",
    (DType.BF16, DType.FP32): "bf16",
    (DType.FP32, DType.FP32): "FP",
}
_WIDENED = {DType.INT8: DType.INT32, DType.INT16: DType.INT48, DType.BF16: DType.FP32}
_FFT_SPECS = [f"{spec}+fft" for spec in checks.FP_SPECS]


def reduce(types: ProfileByType, input: Value, axis: int, nan_mode: str = "PROPAGATE") -> TensorType:
    checks.check_type(input.dtype, types)
    checks.check_axis(input, axis)
    checks.check_nan_mode(nan_mode)
    return TensorType(resized(input.shape, axis, 1), input.dtype)


for _names, _more, _types in _REDUCTIONS:
    for _name in _names.split():
        _schema = f"{_name}(Tensor input, int axis{_more}) -> Tensor"
        register_fake_tosa_op(_schema, checks.specs_with(_types))(partial(reduce, _types))


@register_fake_tosa_op(f"ARGMAX(Tensor input, int axis, {NAN_MODE}) -> Tensor", ALL_SPECS)
def argmax(input: Value, axis: int, nan_mode: str) -> TensorType:
    reduce(checks.ACTIVATIONS, input, axis, nan_mode)
    return TensorType(resized(input.shape, axis), DType.INT32)


@register_fake_tosa_op(
    "MATMUL(Tensor A, Tensor B, Tensor A_zp, Tensor B_zp, ScalarType? out_dtype=None) -> Tensor", ALL_SPECS
)
def matmul(a: Value, b: Value, a_zp: Value, b_zp: Value, out_dtype: DType | None) -> TensorType:
    out_dtype = out_dtype or _WIDENED.get(a.dtype, a.dtype)
    checks.check_type((a.dtype, out_dtype), _MATMUL_TYPES, "(input, output)")
    checks.check_dtype("B", b, a.dtype)
    if a.rank != 3 or b.rank != 3 or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise TosaValueError(f"the operands must be [N, H, C] and [N, C, W], not {a.type} and {b.type}")
    checks.check_zero_point("A_zp", a_zp, a.dtype)
    checks.check_zero_point("B_zp", b_zp, a.dtype)
    return TensorType((*a.shape[:2], b.shape[2]), out_dtype)


@register_fake_tosa_op("RFFT2D(Tensor input_real, bool local_bound=False) -> (Tensor, Tensor)", _FFT_SPECS)
def rfft2d(input_real: Value, local_bound: bool) -> tuple[TensorType, ...]:
    checks.check_dtype("input_real", input_real, DType.FP32)
    checks.check_rank("input_real", input_real, 3)
    batch, height, width = input_real.shape
    checks.check_range("height and width", (height, width), 1, checks.level().max_kernel)
    if height.bit_count() != 1 or width.bit_count() != 1:
        raise TosaValueError(f"height {height} and width {width} must be powers of two")
    return (TensorType((batch, height, width // 2 + 1), DType.FP32),) * 2


@register_fake_tosa_op(
    "FFT2D(Tensor input_real, Tensor input_imag, bool inverse=False, bool local_bound=False) -> (Tensor, Tensor)",
    _FFT_SPECS,
)
def fft2d(input_real: Value, input_imag: Value, inverse: bool, local_bound: bool) -> tuple[TensorType, ...]:
    rfft2d(input_real, local_bound)
    if (input_imag.shape, input_imag.dtype) != (input_real.shape, input_real.dtype):
        raise TosaValueError(f"input_real {input_real.type} and input_imag {input_imag.type} differ")
    return (TensorType(input_real.shape, DType.FP32),) * 2
