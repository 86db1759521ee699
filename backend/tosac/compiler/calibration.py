"""Running the float graphs on the calibration data. Methods are run together, so that equal weights stay equal."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tosac.compiler.analysis import Analysis, MethodAnalysis
from tosac.compiler.options import Options
from tosac.compiler.sampling import CallSampler, samples_for_a_check
from tosac.compiler.streaming import first_values
from tosac.ir.arrays import raw_bytes
from tosac.ir.primitives import traits
from tosac.ir.turns import Call
from tosac.passes.constants import share_weights
from tosac.passes.running import after_pass
from tosac.quantize.equalize import equalize
from tosac.quantize.observe import Observer
from tosac_schemas.errors import in_method
from tosac_schemas.graph import Graph, Op, Value


@torch.no_grad()
def calibrate(placed: Mapping[str, MethodAnalysis], calls: Iterable[Call], options: Options) -> Analysis:
    keeps_rows = options.calibration_method == "percentile"
    observers = {name: Observer(method.graph, keeps_rows, method.watch_ports) for name, method in placed.items()}
    models = {name: method.model for name, method in placed.items()}
    sampler = CallSampler(models, {name: samples_for_a_check(method.graph) for name, method in placed.items()})
    digest = hashlib.sha256()
    states: dict[str, Tensor] = {}
    for call in sampler.passing(calls):
        digest.update(call.method.encode())
        for tensor in call.sample:
            digest.update(raw_bytes(tensor))
        if call.starts_anew:
            states.clear()
        with in_method(call.method):
            _observe(placed[call.method], observers[call.method], call, states)

    graphs = {name: method.graph for name, method in placed.items()}
    whole = _as_one(list(graphs.values()))
    if options.equalize and not any(model.weight_scales for model in models.values()):
        statistics = {value: seen for observer in observers.values() for value, seen in observer.statistics.items()}
        alike = _around_equal_weights(whole.ops) if len(graphs) > 1 else ()
        whole = after_pass("equalize", equalize(whole, statistics, alike))
    if len(graphs) > 1:
        whole = share_weights(whole)

    check_calls = sampler.calls()
    remaining_ops = iter(whole.ops)
    methods = {}
    for name, method in placed.items():
        methods[name] = replace(
            method,
            graph=replace(method.graph, ops=tuple(itertools.islice(remaining_ops, len(method.graph.ops)))),
            evidence=replace(method.evidence, statistics=observers[name].statistics),
            samples=[call.sample for call in check_calls if call.method == name],
        )
    return Analysis(methods, check_calls, f"sha256:{digest.hexdigest()}")


def _observe(method: MethodAnalysis, observer: Observer, call: Call, states: dict[str, Tensor]) -> None:
    """A state that the caller passes is fed back too, in place of the sample's."""
    inputs = dict(enumerate(call.sample))
    first = first_values(method.model, method.ties)
    for tie in method.ties:
        inputs[tie.input] = states.get(tie.name, first[tie.input])
    outputs = observer.run([inputs[position] for position in range(len(inputs))])
    for tie in method.ties:
        states[tie.name] = outputs[tie.output]


def _as_one(graphs: Sequence[Graph]) -> Graph:
    inputs = (value for graph in graphs for value in graph.inputs)
    ops = (op for graph in graphs for op in graph.ops)
    outputs = (value for graph in graphs for value in graph.outputs)
    return Graph(tuple(inputs), tuple(ops), tuple(outputs))


def _around_equal_weights(ops: Sequence[Op]) -> Iterator[tuple[Value, Value]]:
    """The tensors whose channels equalization must scale alike."""
    twins: dict[object, Op] = {}
    for op in ops:
        if not traits(op).has_weights:
            continue
        x, weight, _ = op.inputs
        twin = twins.setdefault((op.kind, op.attrs.get("groups"), weight.shape, hash(weight.data.tobytes())), op)
        if twin.inputs[0].shape[-1] == x.shape[-1] and not x.is_constant:
            yield twin.inputs[0], x
            yield twin.output, op.output
