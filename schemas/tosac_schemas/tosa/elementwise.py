"""Operators that work on each element alone: activations, arithmetic, comparisons and selection."""

import math
from functools import partial

from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import DType, TensorType, Value
from tosac_schemas.tosa import checks
from tosac_schemas.tosa.checks import ALL_SPECS, ANY_PROFILE, BOOLS, FLOATS, INTEGERS, NAN_MODE, ProfileByType
from tosac_schemas.tosa.library import register_fake_tosa_op

_INT32_OR_FLOAT: ProfileByType = {DType.INT32: "INT", **FLOATS}
_MULTIPLIED: ProfileByType = {**INTEGERS, DType.INT32: ANY_PROFILE, **FLOATS}
_NEGATED: ProfileByType = {**INTEGERS, **FLOATS}

_UNARY: list[tuple[str, ProfileByType]] = [
    ("CEIL COS ERF EXP FLOOR LOG RECIPROCAL RSQRT SIGMOID SIN TANH", FLOATS),
    ("ABS", _INT32_OR_FLOAT),
    ("BITWISE_NOT", INTEGERS),
    ("CLZ", {DType.INT32: "INT"}),
    ("LOGICAL_NOT", BOOLS),
    ("IDENTITY", {**checks.MOVABLE, **dict.fromkeys(INTEGERS, ANY_PROFILE), DType.INT4: "int4", DType.INT48: "int16"}),
]

# Names, further arguments, operand types, and the result's type where it differs.
_BINARY: list[tuple[str, str, ProfileByType, DType | None]] = [
    ("ADD SUB", "", {DType.INT32: ANY_PROFILE, **FLOATS}, None),
    ("ARITHMETIC_RIGHT_SHIFT", ", bool round=False", INTEGERS, None),
    ("BITWISE_AND BITWISE_OR BITWISE_XOR", "", INTEGERS, None),
    ("INTDIV", "", {DType.INT32: ANY_PROFILE}, None),
    ("LOGICAL_AND LOGICAL_OR LOGICAL_XOR", "", BOOLS, None),
    ("LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", "", dict.fromkeys(INTEGERS, ANY_PROFILE), None),
    ("MAXIMUM MINIMUM", f", {NAN_MODE}", _INT32_OR_FLOAT, None),
    ("POW", "", FLOATS, None),
    ("EQUAL GREATER GREATER_EQUAL", "", _INT32_OR_FLOAT, DType.BOOL),
]


def unary(types: ProfileByType, input1: Value) -> TensorType:
    checks.check_type(input1.dtype, types)
    return TensorType(input1.shape, input1.dtype)


def binary(
    types: ProfileByType,
    result: DType | None,
    input1: Value,
    input2: Value,
    nan_mode: str = "PROPAGATE",
    round: bool = False,
) -> TensorType:
    checks.check_type(input1.dtype, types)
    checks.check_dtype("input2", input2, input1.dtype)
    checks.check_nan_mode(nan_mode)
    return TensorType(checks.broadcast(input1.shape, input2.shape), result or input1.dtype)


for _names, _types in _UNARY:
    for _name in _names.split():
        register_fake_tosa_op(f"{_name}(Tensor input1) -> Tensor", checks.specs_with(_types))(partial(unary, _types))

for _names, _more, _types, _result in _BINARY:
    for _name in _names.split():
        _schema = f"{_name}(Tensor input1, Tensor input2{_more}) -> Tensor"
        register_fake_tosa_op(_schema, checks.specs_with(_types))(partial(binary, _types, _result))


@register_fake_tosa_op("MUL(Tensor input1, Tensor input2, Tensor shift) -> Tensor", ALL_SPECS)
def mul(input1: Value, input2: Value, shift: Value) -> TensorType:
    result = binary(_MULTIPLIED, None if input1.dtype in FLOATS else DType.INT32, input1, input2)
    checks.check_constant("shift", shift, DType.INT8)
    checks.check_range(f"for {input1.dtype}, shift", (shift.data.item(),), 0, 63 if input1.dtype is DType.INT32 else 0)
    return result


@register_fake_tosa_op("NEGATE(Tensor input1, Tensor input1_zp, Tensor output_zp) -> Tensor", ALL_SPECS)
def negate(input1: Value, input1_zp: Value, output_zp: Value) -> TensorType:
    result = unary(_NEGATED, input1)
    checks.check_zero_point("input1_zp", input1_zp, input1.dtype)
    checks.check_zero_point("output_zp", output_zp, input1.dtype)
    return result


@register_fake_tosa_op(f"CLAMP(Tensor input, Scalar min_val, Scalar max_val, {NAN_MODE}) -> Tensor", ALL_SPECS)
def clamp(input: Value, min_val: float, max_val: float, nan_mode: str) -> TensorType:
    result = unary(checks.ACTIVATIONS, input)
    checks.check_nan_mode(nan_mode)
    if math.isnan(min_val) or math.isnan(max_val) or max_val < min_val:
        raise TosaValueError(f"min_val {min_val} and max_val {max_val} are not in order")
    if input.dtype not in FLOATS:
        least, greatest = input.dtype.limits
        if min_val < least or max_val > greatest or min_val % 1 or max_val % 1:
            raise TosaValueError(f"min_val {min_val} and max_val {max_val} must be {input.dtype} values")
    return result


@register_fake_tosa_op("TABLE(Tensor input1, Tensor table) -> Tensor", checks.INT_SPECS)
def lookup(input1: Value, table: Value) -> TensorType:
    checks.check_type(input1.dtype, {DType.INT8: "INT", DType.INT16: "int16"})
    length, result = (256, DType.INT8) if input1.dtype is DType.INT8 else (513, DType.INT32)
    checks.check_constant("table", table, input1.dtype, length)
    return TensorType(input1.shape, result)


@register_fake_tosa_op("SELECT(Tensor input1, Tensor input2, Tensor input3) -> Tensor", ALL_SPECS)
def select(input1: Value, input2: Value, input3: Value) -> TensorType:
    checks.check_dtype("the condition", input1, DType.BOOL)
    checks.check_type(input2.dtype, checks.MOVABLE)
    checks.check_dtype("input3", input3, input2.dtype)
    return TensorType(checks.broadcast(input1.shape, checks.broadcast(input2.shape, input3.shape)), input2.dtype)
