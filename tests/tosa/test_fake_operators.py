import pytest

from tosac_schemas.errors import TosacError, TosaValueError, Unsupported
from tosac_schemas.graph import DType, Quant, TensorType, Value, constant
from tosac_schemas.specification import TosaSpecification
from tosac_schemas.tosa import get_registered_tosa_ops, infer, make_op, register_fake_tosa_op
from tosac_serializer.tosa_format import OPERATORS

INT, FP = TosaSpecification.all_versions_and_profiles()
WIDEST = TosaSpecification.widest()


def tensor(dtype, *shape):
    return Value(TensorType(shape, DType(dtype)))


def one(dtype, value=0):
    return constant([value], DType(dtype))


def unreadable(dtype, *shape):
    return Value(TensorType(shape, DType(dtype)), data=lambda: pytest.fail("a validator read a lazy constant"))


def conv(dtype="int8", weight="int8", out="int32", input_zp=0, **changes):
    inputs = [tensor(dtype, 1, 8, 9, 3), unreadable(weight, 4, 3, 3, 3), unreadable(out, 4)]
    attrs = {"pad": (0, 1, 2, 0), "stride": (2, 1), "dilation": (1, 2), "acc_type": DType(out)} | changes
    return "CONV2D", [*inputs, one(dtype, input_zp), one(weight)], attrs


def rescale(shift=30, **attrs):
    inputs = [tensor("int8", 2), unreadable("int32", 1), one("int8", shift), one("int8"), one("int8")]
    return "RESCALE", inputs, {"out_dtype": DType.INT8, **attrs}


@pytest.mark.parametrize(
    ("dtype", "weight", "out"),
    [("int8", "int8", "int32"), ("int8", "int4", "int32"), ("int16", "int8", "int48"), ("float16",) * 3],
)
def test_conv2d_has_four_pads_and_reads_no_weights(dtype, weight, out):
    assert infer(WIDEST, *conv(dtype, weight, out)) == (TensorType((1, 4, 7, 4), DType(out)),)


def test_per_channel_scales_and_tables_stay_unread():
    x = tensor("int8", 1)
    scales = [unreadable("int32", 1), unreadable("int8", 1), one("int8"), one("int8")]
    assert infer(INT, "RESCALE", [x, *scales], {"out_dtype": DType.INT8, "per_channel": True}) == (x.type,)
    assert infer(INT, "TABLE", [x, unreadable("int8", 256)], {}) == (x.type,)


def test_make_op_fills_defaults_and_drops_quantization():
    x = Value(TensorType((1, 2, 2, 1), DType.INT8, Quant(0.5)))
    op = make_op(INT, "MAX_POOL2D", [x], {"kernel": [2, 2], "stride": [1, 1], "pad": [0] * 4})
    assert op.attrs == {"kernel": (2, 2), "stride": (1, 1), "pad": (0, 0, 0, 0), "nan_mode": "PROPAGATE"}
    assert op.output.type == TensorType((1, 1, 1, 1), DType.INT8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (conv("int16", "int8", "int48"), r"\(int16, int8, int48\) needs the int16 extension"),
        (conv("float32", "float32", "float32"), "needs the FP profile"),
        (conv(pad=(0, 0, 0, 0)), r"window of 3 with stride 2 does not fit exactly .* int8\[1, 8, 9, 3\]"),
        (conv(pad=(0, 0)), "pad needs 4 values"),
        (conv(stride=(9000, 1)), r"stride \[9000, 1\] must be from 1 to 8192"),
        (conv(dilation=(4000, 1)), "at most 8192"),
        (rescale(shift=63), r"shift \[63\] must be from 2 to 62"),
        (rescale(rounding_mode="DOUBLE_ROUND"), "needs the doubleround extension"),
        (("ADD", [tensor("int8", 2)] * 2, {}), r"int8 is not allowed; TOSA-1.0\+INT takes int32"),
        (("ABS", [tensor("int32", *[1] * 7)], {}), "rank 7; level 8k allows 6"),
        (("ABS", [tensor("int32", 2, 0)], {}), "empty or dynamic"),
        (("ABS", [tensor("int32", 2**30)], {}), "too large"),
        (("TILE", [tensor("int8", 2**16)], {"multiples": (2**15,)}), "too large"),
        (("CONCAT", [tensor("int8", 1)] * 65, {"axis": 0}), "from 1 to 64"),
        (("CLAMP", [tensor("int8", 1)], {"min_val": 0, "max_val": 200}), "must be int8 values"),
        (("NEGATE", [tensor("int8", 1)] * 3, {}), "input1_zp must be a constant"),
        (("MUL", [tensor("int8", 1), tensor("int8", 1), one("int8", 1)], {}), r"for int8, shift \[1\]"),
        (("SIGMOID", [tensor("int8", 1)], {}), r"it needs TOSA-1.0\+FP"),
        (("FFT2D", [], {}), r"it needs TOSA-1.0\+FP\+fft"),
        (("WHILE_LOOP", [], {}), "control flow is not supported"),
        (("VARIABLE_READ", [], {}), "variables are not supported"),
    ],
)
def test_rejections_name_the_operator_and_the_values(call, message):
    with pytest.raises(TosaValueError, match=f"^{call[0]}: .*{message}"):
        infer(INT, *call)


