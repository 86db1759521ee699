"""The .tflite writer against LiteRT's own bindings, and the reader against damaged files."""

import contextlib
import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from tosac.runtime.litert import Interpreter
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, Op, Quant, TensorType, Value
from tosac_serializer import flatbuffer
from tosac_serializer.tflite import read_tflite, write_tflite
from tosac_serializer.tflite_format import ACTIVATIONS, CODES, OPTIONS, TYPES


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, zebra, apple):
        return {"sum": self.conv(self.conv(zebra).tanh()) + apple, "odds": apple.softmax(1)}


@pytest.fixture(scope="module")
def data(subject):
    torch.manual_seed(0)
    return subject.files(subject(Twice(), (1, 3, 5, 5), (1, 3, 5, 5)).compile("micro"))["partition0.tflite"]


@pytest.fixture(scope="module")
def schema():
    return pytest.importorskip("ai_edge_litert.schema_py_generated")


def test_our_numbers_are_the_schemas(schema):
    assert CODES.items() <= vars(schema.BuiltinOperator).items()
    assert ACTIVATIONS.items() <= vars(schema.ActivationFunctionType).items()
    assert all(getattr(schema.TensorType, dtype.upper()) == number for dtype, number in TYPES.items())


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_bindings_read_each_option_under_its_name(schema, kind):
    x = Value(TensorType((1,), DType.FP32))
    for name, (_, default) in OPTIONS[kind].fields.items():
        op = Op(kind, (x,), (Value(x.type),), {name: 1 - default})
        model = schema.ModelT.InitFromPackedBuf(write_tflite(Graph((x,), (op,), op.outputs)))
        options = vars(model.subgraphs[0].operators[0].builtinOptions)
        found = {re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", key): v for key, v in options.items()}
        expected = {key: field[1] for key, field in OPTIONS[kind].fields.items()} | op.attrs
        assert {key: v for key, v in expected.items() if key[0] != "_"}.items() <= found.items()


def test_buffers_are_aligned_and_shared(schema, data):
    model = schema.Model.GetRootAs(data)
    buffers = [model.Buffers(index).DataAsNumpy() for index in range(1, model.BuffersLength())]
    start = np.frombuffer(data, np.uint8).ctypes.data
    assert {(buffer.ctypes.data - start) % 16 for buffer in buffers} == {0}
    assert model.Buffers(0).DataLength() == 0
    assert [len(buffer) for buffer in buffers].count(3**4) == 1


def test_versions_are_those_of_the_int8_kernels(data):
    versions = {op.kind: op.attrs["version"] for op in read_tflite(data).ops}
    assert versions.items() >= {"CONV_2D": 3, "TANH": 2, "ADD": 2, "SOFTMAX": 2}.items()


def test_the_signature_keeps_names_and_order(schema, data):
    (signature,) = schema.ModelT.InitFromPackedBuf(data).signatureDefs
    assert [port.name for port in (*signature.inputs, *signature.outputs)] == [b"zebra", b"apple", b"sum", b"odds"]
    runner = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(model_content=data).get_signature_runner()
    arrays = [np.random.default_rng(seed).integers(-128, 128, (1, 5, 5, 3), np.int8) for seed in (0, 1)]
    named = runner(zebra=arrays[0], apple=arrays[1])  # with LiteRT's default delegate, as an application would
    for name, expected in zip(("sum", "odds"), Interpreter(data, "litert-reference")(arrays), strict=True):
        np.testing.assert_allclose(named[name], expected, atol=2)


def test_a_file_survives_the_round_trip(schema, data):
    assert write_tflite(read_tflite(data)) == data
    builder = pytest.importorskip("flatbuffers").Builder()
    builder.Finish(schema.ModelT.InitFromPackedBuf(data).Pack(builder), b"TFL3")  # which leaves out default values
    assert write_tflite(read_tflite(bytes(builder.Output()))) == data


def test_a_damaged_file_is_read_or_refused(data):
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(data[: draw.randrange(len(data))] if draw.random() < 0.1 else data)
        for _ in range(draw.randint(1, 6)):
            start = draw.randrange(len(damaged) + 1)
            damaged[start : start + 4] = draw.choice([draw.randbytes(4), b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
        refused += 1
        with contextlib.suppress(TosacError):
            graph = read_tflite(bytes(damaged))
            assert all(value.data.shape == value.shape for value in graph.constants())
            refused -= 1
    assert 500 < refused < 1500


def test_a_file_beyond_the_formats_limit_is_refused(data, monkeypatch):
    monkeypatch.setattr(flatbuffer, "MAX_BYTES", len(data) - 1)
    with pytest.raises(TosacError, match="2 GiB"):
        write_tflite(read_tflite(data))


@pytest.mark.parametrize(("engine", "package"), [("litert-reference", "ai_edge_litert"), ("micro", "tflite_micro")])
def test_a_file_that_aborts_the_runtime_is_an_error(data, engine, package, capfd):
    pytest.importorskip(package)
    x, y = (Value(TensorType((1, 4), DType.INT8, Quant(1 / 256, -128))) for _ in range(2))
    without_beta = write_tflite(Graph((x,), (Op("SOFTMAX", (x,), (y,)),), (y,)))
    with pytest.raises(TosacError, match="could not run the model"):
        Interpreter(without_beta, engine)([np.zeros((1, 4), np.int8)])
    assert len(Interpreter(data, engine)([np.zeros((1, 5, 5, 3), np.int8)] * 2)) == 2
    assert capfd.readouterr() == ("", "")
