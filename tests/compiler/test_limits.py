"""Each device limit, on both sides, against Vela itself."""

import numpy as np
import pytest

from tosac.targets import get_target
from tosac.targets.ethos_u.vela import Vela, VelaError
from tosac.targets.settings import VelaOptions
from tosac.tosa.builder import TosaBuilder
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import DType, Graph, TensorType, Value, constant
from tosac_serializer.tosa import write_tosa

I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32


def conv(kernel, stride=1, pad=0):
    def emit(b, x):
        weight = constant(np.ones((4, *kernel, x.shape[3])), I8)
        geometry = {"stride": (stride, stride), "pad": (pad,) * 4, "dilation": (1, 1), "acc_type": I32}
        return b.rescale(b.emit("CONV2D", x, weight, b.scalar(0, I32), *[b.scalar(0, I8)] * 2, **geometry), 0.01, I8)

    return emit


def pool(kind, kernel, stride=1, pad=0):
    def emit(b, x):
        geometry = {"kernel": kernel, "stride": (stride, stride), "pad": (pad,) * 4}
        if kind == "max":
            return b.emit("MAX_POOL2D", x, **geometry)
        return b.emit("AVG_POOL2D", x, *[b.scalar(0, I8)] * 2, acc_type=I32, **geometry)

    return emit


def nearest(factor):
    geometry = {"scale": (2 * factor, 2) * 2, "offset": (1 - factor,) * 2, "border": (factor - 1,) * 2}
    return lambda b, x: b.emit("RESIZE", x, mode="NEAREST", **geometry)


def matmul(b, x):
    return b.rescale(b.emit("MATMUL", x, x, *[b.scalar(0, x.dtype)] * 2), 0.01, x.dtype)


def one(kind, count=1, **attrs):
    return lambda b, x: b.emit(kind, *[x] * count, **attrs)


# (operator, shape, dtype) that an Ethos-U55 takes, then one just beyond it. An Ethos-U85 takes both.
HARD_LIMITS = {
    "padded stride": ((conv((3, 3), 3, 1), (1, 13, 13, 4), I8), (conv((3, 3), 4, 1), (1, 13, 13, 4), I8)),
    "padded average": (
        (pool("avg", (8, 8), 1, 1), (1, 12, 12, 4), I8),
        (pool("avg", (9, 9), 1, 1), (1, 12, 12, 4), I8),
    ),
    "resize factor": ((nearest(8), (1, 3, 3, 4), I8), (nearest(3), (1, 3, 3, 4), I8)),
    "matmul width": ((matmul, (1, 8, 8), I8), (matmul, (1, 8, 8), I16)),
    "argmax classes": ((one("ARGMAX", axis=2), (1, 4, 127), I8), (one("ARGMAX", axis=2), (1, 4, 128), I8)),
    "maximum width": ((one("REDUCE_MAX", axis=1), (4, 8), I16), (one("REDUCE_MAX", axis=1), (4, 8), I32)),
    "comparison": ((one("MAXIMUM", 2), (4, 8), I32), (one("GREATER", 2), (4, 8), I32)),
    "bitwise": ((one("CLZ"), (4, 8), I32), (one("BITWISE_AND", 2), (4, 8), I32)),
    "transposed axis": (
        (one("TRANSPOSE", perms=(1, 0)), (65536, 2), I8),
        (one("TRANSPOSE", perms=(1, 0)), (65537, 2), I8),
    ),
}

# Beyond these Vela may still compile, but only by splitting the operator or against its own documentation.
CAUTIOUS_LIMITS = {
    "kernel height": ((conv((64, 1)), (1, 70, 2, 4), I8), (conv((65, 1)), (1, 70, 2, 4), I8)),
    "kernel cells": ((conv((64, 64)), (1, 64, 66, 1), I8), (conv((64, 65)), (1, 64, 66, 1), I8)),
    "pool stride": ((pool("max", (2, 2), 3), (1, 14, 14, 4), I8), (pool("max", (2, 2), 4), (1, 14, 14, 4), I8)),
    "pool height": ((pool("max", (256, 1)), (1, 260, 2, 4), I8), (pool("max", (257, 1)), (1, 260, 2, 4), I8)),
    "reverse width": ((one("REVERSE", axis=2), (1, 2, 4, 8), I16), (one("REVERSE", axis=2), (1, 2, 4, 8), I32)),
    "narrowing cast": ((one("CAST", out_dtype=I32), (4, 8), I8), (one("CAST", out_dtype=I8), (4, 8), I32)),
}


def graph_of(case, name, with_limits):
    emit, shape, dtype = case
    target = get_target(name)
    b, x = TosaBuilder(target.spec, target.limits if with_limits else None), Value(TensorType(shape, dtype))
    y = emit(b, x)
    return Graph((x,), tuple(b.ops), (y,))


def cycles(graph, name):
    return Vela(name, VelaOptions()).run(write_tosa(graph)).cycles


@pytest.mark.parametrize("limit", HARD_LIMITS | CAUTIOUS_LIMITS)
def test_both_sides_of_a_limit(limit):
    within, beyond = (HARD_LIMITS | CAUTIOUS_LIMITS)[limit]
    for name in ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256"):
        assert cycles(graph_of(within, name, with_limits=True), name) > 0
    with pytest.raises(Unsupported):
        graph_of(beyond, "ethos-u55-128", with_limits=True)
    if limit in HARD_LIMITS:
        unchecked = graph_of(beyond, "ethos-u55-128", with_limits=False)
        with pytest.raises(VelaError):
            cycles(unchecked, "ethos-u55-128")
        assert cycles(unchecked, "ethos-u85-256") > 0
