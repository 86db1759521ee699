"""Running mid operators in PyTorch, by their float meaning."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tosac.ir.arrays import as_pairs
from tosac.ir.liveness import expiring
from tosac.ir.primitives import traits
from tosac_schemas.graph import Array, DType, Graph, Op, Value

Watcher = Callable[[Value, Tensor], None]


def as_mid(tensor: Tensor, dtype: DType) -> Tensor:
    """`tensor` as the mid IR holds values of `dtype`."""
    if dtype is DType.OPAQUE:
        return tensor
    return as_pairs(tensor).to(torch.float32 if dtype.is_float else getattr(torch, dtype.numpy.name))


def results_of(op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    results = traits(op).meaning(*operands, **op.attrs)
    return results if isinstance(results, list) else [results]


def apply(op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    return [as_mid(result, value.dtype) for result, value in zip(results_of(op, operands), op.outputs, strict=True)]


def is_scalar(value: Value) -> bool:
    return value.is_constant and value.type.size == 1


def scalar_function(op: Op) -> Callable[[Array], Array] | None:
    """The function that `op` applies to each element, if its only other operands are scalars."""
    if not traits(op).elementwise or len({value for value in op.inputs if not is_scalar(value)}) != 1:
        return None

    def function(points: Array) -> Array:
        x = torch.from_numpy(np.asarray(points, np.float32))
        operands = [torch.tensor(value.data.flat[0]) if is_scalar(value) else x for value in op.inputs]
        return results_of(op, operands)[0].numpy()

    return function


class Evaluator:
    """Runs a float graph, holding each tensor only while it is needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = {value: torch.from_numpy(value.data) for value in graph.constants()}
        self._expiring = expiring(graph.ops, graph.outputs)

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor], watch: Watcher = lambda *_: None) -> list[Tensor]:
        """`watch` sees each tensor as it is made."""
        tensors = dict(self._constants)

        def store(value: Value, tensor: Tensor) -> None:
            tensors[value] = tensor
            watch(value, tensor)

        for value, tensor in zip(self._graph.inputs, inputs, strict=True):
            # CPU operators get all 64 bits of an input, as they do in a bundle.
            is_wide = tensor.dtype == torch.int64 and not value.dtype.holds(tensor.numpy())
            store(value, tensor if is_wide else as_mid(tensor, value.dtype))
        for op, expired in zip(self._graph.ops, self._expiring, strict=True):
            for value, tensor in zip(op.outputs, apply(op, [tensors[v] for v in op.inputs]), strict=True):
                store(value, tensor)
            for value in expired:
                del tensors[value]
        return [tensors[value] for value in self._graph.outputs]
