"""The check that a split model's CPU operators, as they ship, compute what its host operators do.

Each partition is given the results that it had on the host, so that a last bit in a float cannot grow on the way.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tosac.compiler.joining import Joined
from tosac.ir.evaluate import apply
from tosac.ir.model import Sample
from tosac.runtime import litert
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor, Runner
from tosac.runtime.ports import encode
from tosac.runtime.streams import Probe
from tosac.targets.base import runners
from tosac.tflite.splicing import splice
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Graph, Op, Value
from tosac_serializer.tflite import write_tflite

_FLOAT_ERROR = 1e-3  # of the largest value
_MOST_OUTLIERS = 0.02  # A value on a threshold may fall either way.


def check_cpu_operators(bundle: Bundle, joined: Joined, sample: Sample, with_builtins: bool) -> Iterator[str]:
    """Yields warnings."""
    if any("extern" in op.attrs for op in joined.graph.ops):
        return
    probes, runner_for = dict[int, Probe](), runners(bundle, "default")

    def recording(index: int) -> Runner:
        return lambda arrays: list(probes.setdefault(index, (arrays, runner_for(index)(arrays)))[1])

    try:
        expected = joined.stored(Executor(bundle, recording).run(sample))
    except TosacError:  # The comparison with the float model reports a sample that fails.
        return
    given = dict(enumerate(sample)) | bundle.initial_states()
    inputs = [encode(given[index], port) for index, port in enumerate(joined.inputs)]
    forms = {"C": joined.graph}
    if with_builtins and litert.is_installed("micro"):
        forms["TFLite Micro's builtins"] = splice(
            joined.graph, (*joined.inputs, *joined.outputs), None, micro=True, in_c=False
        )
    for form, graph in forms.items():
        values = _run(graph, inputs, probes)
        pairs = list(zip(joined.outputs, graph.outputs, expected, strict=True))
        for op in (op for op in graph.ops if "partition" in op.attrs):
            index = op.attrs["partition"]
            pairs += zip(bundle.manifest.partitions[index].inputs, op.inputs, probes[index][0], strict=True)
        for port, value, wanted in pairs:
            if _differ(values[value], wanted, port.is_quantized):
                yield (
                    f"In {form}, the CPU's operators give another {port.name} than PyTorch does, on the self-check's "
                    "sample. Do not ship it, unless that is a near tie. One cause is an int64 value beyond 32 bits."
                )


def _run(graph: Graph, inputs: Sequence[Array], probes: dict[int, Probe]) -> dict[Value, Array]:
    values = {value: value.data for value in graph.constants()} | dict(zip(graph.inputs, inputs, strict=True))
    for are_builtins, group in itertools.groupby(graph.ops, lambda op: op.kind.isupper()):
        ops = tuple(group)
        if are_builtins:
            values |= _on_micro(ops, values)
            continue
        for op in ops:
            if "partition" in op.attrs:
                results = probes[op.attrs["partition"]][1]
            else:
                results = [y.numpy() for y in apply(op, [torch.tensor(values[value]) for value in op.inputs])]
            values |= {value: y.reshape(value.shape) for value, y in zip(op.outputs, results, strict=True)}
    return values


def _on_micro(ops: tuple[Op, ...], values: dict[Value, Array]) -> dict[Value, Array]:
    made = tuple(value for op in ops for value in op.outputs)
    read = dict.fromkeys(value for op in ops for value in op.inputs if not value.is_constant and value in values)
    results = litert.Interpreter(write_tflite(Graph(tuple(read), ops, made)), "micro")([values[each] for each in read])
    return {value: result.reshape(value.shape) for value, result in zip(made, results, strict=True)}


def _differ(actual: Array, expected: Array, is_quantized: bool) -> bool:
    is_float = expected.dtype.kind == "f"
    allowed = _FLOAT_ERROR * np.abs(expected[np.isfinite(expected)]).max(initial=0) if is_float else is_quantized
    close = np.isclose(actual.astype(float).ravel(), expected.astype(float).ravel(), 0, float(allowed), equal_nan=True)
    return bool(1 - close.mean() > _MOST_OUTLIERS)