@pytest.mark.parametrize(
    "call", [conv(groups=2), conv(stride=2), ("REVERSE", [tensor("int8", 1)], {}), ("ABS", [], {})]
)
def test_a_call_that_misfits_the_schema_is_not_a_rejection(call):
    with pytest.raises(TosacError, match=call[0]) as caught:
        infer(INT, *call)
    assert not isinstance(caught.value, Unsupported)


def test_every_tensor_operator_is_registered():
    assert set(OPERATORS) - set(get_registered_tosa_ops(WIDEST)) == {
        *("CONST", "CONST_SHAPE", "CUSTOM", "COND_IF", "WHILE_LOOP", "VARIABLE", "VARIABLE_READ", "VARIABLE_WRITE")
    }


def test_a_user_operator_exists_only_in_its_specifications():
    schema = "HALVE(Tensor input, int[2] parts=[1, 2]) -> Tensor"
    assert "HALVE" not in get_registered_tosa_ops(INT)

    @register_fake_tosa_op(schema, ["tosa-1.0+int"])
    def halve(input, parts):
        if input.shape[0] % parts[1]:
            raise TosaValueError(f"{input.shape[0]} is odd")
        return input.type.with_shape([input.shape[0] // parts[1]])

    with INT:
        assert get_registered_tosa_ops()["HALVE"].rule is halve
    assert "HALVE" not in get_registered_tosa_ops(FP)
    assert infer(WIDEST, "HALVE", [tensor("int8", 6)], {}) == (TensorType((3,), DType.INT8),)
    with pytest.raises(TosaValueError, match="HALVE: 5 is odd"):
        infer(INT, "HALVE", [tensor("int8", 5)], {})
    with pytest.raises(TosacError, match="already registered for"):
        register_fake_tosa_op(schema, [FP, INT])(halve)
    with pytest.raises(TosacError, match="already registered with the schema"):
        register_fake_tosa_op("HALVE(Tensor input) -> Tensor", [FP])(halve)


@pytest.mark.parametrize(
    ("schema", "specs", "message"),
    [
        ("NEW(Tensor x) -> Tensor", ["TOSA-2.0+INT"], "unknown TOSA version"),
        ("NEW(Tensor x) -> Tensor", [], "at least one"),
        ("NEW(Tensor x)", [INT], "not a schema"),
        ("NEW(Tensor x, Device where) -> Tensor", [INT], "cannot read the argument"),
        ("NEW(Tensor x, int n=two) -> Tensor", [INT], "cannot read the default"),
        ("NEW(Tensor? x) -> Tensor", [INT], "required tensors"),
        ("NEW(Tensor x, int x) -> Tensor", [INT], "same name"),
        ("NEW(int n, Tensor x) -> Tensor", [INT], "before the attributes"),
    ],
)
def test_bad_registrations_are_refused(schema, specs, message):
    with pytest.raises(TosacError, match=message):
        register_fake_tosa_op(schema, specs)
