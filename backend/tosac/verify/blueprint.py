"""What a compiled model remembers of its making, in order to be verified layer by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tosac.compiler.analysis import Analysis, Part
from tosac.frontend.data.samples import Sample
from tosac.frontend.original import Original
from tosac.frontend.program import origin_of
from tosac.frontend.user_module import Step, UserModule
from tosac.ir.kinds import Kind
from tosac.quantize.scales import Quantized
from tosac_schemas.graph import Graph, Op, Value


class Layer(NamedTuple):
    """The operators that came from one FX node, with whatever was folded into them."""

    node: str
    name: str
    op: str
    source: str = ""
    reads: tuple[str, ...] = ()  # the nodes of other layers
    on_host: bool = False


class Emitted(NamedTuple):
    """A partition's mid graph as it was lowered, and which operator of the file makes each of its tensors."""

    graph: Graph
    makers: Mapping[Value, int]


@dataclass(frozen=True)
class Blueprint:
    original: Original
    graph: Graph  # in float
    quantized: Quantized
    partitions: Sequence[Emitted]
    states: Sequence[Tensor]
    sample: Sample | None
    module: UserModule | None = None

    @classmethod
    def of(
        cls, analysis: Analysis, quantized: Quantized, steps: Sequence[Op | Part], sample: Sample | None
    ) -> "Blueprint":
        partitions = [_emitted(step) for step in steps if isinstance(step, Part)]
        states = [state.initial for state in analysis.imported.states]
        return cls(Original(analysis.program), analysis.imported.graph, quantized, partitions, states, sample)

    def start_the_model(self) -> Step:
        return (self.module or self.original).start()

    def layers(self) -> dict[str, Layer]:
        """By node, in the model's order. The inputs count as layers, because they are rounded too."""
        nodes = {node.name: node for node in self.original.program.graph.nodes}
        makers = {value: value.name for value in self.graph.inputs}
        members: dict[str, list[Op]] = {}
        for op in self.graph.ops:
            makers |= dict.fromkeys(op.outputs, node_of(op))
            members.setdefault(node_of(op), []).append(op)
        found = {value.name: Layer(value.name, value.name, "input") for value in self.graph.inputs}
        for node in filter(members.__contains__, nodes):
            ops = members[node]
            # A transpose remembers every node that it was merged across, which says nothing about this layer.
            folded = dict.fromkeys([node, *(each for op in ops if op.kind != Kind.VIEW for each in op.origin.nodes)])
            modules = dict.fromkeys(filter(None, (origin_of(nodes[each]).module for each in folded)))
            kinds = dict.fromkeys(_short_name(nodes[each].target) for each in folded)
            reads = dict.fromkeys(makers[v] for op in ops for v in op.inputs if makers.get(v, node) != node)
            name, source = " + ".join(modules) or node, origin_of(nodes[node]).source
            found[node] = Layer(node, name, " + ".join(kinds), source, tuple(reads), ops[0].kind == Kind.HOST)
        return found


def node_of(op: Op) -> str:
    return op.origin.nodes[0] if op.origin.nodes else ""


def describe(layer: Layer) -> str:
    return f"{layer.name} ({', '.join(filter(None, (layer.op, layer.source)))})"


def _short_name(target: object) -> str:
    return str(getattr(target, "__name__", target)).removeprefix("aten.").partition(".")[0]


def _emitted(part: Part) -> Emitted:
    graph, held = part.laid_out.graph, part.lowered.values
    positions = {op.outputs[0]: index for index, op in enumerate(part.lowered.graph.ops)}
    makers = {op.output: positions[held[op.output]] for op in graph.ops if held.get(op.output) in positions}
    return Emitted(graph, makers)
