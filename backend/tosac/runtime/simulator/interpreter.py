"""Runs a graph one operator at a time."""

from collections.abc import Sequence

import numpy as np

from tosac.ir.liveness import expiring
from tosac.runtime.reference import checked_inputs
from tosac.runtime.simulator.kernels import KernelFunction, KernelMaker, dim_order, find_kernel
from tosac.runtime.simulator.numerics import Unpredictable
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Graph, Op, Shape, Value


class _PreparedOp:
    def __init__(self, op: Op) -> None:
        self.op = op
        self._kernels: dict[tuple[Shape, ...], KernelMaker] = {}
        self._prepared: dict[KernelMaker, KernelFunction] = {}

    def __call__(self, arrays: list[Array]) -> list[Array]:
        op, orders = self.op, tuple(map(dim_order, arrays))
        kernel = self._kernels.get(orders) or self._kernels.setdefault(orders, find_kernel(op, orders))
        try:
            run = self._prepared.get(kernel) or self._prepared.setdefault(kernel, kernel(op))
            result = run(*arrays)
        except Unpredictable as error:
            place = ", ".join(filter(None, (op.origin.module, op.origin.source))) or op.outputs[0].name
            raise Unpredictable(f"{op.kind}{place and f' ({place})'} has an unpredictable result: {error}") from None
        results = result if isinstance(result, tuple) else (result,)
        shapes, expected = [np.shape(each) for each in results], [value.shape for value in op.outputs]
        if shapes != expected:
            raise TosacError(f"the kernel for {op.kind} gave the shapes {shapes}, not {expected}")
        return [np.asarray(each, value.dtype.numpy) for each, value in zip(results, op.outputs, strict=True)]


class Simulator:
    """Each kernel is prepared on its first use and kept, so weights are converted only once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = {value: np.asarray(value.data, value.dtype.numpy) for value in graph.constants()}
        self._steps = [_PreparedOp(op) for op in graph.ops]
        self._expiring = expiring(graph.ops, graph.outputs)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The graph's outputs, which share no memory with its inputs or constants."""
        tensors = self._run(arrays, keep_all=False)
        return [np.array(tensors[value], order="C") for value in self.graph.outputs]

    def trace(self, arrays: Sequence[Array]) -> dict[Value, Array]:
        """Every tensor, inputs and constants included. They may share memory, so do not write to them."""
        return self._run(arrays, keep_all=True)

    def _run(self, arrays: Sequence[Array], keep_all: bool) -> dict[Value, Array]:
        tensors = self._constants | dict(zip(self.graph.inputs, checked_inputs(self.graph, arrays), strict=True))
        with np.errstate(all="ignore"):  # infinities and NaNs are ordinary results
            for step, expired in zip(self._steps, self._expiring, strict=True):
                tensors.update(zip(step.op.outputs, step([tensors[value] for value in step.op.inputs]), strict=True))
                for value in () if keep_all else expired:
                    del tensors[value]
        return tensors


def simulate_once(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """One operator at a time, because a simulator of the whole graph would keep every layer's weights in float."""
    tensors = {value: array.view(value.dtype.numpy) for value, array in zip(graph.inputs, arrays, strict=True)}
    for op, expired in zip(graph.ops, expiring(graph.ops, graph.outputs), strict=True):
        operands = tuple(dict.fromkeys(value for value in op.inputs if not value.is_constant))
        given = [tensors.pop(value) if value in expired else tensors[value] for value in operands]
        tensors[op.output] = Simulator(Graph(operands, (op,), op.outputs)).trace(given)[op.output]
    return [tensors[value] for value in graph.outputs]
