"""Running a quantized mid graph on real numbers, each result rounded to its grid.

No file is run here, so nothing that this finds is a compiler's fault.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tosac.ir.evaluate import Watcher, as_mid, results_of
from tosac.ir.grids import range_of, scale_of
from tosac.ir.liveness import expiring
from tosac.ir.model import Buffer, Sample, in_order
from tosac.ir.primitives import Kind, traits
from tosac.quantize.noise import Noise
from tosac_schemas.graph import Array, DType, Graph, Op, TensorType, Value

Tensors = Mapping[Value, Tensor]
_RERUNS = 24
_FLOAT_ERRORS = {DType.FP32: 1e-5, DType.FP16: 2.0**-10, DType.BF16: 2.0**-7}


def reals(array: Array, type: TensorType) -> Tensor:
    """What a stored tensor stands for."""
    tensor = torch.from_numpy(np.array(array, np.float32 if type.quant or type.dtype.is_float else None))
    if type.quant is None:
        return tensor
    shape = [-1 if axis == type.quant.axis else 1 for axis in range(tensor.ndim)]
    return tensor.sub_(type.quant.zero_point).mul_(torch.tensor(type.quant.scale, dtype=torch.float32).reshape(shape))


def clipped(tensor: Tensor, type: TensorType) -> Tensor:
    return tensor.clamp(*range_of(type.quant, type.dtype)) if type.quant else tensor


def rounded(tensor: Tensor, type: TensorType, chance: torch.Generator | None = None) -> Tensor:
    """To the nearest level, or by `chance` to either neighbour."""
    if not type.quant:
        return _jittered(tensor, type, chance) if chance and type.dtype.is_float else tensor
    steps = clipped(tensor, type) / scale_of(type)
    if chance:
        steps += 0.98 * (torch.rand(steps.shape, generator=chance) - 0.5)  # What is on a level stays there.
    return steps.round_().mul_(scale_of(type))


def _jittered(tensor: Tensor, type: TensorType, chance: torch.Generator) -> Tensor:
    """As another order of a sum, or another library's function, might give it. Whole numbers are taken to be exact."""
    error = _FLOAT_ERRORS.get(type.dtype, 0.0) * (2 * torch.rand(tensor.shape, generator=chance) - 1)
    return torch.where(tensor == tensor.round(), tensor, tensor * (1 + error))


def meaning(op: Op, tensors: Tensors) -> list[Tensor]:
    """Of a quantized operator on real operands, before its result is rounded."""
    if op.kind == Kind.GATHER and (table := op.inputs[0]).is_constant:  # an embedding is too large to convert whole
        rows = traits(op).meaning(torch.from_numpy(table.data), tensors[op.inputs[1]])
        return [reals(rows.numpy(), table.type)]
    operands = [reals(value.data, value.type) if value.is_constant else tensors[value] for value in op.inputs]
    results = operands if op.kind == Kind.REQUANTIZE else results_of(op, operands)
    return [r.float() if v.type.quant else as_mid(r, v.dtype) for r, v in zip(results, op.outputs, strict=True)]


@torch.no_grad()
def simulate(
    graph: Graph, inputs: Sequence[Tensor], watch: Watcher = lambda *_: None, chance: torch.Generator | None = None
) -> list[Tensor]:
    tensors: dict[Value, Tensor] = {}

    def store(value: Value, tensor: Tensor) -> None:
        tensors[value] = rounded(tensor, value.type, chance)
        watch(value, tensors[value])

    for value, tensor in zip(graph.inputs, inputs, strict=True):
        store(value, as_mid(tensor, DType.FP32 if value.type.quant else value.dtype))
    for op, expired in zip(graph.ops, expiring(graph.ops, graph.outputs), strict=True):
        for value, tensor in zip(op.outputs, meaning(op, tensors), strict=True):
            store(value, tensor)
        for value in expired:
            tensors.pop(value, None)
    return [reals(value.data, value.type) if value.is_constant else tensors[value] for value in graph.outputs]


def chances() -> Iterator[torch.Generator | None]:
    """For `simulate`, the nearest rounding first. One run says little, where a small error can tip a result."""
    yield None
    generator = torch.Generator().manual_seed(0)
    for _ in range(_RERUNS):
        yield generator


def possible_noises(
    graph: Graph, states: Sequence[Buffer], samples: Sequence[Sample], output: int, expected: Sequence[Tensor]
) -> Iterator[Noise]:
    """What correct roundings give."""
    for chance in chances():
        noise, results = Noise(), in_order(functools.partial(simulate, graph, chance=chance), states, samples)
        for wanted, got in zip(expected, results, strict=True):
            noise.add(wanted, got[output])
        yield noise
