import random
import struct

import numpy as np
import pytest

from tosac.runtime.reference import run_reference
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, Op, constant
from tosac_schemas.specification import TosaSpecification
from tosac_serializer import flatbuffer
from tosac_serializer.tosa import read_tosa, tensor_names, write_tosa
from tosac_serializer.tosa_format import DTYPES, pack


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16, DType.FP32])
def test_graphs_read_back_and_the_bytes_repeat(random_network, dtype):
    graph, _ = random_network(0, dtype, layers=30)
    data = write_tosa(graph)
    assert data == write_tosa(random_network(0, dtype, layers=30)[0])
    again = read_tosa(data)
    assert [op.kind for op in again.ops] == [op.kind for op in graph.ops]
    assert write_tosa(again) == data


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants_of_each_type_survive(build, dtype):
    least, greatest = dtype.limits if dtype.is_integer else (-2.5, np.inf)
    value = constant(np.array([[least + (dtype is DType.INT4), 0, 1], [-1, greatest, 2], [3, 4, 5]]).T, dtype)
    build.IDENTITY(value)
    (read,) = read_tosa(write_tosa(build.graph())).constants()
    assert read.type == value.type
    np.testing.assert_array_equal(read.data, value.data)


def test_narrow_types_are_packed():
    assert pack(np.array([1, -2, 3]), DType.INT4).hex() == "e103"
    assert pack(np.array([-2, 258]), DType.INT48).hex() == "feffffffffff020100000000"
    with pytest.raises(TosacError, match="from -7 to 7"):
        pack(np.array([-8]), DType.INT4)


def test_header_and_alignment(build):
    weights = constant(np.arange(100, 111), DType.INT8)
    build.IDENTITY(weights)
    data = write_tosa(build.graph())
    version = flatbuffer.Reader(data).root("TOSA").table(0)
    assert [version.scalar(field) for field in range(4)] == [1, 0, 0, 0]
    assert struct.pack("<4i", 1, 0, 0, 0) in data, "the draft flag defaults to true, so it must be written"
    assert data.index(weights.data.tobytes()) % 8 == 0


def test_names_are_kept_and_made_unique(build):
    wanted = ["x", "x", "x_1", "", "tensor", "shape", "a\0\ud800é"]
    build.RESHAPE(
        build.CONCAT(*(build.input([i], DType.INT8, name) for i, name in enumerate(wanted)), axis=0), shape=[7]
    )
    graph = build.graph()
    names = tensor_names(graph)
    assert len(set(names.values())) == len(names)
    assert [names[graph.inputs[i]] for i in (0, 4, 5)] == ["x", "tensor", "shape"]
    assert [value.name for value in read_tosa(write_tosa(graph)).inputs] == [names[value] for value in graph.inputs]
    assert run_reference(write_tosa(graph), build.arrays)[0].tolist() == list(range(7))


def test_equal_zero_points_are_stored_once(build):
    x = build.input([1], DType.INT8)
    for zero_point in (3, 3, 4):
        x = build.NEGATE(x, constant([zero_point], DType.INT8), constant([3], DType.INT8))
    assert [value.data.item() for value in read_tosa(write_tosa(build.graph())).constants()] == [3, 4]


def test_what_a_file_cannot_hold_is_explained(build, monkeypatch):
    x, y = build.input([1], DType.INT64), build.input([1], DType.INT8)
    with pytest.raises(TosacError, match="no type int64"):
        write_tosa(Graph((x,), (), (x,)))
    with pytest.raises(TosacError, match=r"MINE is not a TOSA 1\.0 operator"):
        write_tosa(Graph((), (Op("MINE", (), (y,)),), (y,)))
    monkeypatch.setattr(flatbuffer, "MAX_BYTES", 1000)
    with pytest.raises(TosacError, match="2 GiB"):
        write_tosa(Graph((), (), (constant(np.zeros(1001), DType.INT8),)))


def test_reading_validates_against_a_specification(random_network):
    with pytest.raises(TosacError, match="needs the int16 extension"):
        read_tosa(write_tosa(random_network(0, DType.INT16)[0]), TosaSpecification.create_from_string("TOSA-1.0+INT"))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16, DType.FP32])
def test_damaged_files_raise_only_our_error(random_network, dtype):
    rng, refused = random.Random(0), 0
    for seed in range(10):
        good = write_tosa(random_network(seed, dtype, layers=1)[0])
        for _ in range(60):
            data, position = bytearray(good), rng.randrange(len(good) // 4) * 4
            word = rng.choice([0, 1, rng.randrange(80), 2**31 - 1, 2**31, 2**32 - 4, rng.getrandbits(32)])
            data[position : position + 4] = struct.pack("<I", word)
            try:
                read_tosa(bytes(data[: rng.choice([None, None, None, position])]))
            except TosacError:
                refused += 1
    assert refused > 300


def test_a_small_file_cannot_demand_quadratic_work():
    out = flatbuffer.Writer()
    name = out.string("t")
    table = out.table("o", out.objects([name] * 1000))
    root = flatbuffer.Reader(out.finish(out.table("o", out.objects([table] * 1000)), "TEST")).root("TEST")
    with pytest.raises(TosacError, match="damaged"):
        [each.strings(0) for each in root.tables(0)]
