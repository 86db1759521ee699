"""A split model as one .vela.tflite file, in the form that Vela gives to a model with CPU operators."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tosac.cpu.arena import COPY, Scratch, plan_arena
from tosac.cpu.schedule import RESHAPE, scratch
from tosac.targets.base import OneFile
from tosac.targets.custom_operators import other_kinds, with_custom_codes
from tosac_schemas.graph import DType, Graph, Op, Value, constant
from tosac_serializer.ethos_u import VelaRaw
from tosac_serializer.tflite import write_tflite

_OPTIONS = {"custom_options": bytes([1, 4, 1])}  # a FlexBuffer of the number 1, which stands for the Ethos-U


def scratch_of(raw: VelaRaw) -> Scratch:
    return Scratch(raw.scratch_bytes, [port.offset for port in raw.inputs], [port.offset for port in raw.outputs])


def vela_file(spliced: Graph, raws: Sequence[VelaRaw], budget: int | None) -> OneFile:
    """A command stream finds its ports in its scratch, so the file has to say where every tensor lies."""
    graph = with_custom_codes(spliced)
    scratches = {op: scratch_of(raws[op.attrs["partition"]]) for op in graph.ops if "partition" in op.attrs}
    arena = plan_arena(graph, scratches, budget=budget)
    offsets, ops = dict(arena.offsets), list[Op]()
    for op in arena.graph.ops:
        if "partition" in op.attrs:
            raw, (*outputs, area) = raws[op.attrs["partition"]], op.outputs
            blobs = (_bytes(blob) for blob in (raw.command_stream, raw.weights))
            fast = scratch(raw.fast_scratch_bytes) if raw.fast_scratch_bytes else area
            offsets.setdefault(fast, 0)  # The driver puts its own fast memory in that one's place.
            op = Op("ethos-u", (*blobs, area, fast, *op.inputs), tuple(outputs), _OPTIONS)
        elif op.kind == COPY:
            op = replace(op, kind=RESHAPE, inputs=(*op.inputs, constant(op.output.shape, DType.INT32)))
        ops.append(op)
    graph = Graph(arena.graph.inputs, tuple(ops), arena.graph.outputs)
    nbytes = max(arena.nbytes, *(raw.fast_scratch_bytes for raw in raws))
    return OneFile(".vela.tflite", write_tflite(graph, offsets), spliced, other_kinds(graph), nbytes)


def _bytes(blob: bytes) -> Value:
    """An empty tensor would not be a constant."""
    return constant(np.frombuffer(blob or bytes(16), np.uint8), DType.UINT8)
