"""A stand-in for NXP's SDK, which is not public. It has the SDK's calls and the form of its result, and no more.

STAND_IN_SDK in the environment holds words that change it: "old" for the earlier module name, "profiling" for three
extra outputs, and "partial", "garbage", "exit", "crash" or "hang" for a converter that goes wrong.
"""

import os
import signal
import struct
import sys
import time
from types import SimpleNamespace

import numpy as np

from tosac_schemas.graph import DType, Graph, Op, TensorType, Value, constant
from tosac_serializer.tflite import read_tflite, write_tflite

_WORDS = os.environ.get("STAND_IN_SDK", "").split()
_TARGETS = [SimpleNamespace(name="imxrt700")]
_MAGIC = 0x64434D6E


def _context():
    return SimpleNamespace(targetOpts=None, compilationOpts=SimpleNamespace(minNumOpsPerGraph=2, excludeGraphPasses=""))


def _misbehave():
    if "exit" in _WORDS:
        print("ERROR: the tensor is too large")
        sys.exit(3)
    if "crash" in _WORDS:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in _WORDS:
        time.sleep(600)


def _convert(model, context):
    assert isinstance(model, list) and context.targetOpts in _TARGETS and context.compilationOpts.minNumOpsPerGraph == 1
    print("Converting the model")
    _misbehave()
    graph = read_tflite(bytes(model))
    weights = b"".join(value.data.tobytes() for value in graph.constants()) or bytes(16)
    extra = 3 if "profiling" in _WORDS else 1
    words = [_MAGIC, *[0] * 15]
    words[6], words[7], words[9] = 4 * len(words), len(weights), 64
    words[10 + extra : 12 + extra] = len(graph.inputs), len(graph.outputs)
    buffers = (struct.pack("<16I", *words), weights, " ".join(op.kind for op in graph.ops).encode())
    constants = [constant(np.frombuffer(data, np.uint8), DType.UINT8) for data in buffers]
    scratch = [Value(TensorType((64,), DType.UINT8)) for _ in range(extra)]
    # Reversed, so that a caller which assumes the order is caught.
    op = Op("NeutronGraph", (*graph.inputs[::-1], *constants), (*graph.outputs[::-1], *scratch))
    ops = (op, graph.ops[-1]) if "partial" in _WORDS else (op,)
    return list(b"not a model" if "garbage" in _WORDS else write_tflite(Graph(graph.inputs, ops, graph.outputs)))


neutron_library_utils = SimpleNamespace(
    isNeutronTarget=lambda name: any(target.name == name for target in _TARGETS), getNeutronTargets=lambda: _TARGETS
)
_shared = {
    "CompilationContext": _context,
    "getNeutronTarget": lambda name: next(target for target in _TARGETS if target.name == name),
}
if "old" in _WORDS:
    neutron_converter = SimpleNamespace(convertModel=_convert, **_shared)
else:
    neutron_compiler = SimpleNamespace(compileModel=_convert, **_shared)
