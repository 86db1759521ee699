"""Runs a graph one operator at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tosac.ir.liveness import expiring
from tosac.runtime.reference import checked_inputs
from tosac.runtime.simulator.kernels import KernelFunction, KernelMaker, dim_order, find_kernel
from tosac.runtime.simulator.numerics import LONG_ROW, Unpredictable
from tosac.runtime.simulator.tabulation import tabulated
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Graph, Op, Shape, Value

_RUNS_BEFORE_TABLES = 4  # filling them costs about as much as a few runs


@contextmanager
def _numpy_settings() -> Iterator[None]:
    with np.errstate(all="ignore"):  # infinities and NaNs are ordinary results
        previous = np.setbufsize(LONG_ROW)  # NumPy copies rows that are shorter than its buffer
        try:
            yield
        finally:
            np.setbufsize(previous)


class _PreparedOp:
    def __init__(self, op: Op) -> None:
        self.op = op
        self._shapes = [value.shape for value in op.outputs]
        self._dtypes = [value.dtype.numpy for value in op.outputs]
        self._by_strides: dict[tuple[Shape, ...], KernelFunction] = {}
        self._prepared: dict[KernelMaker, KernelFunction] = {}

    def __call__(self, arrays: list[Array]) -> list[Array]:
        op = self.op
        strides = tuple([array.strides for array in arrays])
        try:
            if strides not in self._by_strides:
                self._by_strides[strides] = self._prepare(arrays)
            result = self._by_strides[strides](*arrays)
        except Unpredictable as error:
            place = ", ".join(filter(None, (op.origin.module, op.origin.source))) or op.outputs[0].name
            raise Unpredictable(f"{op.kind}{place and f' ({place})'} has an unpredictable result: {error}") from None
        results = result if isinstance(result, tuple) else (result,)
        shapes = [np.asarray(each).shape for each in results]
        if shapes != self._shapes:
            raise TosacError(f"the kernel for {op.kind} gave the shapes {shapes}, not {self._shapes}")
        return list(map(np.asarray, results, self._dtypes))

    def _prepare(self, arrays: list[Array]) -> KernelFunction:
        kernel = find_kernel(self.op, tuple(map(dim_order, arrays)))
        if kernel not in self._prepared:
            self._prepared[kernel] = kernel(self.op)
        return self._prepared[kernel]


class Simulator:
    """Each kernel is prepared on its first use and kept, so weights are converted only once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = {value: np.asarray(value.data, value.dtype.numpy) for value in graph.constants()}
        self._steps = {op: _PreparedOp(op) for op in graph.ops}
        self._plan = graph.ops, expiring(graph.ops, graph.outputs)
        self._runs = 0

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The graph's outputs, which share no memory with its inputs or constants."""
        if self._runs == _RUNS_BEFORE_TABLES:
            self._use_tables()
        self._runs += 1
        tensors = self._run(arrays, *self._plan)
        return [np.array(tensors[value], order="C") for value in self.graph.outputs]

    def trace(self, arrays: Sequence[Array]) -> dict[Value, Array]:
        """Every tensor, inputs and constants included. They may share memory, so do not write to them."""
        return self._run(arrays, self.graph.ops, [[] for _ in self.graph.ops])

    def _use_tables(self) -> None:
        with _numpy_settings():
            ops = tabulated(self.graph).ops
        self._steps.update({op: _PreparedOp(op) for op in ops if op not in self._steps})
        self._plan = ops, expiring(ops, self.graph.outputs)

    def _run(self, arrays: Sequence[Array], ops: Sequence[Op], expiries: list[list[Value]]) -> dict[Value, Array]:
        tensors = self._constants | dict(zip(self.graph.inputs, checked_inputs(self.graph, arrays), strict=True))
        with _numpy_settings():
            for op, expired in zip(ops, expiries, strict=True):
                tensors.update(zip(op.outputs, self._steps[op]([tensors[value] for value in op.inputs]), strict=True))
                for value in expired:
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
