""".tflite files as input, against LiteRT."""

import random

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import tosac
from model_files import TfliteFile, assert_same, normal, on_litert
from toolkit import FLOAT, U85, Net, assert_whole, build, draw, settled

IMAGE = normal(1, 6, 7, 4)
STRIDED = {"strideH": 2, "strideW": 2}
POOL = {"options": "Pool2D", "filterHeight": 3, "filterWidth": 2, **STRIDED}


def assert_agrees(path, *calls):
    compiled = tosac.compile(path, target=FLOAT)
    assert_whole(compiled)
    assert min(compiled.report.sqnr_db.values()) > 90
    for inputs, expected in zip(calls, on_litert(path, *calls), strict=True):
        assert_same(compiled(*inputs), expected)


def test_operators(tmp_path):
    file = TfliteFile()
    x, op = file.tensor(IMAGE.shape), file.op
    blocks = op("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 1], [0, 2]])
    outputs = [
        op("CONV_2D", x, normal(6, 3, 3, 2), normal(6), options="Conv2D", fusedActivationFunction=3, **STRIDED),
        op(
            "DEPTHWISE_CONV_2D",
            x,
            normal(1, 2, 2, 8),
            normal(8),
            options="DepthwiseConv2D",
            strideH=1,
            strideW=1,
            dilationHFactor=3,
        ),
        op("TRANSPOSE_CONV", [1, 12, 13, 3], normal(3, 3, 3, 4), x, normal(3), options="TransposeConv", **STRIDED),
        op("TRANSPOSE_CONV", [1, 14, 15, 3], normal(3, 3, 3, 4), x, options="TransposeConv", padding=1, **STRIDED),
        op("MAX_POOL_2D", x, **POOL),
        op("AVERAGE_POOL_2D", x, **POOL),
        op("AVERAGE_POOL_2D", x, options="Pool2D", filterHeight=4, filterWidth=2, strideH=1, strideW=1),
        op("FULLY_CONNECTED", x, normal(3, 14), normal(3), options="FullyConnected"),
        op("PRELU", x, normal(1, 1, 4)),
        op("MIRROR_PAD", x, [[0, 0], [2, 1], [0, 3], [0, 0]], options="MirrorPad", mode=0),
        op("MIRROR_PAD", x, [[0, 0], [2, 1], [0, 3], [0, 0]], options="MirrorPad", mode=1),
        op(
            "STRIDED_SLICE",
            x,
            [0, 4, -2, 1],
            [1, 0, 0, 2],
            [1, -2, 1, 1],
            options="StridedSlice",
            endMask=4,
            shrinkAxisMask=8,
        ),
        op("STRIDED_SLICE", x, [0, 0, 1], [0, 0, 3], [1, 1, 1], options="StridedSlice", ellipsisMask=1, newAxisMask=2),
        op("DEPTH_TO_SPACE", x, options="DepthToSpace", blockSize=2),
        op("BATCH_TO_SPACE_ND", op("TANH", blocks), [2, 3], [[0, 1], [2, 0]]),
        op("MEAN", x, [1, -2], options="Reducer"),
        op("CUMSUM", x, np.array(2, np.int32), options="Cumsum", exclusive=True, reverse=True),
        op("GATHER", x, [[2, 0]], options="Gather", axis=2),
        op(
            "LOCAL_RESPONSE_NORMALIZATION",
            x,
            options="LocalResponseNormalization",
            radius=1,
            bias=1,
            alpha=0.3,
            beta=0.6,
        ),
        blocks,
    ]
    for kind, options in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
        for form in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            outputs.append(op(kind, x, [11, 5], options=options, **form))
    assert_agrees(file.save(tmp_path, [x], outputs), [IMAGE])


def test_sparse_weights_in_half_floats(tmp_path):
    """Blocks of 1 by 2, of which each row stores some."""

    def level(size=0, segments=None, places=None):
        made = schema.DimensionMetadataT()
        made.denseSize, made.format = size, int(not size)
        if not size:
            made.arraySegments, made.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
            made.arraySegments.values, made.arrayIndices.values = segments, places
            made.arraySegmentsType = made.arrayIndicesType = schema.SparseIndexVector.Int32Vector
        return made

    sparsity, file = schema.SparsityParametersT(), TfliteFile()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2], [1]
    sparsity.dimMetadata = [level(3), level(segments=[0, 2, 2, 3], places=[0, 2, 1]), level(2)]
    stored = file.tensor((3, 6), "float16", normal(6).astype(np.float16), sparsity=sparsity)
    weight = file.op("DEQUANTIZE", file.op("DENSIFY", stored, results=[file.tensor((3, 6), "float16")]))
    y = file.op("FULLY_CONNECTED", x := file.tensor((1, 6)), weight, -1, options="FullyConnected")
    assert_agrees(file.save(tmp_path, [x], [y]), [normal(1, 6)])


