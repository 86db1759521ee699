"""What quantization costs, layer by layer: the float mid graph against its quantized self.

No file is run here, so nothing that this finds is a compiler's fault.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tosac.ir.evaluate import Evaluator, apply, as_mid, results_of
from tosac.ir.grids import range_of, scale_of
from tosac.ir.liveness import expiring
from tosac.ir.model import Buffer, Sample
from tosac.ir.primitives import Kind, Role, traits
from tosac.quantize.noise import Noise, energy
from tosac.quantize.scales import Quantized
from tosac_schemas.graph import Array, Graph, Op, TensorType, Value

Tensors = Mapping[Value, Tensor]


def reals(array: Array, type: TensorType) -> Tensor:
    """What a stored tensor stands for."""
    tensor = torch.from_numpy(np.array(array, np.float32 if type.quant or type.dtype.is_float else None))
    if type.quant is None:
        return tensor
    shape = [-1 if axis == type.quant.axis else 1 for axis in range(tensor.ndim)]
    return tensor.sub_(type.quant.zero_point).mul_(torch.tensor(type.quant.scale, dtype=torch.float32).reshape(shape))


def clipped(tensor: Tensor, type: TensorType) -> Tensor:
    return tensor.clamp(*range_of(type.quant, type.dtype)) if type.quant else tensor


def rounded(tensor: Tensor, type: TensorType) -> Tensor:
    return (clipped(tensor, type) / scale_of(type)).round_().mul_(scale_of(type)) if type.quant else tensor


def meaning(op: Op, tensors: Tensors) -> list[Tensor]:
    """Of a quantized operator on real operands, before its result is rounded."""
    if op.kind == Kind.GATHER and (table := op.inputs[0]).is_constant:  # an embedding is too large to convert whole
        rows = traits(op).meaning(torch.from_numpy(table.data), tensors[op.inputs[1]])
        return [reals(rows.numpy(), table.type)]
    operands = [reals(value.data, value.type) if value.is_constant else tensors[value] for value in op.inputs]
    results = operands if op.kind == Kind.REQUANTIZE else results_of(op, operands)
    return [r.float() if v.type.quant else as_mid(r, v.dtype) for r, v in zip(results, op.outputs, strict=True)]


class Harm(NamedTuple):
    """The noise that one tensor adds to the outputs, as a fraction of their signal."""

    rounding: float
    constants: float = 0.0  # of its operator's weights


class Loss:
    """Takes the samples of a sequence one at a time."""

    def __init__(self, graph: Graph, quantized: Quantized, states: Sequence[Buffer]) -> None:
        self._graph, self._quantized = graph, quantized
        self._float_states = self._quantized_states = [state.initial for state in states]
        self._nodes = {value: value.name for value in self._graph.inputs}
        self._nodes |= {value: op.origin.node for op in self._graph.ops for value in op.outputs}
        self.accumulated: defaultdict[str, Noise] = defaultdict(Noise)  # by layer, with all the noise before it
        self.harms: dict[Value, Harm] = {}

    @torch.no_grad()
    def add(self, sample: Sample, outputs: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The float and the quantized graph's results. Harm is measured on the `outputs` with these indices."""
        exact: dict[Value, Tensor] = {}
        floats = Evaluator(self._graph)([*sample, *self._float_states], exact.__setitem__)
        simulated = self._simulate([*sample, *self._quantized_states], exact)
        first_state = len(floats) - len(self._float_states)
        self._float_states, self._quantized_states = floats[first_state:], simulated[first_state:]
        if self._quantized.values:
            for value, harm in self._harms(exact, [self._graph.outputs[index] for index in outputs]):
                before = self.harms.get(value, Harm(0.0))
                self.harms[value] = Harm(before.rounding + harm.rounding, before.constants + harm.constants)
        return floats, simulated

    def shares(self) -> dict[str, float]:
        """Each layer's part in the outputs' noise."""
        total, found = sum(map(sum, self.harms.values())), defaultdict[str, float](float)
        for value, harm in self.harms.items():
            found[self._nodes[value]] += sum(harm) / (total or 1)
        return dict(found)

    def _simulate(self, inputs: Sequence[Tensor], exact: Tensors) -> list[Tensor]:
        graph, counterparts = self._quantized.graph, self._quantized.values
        last = {self._nodes[value]: value for value in exact if value.dtype.is_float and value in counterparts}
        watched = defaultdict(list)
        for value in last.values():
            watched[counterparts[value]].append(value)
        tensors: dict[Value, Tensor] = {}

        def store(value: Value, tensor: Tensor) -> None:
            tensors[value] = rounded(tensor, value.type)
            for source in watched[value]:  # saturation does a ReLU's work, so it counts only where it is read
                self.accumulated[self._nodes[source]].add(clipped(exact[source], value.type), tensors[value])

        for value, tensor in zip(graph.inputs, inputs, strict=True):
            store(value, tensor.float() if value.type.quant else as_mid(tensor, value.dtype))
        for op, expired in zip(graph.ops, expiring(graph.ops, graph.outputs), strict=True):
            for value, tensor in zip(op.outputs, meaning(op, tensors), strict=True):
                store(value, tensor)
            for value in expired:
                tensors.pop(value, None)
        return [reals(value.data, value.type) if value.is_constant else tensors[value] for value in graph.outputs]

    def _harms(self, exact: Tensors, outputs: Sequence[Value]) -> Iterator[tuple[Value, Harm]]:
        """Weighs each element's own error by how far it moves the outputs, for all layers in one backward sweep."""
        counterparts, makers = self._quantized.values, self._quantized.graph.producers()
        for value, op, gradient in _gradients(self._graph, exact, outputs):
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


def _gradients(graph: Graph, exact: Tensors, outputs: Sequence[Value]) -> Iterator[tuple[Value, Op | None, Tensor]]:
    """Of a random projection of the outputs. Where an operator has no gradient, its operands count as outputs."""
    generator = torch.Generator().manual_seed(0)

    def projection(value: Value) -> Tensor:
        signs = torch.randint(2, exact[value].shape, generator=generator) * 2.0 - 1
        return signs / (math.sqrt(energy(exact[value])) or 1)

    gradients = {value: projection(value) for value in outputs if value.dtype.is_float and value in exact}
    needed = set(outputs)
    for op in reversed(graph.ops):
        if needed.isdisjoint(op.outputs):
            continue
        needed.update(op.inputs)
        arriving = {value: gradients.pop(value) for value in op.outputs if value in gradients}
        yield from ((value, op, gradient) for value, gradient in arriving.items())
        sources = list(dict.fromkeys(varying(op)))
        pulled = _pull_back(op, sources, exact, arriving) if sources and arriving else None
        for value, gradient in zip(sources, pulled or map(projection, sources), strict=True):
            gradients[value] = gradient.nan_to_num(0, 0, 0) + gradients.get(value, 0)
    yield from ((value, None, gradient) for value, gradient in gradients.items())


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
