"""Operators that change the element type."""

from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import DType, TensorType, Value
from tosac_schemas.tosa import checks
from tosac_schemas.tosa.checks import FLOATS, INTEGERS
from tosac_schemas.tosa.library import register_fake_tosa_op

_ONE_WAY_CASTS = {
    **{(a, b): "INT" for a in (DType.BOOL, *INTEGERS) for b in INTEGERS if a is not b},
    **{(a, b): needs for a in (*INTEGERS, DType.FP32) for b, needs in FLOATS.items() if a is not b},
}
_CASTS = _ONE_WAY_CASTS | {(b, a): needs for (a, b), needs in _ONE_WAY_CASTS.items()}
_RESCALED = {**INTEGERS, DType.INT48: "int16"}
_ROUNDING_MODES = {"SINGLE_ROUND": "INT", "DOUBLE_ROUND": "doubleround"}
_NARROW = (DType.INT8, DType.INT16)


@register_fake_tosa_op("CAST(Tensor input, ScalarType out_dtype) -> Tensor", checks.ALL_SPECS)
def cast(input: Value, out_dtype: DType) -> TensorType:
    if (input.dtype, out_dtype) not in _CASTS:
        raise TosaValueError(f"there is no cast from {input.dtype} to {out_dtype}")
    checks.check_type((input.dtype, out_dtype), _CASTS, "(input, output)")
    return TensorType(input.shape, out_dtype)


@register_fake_tosa_op(
    "RESCALE(Tensor input, Tensor multiplier, Tensor shift, Tensor input_zp, Tensor output_zp, ScalarType out_dtype, "
    'bool scale32=True, str rounding_mode="SINGLE_ROUND", bool per_channel=False, bool input_unsigned=False, '
    "bool output_unsigned=False) -> Tensor",
    checks.INT_SPECS,
)
def rescale(
    input: Value,
    multiplier: Value,
    shift: Value,
    input_zp: Value,
    output_zp: Value,
    out_dtype: DType,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> TensorType:
    checks.check_type(input.dtype, _RESCALED, "input type")
    checks.check_type(out_dtype, INTEGERS, "output type")
    checks.check_type(rounding_mode, _ROUNDING_MODES, "rounding_mode")
    if scale32 and input.dtype is DType.INT48:
        raise TosaValueError("an int48 input needs scale32=False")
    if not scale32 and rounding_mode == "DOUBLE_ROUND":
        raise TosaValueError("DOUBLE_ROUND needs scale32=True")
    if input_unsigned and output_unsigned:
        raise TosaValueError("input and output cannot both be unsigned")
    if (input_unsigned or output_unsigned) and not (input.dtype in _NARROW and out_dtype in _NARROW):
        raise TosaValueError(f"only 8- and 16-bit types can be unsigned, not {input.dtype} to {out_dtype}")
    if per_channel and not input.rank:
        raise TosaValueError("per_channel needs an input of rank 1 or more")
    channels = input.shape[-1] if per_channel else 1
    checks.check_constant("multiplier", multiplier, DType.INT32 if scale32 else DType.INT16, channels)
    checks.check_constant("shift", shift, DType.INT8, channels)
    if not per_channel:  # per-channel shifts come from the weights, which a trial must not read
        checks.check_range("shift", (shift.data.item(),), 2, 62)
    _check_zero_point("input_zp", input_zp, input.dtype, input_unsigned)
    _check_zero_point("output_zp", output_zp, out_dtype, output_unsigned)
    return TensorType(input.shape, out_dtype)


def _check_zero_point(name: str, value: Value, dtype: DType, unsigned: bool) -> None:
    if not unsigned or dtype is not DType.INT16:
        return checks.check_zero_point(name, value, dtype)
    checks.check_constant(name, value, dtype)
    if (zero_point := value.data.item() & 0xFFFF) not in (0, 32768):
        raise TosaValueError(f"{name} must be 0 or 32768 for unsigned int16, not {zero_point}")