def test_a_recurrent_layer_keeps_its_state(tmp_path):
    file = TfliteFile()
    x, states = file.tensor((1, 3, 4)), [file.tensor((1, 5), isVariable=True) for _ in range(2)]
    weights = [normal(5, width, seed=gate) for width in (4, 5) for gate in range(4)]
    operands = [x, *weights, -1, -1, -1, *(normal(5, seed=gate) for gate in range(4)), -1, -1, *states]
    y = file.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        *operands,
        options="UnidirectionalSequenceLSTM",
        fusedActivationFunction=4,
        cellClip=0.8,
    )
    assert_agrees(file.save(tmp_path, [x], [y]), *([normal(1, 3, 4, seed=seed)] for seed in range(3)))


def test_a_variable_is_state(tmp_path):
    file = TfliteFile()
    main, start = file.graph, schema.SubGraphT()
    start.tensors, start.operators, start.inputs, start.outputs = [], [], [], []
    file.model.subgraphs.append(start)

    def handle():
        return file.op(
            "VAR_HANDLE", options="VarHandle", sharedName="sum", container="", results=[file.tensor([], "resource")]
        )

    file.graph = start
    file.op("ASSIGN_VARIABLE", handle(), normal(1, 4), results=[])
    file.graph = main
    file.op("CALL_ONCE", options="CallOnce", initSubgraphIndex=1, results=[])
    x, variable = file.tensor((1, 4)), handle()
    y = file.op("ADD", file.op("READ_VARIABLE", variable, results=[file.tensor((1, 4))]), x, options="Add")
    file.op("ASSIGN_VARIABLE", variable, y, results=[])
    assert_agrees(file.save(tmp_path, [x], [y]), *([normal(1, 4, seed=seed)] for seed in range(3)))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    def forward(first, second, head, x):
        y = first(x).relu()
        return head((second(y) + y).mean((2, 3))).softmax(-1)

    model = settled(Net(forward, nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(8, 5)))
    compiled, folder = build(model, draw((1, 3, 10, 10)), "tflite"), tmp_path_factory.mktemp("quantized")
    compiled.save(folder)
    return folder / "partition0.tflite", compiled.report.partitions[0]


@pytest.mark.parametrize("has_an_example", [False, True])
def test_a_quantized_file_takes_integers_or_reals(quantized, has_an_example, tmp_path):
    path, ports = quantized
    (entering,), (leaving,) = ports.inputs, ports.outputs
    stored = (normal(*entering.shape) * 30).astype(np.int8)
    ((expected,),) = on_litert(path, [stored])
    compiled = tosac.compile(path, stored if has_an_example else None, target=U85)
    assert_whole(compiled)
    compiled.save(tmp_path)
    integers = tosac.load(tmp_path).on("npu")(stored)
    assert integers.dtype is torch.int8 and (integers.int() - torch.tensor(expected).int()).abs().max() <= 1
    assert tosac.load(tmp_path).verify([stored], model=path, min_sqnr_db=35).passed
    reals = (stored.astype(np.float32) - entering.zero_point) * np.float32(entering.scale)
    (own,) = compiled.report.partitions
    assert [(p.scale, p.zero_point) for p in (*own.inputs, *own.outputs)] == [
        (p.scale, p.zero_point) for p in (entering, leaving)
    ]
    assert_same(
        compiled(reals), [(expected.astype(np.float32) - leaving.zero_point) * np.float32(leaving.scale)], 0.005
    )
    assert compiled.report.sqnr_db["output"] > 35


def test_an_unknown_operator_is_named(tmp_path):
    file = TfliteFile()
    y = file.op("UNIQUE", x := file.tensor([4]), results=[file.tensor([1], name="distinct")])
    with pytest.raises(tosac.TosacError, match=r"distinct \(UNIQUE\)"):
        tosac.compile(file.save(tmp_path, [x], [y]), target=FLOAT)


def test_a_damaged_file_is_refused_or_compiles(quantized, tmp_path):
    whole, rng, refused = quantized[0].read_bytes(), random.Random(0), 0
    for trial in range(20):
        place = rng.randrange(1200)
        damaged = whole[:place] + (b"" if trial % 5 == 0 else rng.randbytes(4) + whole[place + 4 :])
        (tmp_path / "damaged.tflite").write_bytes(damaged)
        try:
            tosac.compile(tmp_path / "damaged.tflite", target="tosa-1.0+int", check=False)
        except tosac.TosacError:
            refused += 1
    assert refused > 8
