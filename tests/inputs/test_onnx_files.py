"""ONNX files, against ONNX Runtime. scripts/onnx_node_tests.py runs ONNX's own cases for each operator."""

import itertools
import random

import numpy as np
import onnx
import pytest
import torch

import tosac
from model_files import assert_same, normal, on_onnx_runtime, onnx_file
from toolkit import FLOAT, U85, assert_whole
from tosac.cli import main
from tosac_serializer.tosa import read_tosa

CNN = """cnn (float[batch, 3, 9, side] image) => (float[batch, 4] scores, float[batch, 8, 5, ?] maps) {
    [stem] c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (image, kernel)
    maps = Relu (c)
    pooled = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (maps)
    means = GlobalAveragePool (pooled)
    shape = Shape <end = 1> (means)
    rest = Constant <value_ints = [-1]> ()
    sizes = Concat <axis = 0> (shape, rest)
    rows = Reshape (means, sizes)
    [head] scores = Gemm <transB = 1> (rows, weight)
}"""
WEIGHTS = {"kernel": normal(8, 3, 3, 3), "weight": normal(4, 8)}
IMAGE = normal(1, 3, 9, 10)


def assert_agrees(path, *inputs):
    compiled = tosac.compile(path, inputs, target=FLOAT)
    assert_whole(compiled)
    assert min(compiled.report.sqnr_db.values()) > 90
    assert_same(compiled.on("reference")(*inputs), on_onnx_runtime(path, *inputs))
    return compiled


def test_shape_arithmetic_is_folded_and_the_names_are_the_files(tmp_path):
    path = onnx_file(tmp_path, CNN, **WEIGHTS)
    assert assert_agrees(path, IMAGE)(image=IMAGE).maps.shape == (1, 8, 5, 5)
    data = [normal(1, 3, 9, 10, seed=seed) for seed in range(4)]
    compiled = tosac.compile(path, IMAGE, target=U85, calibration=data, overrides={"head": "float"})
    assert [op.module for op in compiled.report.host_ops] == ["head"]
    verification = compiled.verify(data, min_sqnr_db=25)
    assert verification.passed and any("stem" in layer.name for layer in verification.layers)


def test_external_data_halves_and_sparse_weights(tmp_path):
    text = "g (float[1, 8] x) => (float[1, 4] y) { w = Cast <to = 1> (half)  p = MatMul (x, w)  y = MatMul (p, few) }"
    path = onnx_file(tmp_path, text, half=normal(8, 600).astype(np.float16))
    model, parts = onnx.load(path), (np.float32([2, 3]), np.array([1, 2398]))
    values, places = (onnx.numpy_helper.from_array(each, "few") for each in parts)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [600, 4]))
    onnx.save(model, path, save_as_external_data=True, location="weights.data")
    assert_agrees(path, normal(1, 8))
    (tmp_path / "weights.data").unlink()
    with pytest.raises(tosac.TosacError, match="external data"):
        tosac.compile(path, target=FLOAT)


def test_an_operator_that_onnx_defines_by_others_has_its_defaults(tmp_path):
    path = onnx_file(tmp_path, "g (float[2, 3, 4, 5] x) => (float[2, 3, 4, 5] y) { y = MeanVarianceNormalization (x) }")
    x = normal(2, 3, 4, 5) + np.float32([0, 2, 4])[:, None, None]
    assert_same(
        tosac.compile(path, target=FLOAT)(x), [(x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True)]
    )


def test_every_resize(tmp_path):
    modes = [f'mode = "nearest", nearest_mode = "{each}"' for each in ("floor", "round_prefer_floor", "ceil")]
    modes += ['mode = "linear"', 'mode = "cubic"', 'mode = "linear", antialias = 1']
    transforms = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    forms = list(enumerate(itertools.product(modes, transforms)))
    nodes = (f'y{i} = Resize <{m}, coordinate_transformation_mode = "{t}"> (x, , , sizes)' for i, (m, t) in forms)
    outputs = ", ".join(f"float[1, 2, 10, 4] y{i}" for i, _ in forms)
    text = f"g (float[1, 2, 5, 9] x) => ({outputs}) {{ {' '.join(nodes)} }}"
    assert_agrees(onnx_file(tmp_path, text, sizes=[1, 2, 10, 4]), normal(1, 2, 5, 9))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip = 0.7"),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        ("RNN", 1, ""),
    ],
)
def test_recurrent_layers(kind, gates, attributes, tmp_path):
    text = f"""g (float[3, 1, 4] x, float[2, 1, 5] h) => (float[3, 2, 1, 5] y, float[2, 1, 5] last) {{
        y, last = {kind} <hidden_size = 5, direction = "bidirectional" {attributes}> (x, w, r, b, , h)
    }}"""
    weights = {"w": normal(2, 5 * gates, 4), "r": normal(2, 5 * gates, 5), "b": normal(2, 10 * gates)}
    assert_agrees(onnx_file(tmp_path, text, **weights), normal(3, 1, 4), normal(2, 1, 5))


BRANCHING = """g (float[2] x, int64 rate) => (float[2] y) {
    is_fast = Equal (rate, fast)
    [choice] y = If (is_fast) <
        then_branch = a () => (float[2] z) { z = Tanh (x) }, else_branch = b () => (float[2] z) { z = Neg (x) }
    >
}"""


