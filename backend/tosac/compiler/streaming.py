"""Streaming state: inputs that take, at each call, what an output held at the call before."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tosac.ir.builder import Rebuilder
from tosac.ir.expr import Expr
from tosac.ir.model import Model, Sample
from tosac.ir.shuffle import inverse_of
from tosac.ir.structure import output_names
from tosac.passes.layout import LaidOut
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Graph


class Tie(NamedTuple):
    """`input` and `output` are positions among the whole graph's."""

    name: str
    input: int
    output: int


def find_ties(model: Model, wanted: Mapping[str, str]) -> list[Tie]:
    """Those that the user names, then the buffers that the model writes."""
    ties = list[Tie]()
    inputs, outputs = [tensor.name for tensor in model.signature.tensors], list(output_names(model.output_structure))
    for entering, leaving in wanted.items():
        if entering not in inputs or leaving not in outputs:
            raise TosacError(
                f"Cannot tie {entering} to {leaving}. "
                f"Name one of the inputs ({', '.join(inputs)}), then one of the outputs ({', '.join(outputs)})."
            )
        tie = Tie(entering, inputs.index(entering), outputs.index(leaving))
        first, second = model.inputs[tie.input].type, model.outputs[tie.output].type
        if first != second:
            raise TosacError(f"Cannot tie {entering}, {first}, to {leaving}, {second}. A state keeps its type.")
        if tie.output in (earlier.output for earlier in ties):
            raise TosacError(f"{leaving} is tied twice. Return it once for each input that it feeds.")
        ties.append(tie)
    return ties + [Tie(state.name, len(inputs) + i, len(outputs) + i) for i, state in enumerate(model.states)]


def first_values(model: Model, ties: Sequence[Tie]) -> dict[int, Tensor]:
    """Of the states, by their inputs. One that the caller passes starts as in the example input.

    Firmware holds these values, so they must not come from the calibration data.
    """
    passed = model.example or [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in model.signature.tensors]
    start = (*passed, *(state.initial for state in model.states))
    return {tie.input: start[tie.input] for tie in ties}


def as_sequence(
    model: Model, graph: Graph, ties: Sequence[Tie], samples: Iterator[Sample]
) -> tuple[Graph, Iterator[Sample], list[Tensor]]:
    """The graph with every state's ports last, the samples without the states, and the states' first values."""
    free = sorted(set(range(len(graph.inputs))) - {tie.input for tie in ties})
    inputs = tuple(graph.inputs[index] for index in (*free, *(tie.input for tie in ties)))
    outputs = (*graph.outputs, *(graph.outputs[tie.output] for tie in ties))
    rest = (tuple(sample[index] for index in free) for sample in samples)
    return Graph(inputs, graph.ops, outputs), rest, list(first_values(model, ties).values())


def ties_within(part: Graph, whole: Graph, ties: Sequence[Tie]) -> list[Tie]:
    """The ties that have both ends in one partition, by its own positions."""
    found = []
    for name, first, second in ties:
        entering, leaving = whole.inputs[first], whole.outputs[second]
        if entering in part.inputs and leaving in part.outputs:
            output = second if part.outputs == whole.outputs else part.outputs.index(leaving)
            found.append(Tie(name, part.inputs.index(entering), output))
    return found


def in_one_order(laid_out: LaidOut, ties: Sequence[Tie]) -> LaidOut:
    """Each state leaves in the order that it enters in, so that firmware can copy it byte for byte."""
    orders = list(laid_out.output_orders)
    if all(orders[tie.output] == laid_out.input_orders[tie.input] for tie in ties):
        return laid_out
    new, outputs = Rebuilder(laid_out.graph), list(laid_out.graph.outputs)
    for op in laid_out.graph.ops:
        new.append(op)
    for _, first, second in ties:
        position_of, orders[second] = inverse_of(orders[second]), laid_out.input_orders[first]
        if producer := new.producers.get(outputs[second]):
            new.origin = producer.origin
        outputs[second] = Expr(new, outputs[second]).permute(*(position_of[axis] for axis in orders[second])).value
    return LaidOut(new.graph(laid_out.graph.inputs, outputs), laid_out.input_orders, tuple(orders))
