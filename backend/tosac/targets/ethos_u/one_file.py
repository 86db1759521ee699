"""A split model as one .vela.tflite file, in the form that Vela gives to a model with CPU operators."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tosac.cpu.arena import COPY, Arena, Scratch, plan_arena
from tosac.cpu.fusion import RESHAPE, scratch
from tosac.cpu.packing import in_lines
from tosac.runtime.npu.memory import ARENA
from tosac.targets.base import OneFile
from tosac.targets.custom_operators import other_kinds, with_custom_codes
from tosac.targets.ethos_u.relocation import in_one_arena
from tosac_schemas.errors import TosacError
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
    offsets = dict(arena.offsets)
    operators = _npu_operators(arena, raws)
    ops = []
    for op in arena.graph.ops:
        if op in operators:
            op = operators[op]
            area, fast = op.inputs[2:4]
            offsets[area] = 0
            offsets[fast] = 0  # The driver puts its own fast memory in that one's place.
        elif op.kind == COPY:
            op = replace(op, kind=RESHAPE, inputs=(*op.inputs, constant(op.output.shape, DType.INT32)))
        ops.append(op)
    graph = Graph(arena.graph.inputs, tuple(ops), arena.graph.outputs)
    nbytes = max(arena.nbytes, *(raw.fast_scratch_bytes for raw in raws))
    return OneFile(".vela.tflite", write_tflite(graph, offsets), spliced, other_kinds(graph), nbytes)


def _npu_operators(arena: Arena, raws: Sequence[VelaRaw]) -> dict[Op, Op]:
    """For each call of a partition. They all share one tensor of weights, one scratch and one fast scratch.

    NXP's delegate for the i.MX 93 loads only the first operator's weights, and starts every scratch at offset 0.
    """
    calls = [op for op in arena.graph.ops if "partition" in op.attrs]
    if not calls:
        return {}
    own = [raws[call.attrs["partition"]] for call in calls]
    if any(port.region != ARENA for raw in own for port in (*raw.inputs, *raw.outputs)):
        raise TosacError("Vela did not put the ports in the arena. Remove any Vela flag that moves them.")
    moved = in_one_arena(own, [arena.offsets[call.outputs[-1]] for call in calls])
    first = moved[0]
    shared = (_bytes(first.weights), scratch(in_lines(first.scratch_bytes)), scratch(first.fast_scratch_bytes))
    return {
        call: Op("ethos-u", (_bytes(raw.command_stream), *shared, *call.inputs), call.outputs[:-1], _OPTIONS)
        for call, raw in zip(calls, moved, strict=True)
    }


def check_one_order(spliced: Graph) -> None:
    """LiteRT hands NXP's delegate all the operators that are ready at once, and their ports would then overlap."""
    after_the_last: set[Value] | None = None  # all that depends on the latest partition
    for op in spliced.ops:
        if "partition" not in op.attrs:
            if after_the_last and not after_the_last.isdisjoint(op.inputs):
                after_the_last.update(op.outputs)
        elif after_the_last and after_the_last.isdisjoint(op.inputs):
            raise TosacError(
                f"Partition {op.attrs['partition']} does not depend on the one before it, and the i.MX 93's delegate "
                "would run the two over each other's ports. Give both one tag, or leave out the tflite format."
            )
        else:
            after_the_last = set(op.outputs)


def _bytes(blob: bytes) -> Value:
    """An empty tensor would not be a constant."""
    return constant(np.frombuffer(blob or bytes(16), np.uint8), DType.UINT8)