def test_an_input_that_decides_a_branch_is_fixed_at_its_example(tmp_path):
    path, x = onnx_file(tmp_path, BRANCHING, fast=np.int64(16000)), normal(2)
    compiled = assert_agrees(path, x, np.array(16000))
    assert_same(compiled(x), [np.tanh(x)])
    with pytest.raises(tosac.TosacError, match="compiled for rate=16000"):
        compiled(x, np.array(8000))
    with pytest.raises(tosac.TosacError, match="input rate decides"):
        tosac.compile(path, target=FLOAT)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_quantized_file_keeps_its_scales_and_integers(dtype, tmp_path):
    text = """g (float[1, 4, 6, 6] x) => (float[1, 8, 3, 3] y) {
        xq = QuantizeLinear (x, sx, z)  xr = DequantizeLinear (xq, sx, z)
        wr = DequantizeLinear <axis = 0> (w, sw)  br = DequantizeLinear <axis = 0> (b, sb)
        c = Conv <pads = [1, 1, 1, 1]> (xr, wr, br)
        cq = QuantizeLinear (c, sy, z)  cr = DequantizeLinear (cq, sy, z)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (cr)
        pq = QuantizeLinear (p, sy, z)  y = DequantizeLinear (pq, sy, z)
    }"""
    w, sw, x = (
        (normal(8, 4, 3, 3) * 20).astype(np.int8),
        np.linspace(0.01, 0.02, 8, dtype=np.float32),
        normal(1, 4, 6, 6),
    )
    scales = {"sx": np.float32(0.03), "sy": np.float32(0.06), "sw": sw, "sb": sw * np.float32(0.03)}
    path = onnx_file(
        tmp_path, text, w=w, b=np.arange(8, dtype=np.int32) * 99, z=dtype(np.iinfo(dtype).min + 120), **scales
    )
    compiled = tosac.compile(path, target=U85)
    assert_whole(compiled)
    (partition,) = compiled.report.partitions
    assert [(p.scale, p.zero_point) for p in (*partition.inputs, *partition.outputs)] == [
        (scales["sx"], -8),
        (scales["sy"], -8),
    ]
    compiled.save(tmp_path / "bundle")
    stored = [value.data for value in read_tosa((tmp_path / "bundle/partition0.tosa").read_bytes()).constants()]
    assert any(np.array_equal(each, w.transpose(0, 2, 3, 1)) for each in stored)
    assert_same(compiled.on("npu")(x), on_onnx_runtime(path, x), tolerance=0.061)
    assert compiled.report.sqnr_db["output"] > 40


@pytest.mark.parametrize("node", ["Max (xr, bound)", "Clip (xr, bound)", "Pad (xr, pads, bound)"])
def test_a_constant_between_two_grids_is_rounded_once(node, tmp_path):
    text = f"""g (float[1, 64] x) => (float[1, ?] y) {{
        xq = QuantizeLinear (x, sx, z)  xr = DequantizeLinear (xq, sx, z)
        m = {node}
        mq = QuantizeLinear (m, sy, z)  y = DequantizeLinear (mq, sy, z)
    }}"""
    numbers = {"sx": np.float32(0.17), "sy": np.float32(0.0313), "bound": np.float32(-0.4), "z": np.int8(3)}
    path, x = onnx_file(tmp_path, text, pads=np.array([0, 2, 0, 2]), **numbers), normal(1, 64)
    assert_same(tosac.compile(path, x, target=U85).on("npu")(x), on_onnx_runtime(path, x), tolerance=1e-4)


@pytest.mark.parametrize(
    ("text", "example", "message"),
    [
        (CNN, None, r"image: float32\[batch, 3, 9, side\] has a dynamic shape"),
        (CNN, normal(1, 4, 9, 9), "but the example has the shape"),
        (CNN, {"picture": IMAGE}, "has no input picture"),
        ("g (float[2] x) => (float[2] y) { [odd] y = acme.Magic (x) }", None, r"odd \(Magic\).*acme"),
        ("g (float[2] x, int64[2] s) => (float[2] y) { [fold] y = Reshape (x, s) }", None, "fold.*only at run time"),
        ("g (float[2, 3] x) => (float[2] y) { [square] y = MatMul (x, x) }", None, "square.*does not run"),
        (
            "g (float[9] x) => (float[2] y) { r = Constant <value_ints = [4000000000]> () y = Tile (x, r) }",
            None,
            "1 GiB",
        ),
    ],
)
def test_refusals_name_the_cause(text, example, message, tmp_path):
    with pytest.raises(tosac.TosacError, match=message):
        tosac.compile(onnx_file(tmp_path, text, **WEIGHTS), example, target=FLOAT)


def test_a_damaged_file_is_refused_or_compiles(tmp_path):
    path, rng, refused = onnx_file(tmp_path, CNN, **WEIGHTS), random.Random(0), 0
    whole = path.read_bytes()
    for trial in range(25):
        place = rng.randrange(400)
        path.write_bytes(whole[:place] + (b"" if trial % 5 == 0 else rng.randbytes(1) + whole[place + 1 :]))
        try:
            tosac.compile(path, IMAGE, target=FLOAT, check=False)
        except tosac.TosacError:
            refused += 1
    assert refused > 10


def test_the_command_line(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", normal(3, 2))
    onnx_file(tmp_path, BRANCHING.replace("float[2] x", "float[n] x"), fast=np.int64(16000))
    for command, code in [
        (f"compile model.onnx -t {FLOAT} -o out --input-shape x=2 --input-value rate=8000", 0),
        ("verify out --model model.onnx --data data.npy", 0),
        (f"compile model.onnx -t {FLOAT} -o out --input-shape x=two", 2),
        (f"compile model.onnx -t {FLOAT} -o out", 1),
    ]:
        with pytest.raises(SystemExit) as exit:
            main(command.split())
        assert exit.value.code == code, capfd.readouterr()
    assert tosac.load("out")(torch.ones(2)).tolist() == [-1, -1]
