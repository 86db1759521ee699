"""How much of the outputs' noise each tensor's rounding causes, to first order."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tosac.ir.evaluate import apply
from tosac.ir.primitives import Kind, Role, traits
from tosac.quantize.fidelity import without_offset
from tosac.quantize.noise import energy
from tosac.quantize.scales import Quantized
from tosac.quantize.simulation import Tensors, meaning, rounded
from tosac_schemas.graph import Graph, Op, Value


class Harm(NamedTuple):
    """The noise that one tensor adds to the outputs, as a fraction of their signal."""

    rounding: float
    constants: float = 0.0  # of its operator's weights

    def plus(self, other: "Harm") -> "Harm":
        return Harm(self.rounding + other.rounding, self.constants + other.constants)


@torch.no_grad()
def harms(graph: Graph, quantized: Quantized, exact: Tensors, outputs: Sequence[Value]) -> Iterator[tuple[Value, Harm]]:
    """Weighs each element's own error by how far it moves the outputs, for all layers in one backward sweep."""
    counterparts, makers = quantized.values, quantized.graph.producers()
    for value, op, gradient in gradients(graph, exact, outputs):
        if value not in counterparts or not counterparts[value].type.quant:
            continue
        type, tensor = counterparts[value].type, exact[value]
        own_grid = {(type.dtype, type.quant)}
        if op and is_copy(op) and {_grid(counterparts.get(v, v)) for v in varying(op)} <= own_grid:
            continue
        twin, moved = makers.get(counterparts[value]), 0.0
        while twin and twin.kind == Kind.REQUANTIZE:
            twin = makers.get(twin.inputs[0])
        if op and twin and op.kind == twin.kind != Kind.HOST and any(v.is_constant for v in op.inputs):
            operands = {new: exact[old] for old, new in zip(op.inputs, twin.inputs, strict=True) if old in exact}
            moved = energy(gradient * (meaning(twin, operands)[0] - tensor))
        yield value, Harm(energy(gradient * (rounded(tensor, type) - tensor)), moved)


def is_copy(op: Op) -> bool:
    return traits(op).role is Role.COPIES


def varying(op: Op) -> list[Value]:
    return [value for value in op.inputs if value.dtype.is_float and not value.is_constant]


def _grid(value: Value) -> object:
    return value.dtype, value.type.quant


def gradients(
    graph: Graph, exact: Tensors, outputs: Sequence[Value], seed: int = 0
) -> Iterator[tuple[Value, Op | None, Tensor]]:
    """Of a random projection of the outputs. Where an operator has no gradient, its operands count as outputs."""
    generator = torch.Generator().manual_seed(seed)

    def projection(value: Value) -> Tensor:
        signs = torch.randint(2, exact[value].shape, generator=generator) * 2.0 - 1
        signal = without_offset(exact[value]) if value in outputs else exact[value]
        signs = signs if signal is exact[value] else without_offset(signs)
        return signs / (math.sqrt(energy(signal)) or 1)

    pending = {value: projection(value) for value in outputs if value.dtype.is_float and value in exact}
    needed = set(outputs)
    for op in reversed(graph.ops):
        if needed.isdisjoint(op.outputs):
            continue
        needed.update(op.inputs)
        arriving = {value: pending.pop(value) for value in op.outputs if value in pending}
        yield from ((value, op, gradient) for value, gradient in arriving.items())
        sources = list(dict.fromkeys(varying(op)))
        pulled = _pull_back(op, sources, exact, arriving) if sources and arriving else None
        for value, gradient in zip(sources, pulled or map(projection, sources), strict=True):
            pending[value] = gradient.nan_to_num(0, 0, 0) + pending.get(value, 0)
    yield from ((value, None, gradient) for value, gradient in pending.items())


def _pull_back(op: Op, sources: Sequence[Value], exact: Tensors, arriving: Tensors) -> Sequence[Tensor] | None:
    if op.kind == Kind.REQUANTIZE:
        return [arriving[op.output]]
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {value: exact[value].clone().requires_grad_() for value in sources}
        try:
            operands = [torch.from_numpy(v.data) if v.is_constant else leaves.get(v, exact[v]) for v in op.inputs]
            results = dict(zip(op.outputs, apply(op, operands), strict=True))
            return torch.autograd.grad([results[v] for v in arriving], [*leaves.values()], [*arriving.values()])
        except RuntimeError:
            return None
