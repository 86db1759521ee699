"""Deciding what runs where: import, simplify and try each operator, until nothing more is rejected."""

import enum
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from torch.export import ExportedProgram

from tosac.frontend.importer import Imported, Rejections, import_program
from tosac.frontend.program import operator_of, origin_of
from tosac.ir.evaluate import is_scalar
from tosac.ir.kinds import Kind
from tosac.ir.primitives import traits
from tosac.passes.layout import Ports, choose_layouts
from tosac.passes.legalize import legalize
from tosac.passes.partition import idle_nodes
from tosac.passes.simplify import simplify
from tosac.quantize.intervals import unquantized_nodes
from tosac.quantize.rules import Precision, Precisions
from tosac.targets.base import Target
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import Graph, Op, Value
from tosac_schemas.manifest import HostOp

MOST_NODES = 200_000


class Numbers(enum.Enum):
    FLOAT = enum.auto()
    CALIBRATED = enum.auto()
    PREQUANTIZED = enum.auto()  # the program's own quantize and dequantize nodes are all there is to go by


def numbers_of(program: ExportedProgram, targets: Sequence[Target], calibrated: bool) -> Numbers:
    if calibrated:
        return Numbers.CALIBRATED
    has_grids = any("quantized_decomposed" in str(node.target) for node in program.graph.nodes)
    if all(target.activation_types for target in targets) and (
        has_grids or not all(t.computes_floats for t in targets)
    ):
        return Numbers.PREQUANTIZED
    return Numbers.FLOAT


@dataclass(frozen=True)
class Planner:
    targets: Sequence[Target]
    numbers: Numbers
    precisions: Precisions
    ports: Ports = Ports.FREE_LATER
    _trials: dict[Hashable, Unsupported | None] = field(default_factory=dict, init=False)

    def trial(self, op: Op, precision: Precision | None = None) -> Unsupported | None:
        precision = None if self.numbers is Numbers.FLOAT else precision or self.precisions.of(op)
        key = _all_that_a_trial_sees(op), precision
        if key not in self._trials:
            self._trials[key] = next(filter(None, (target.trial(op, precision) for target in self.targets)), None)
        return self._trials[key]

    def plan(self, program: ExportedProgram, rejections: Rejections | None = None) -> Imported:
        """The graph that is returned is still float, and every target takes each operator but the host's."""
        if len(program.graph.nodes) > MOST_NODES:
            raise TosacError(
                f"The model has {len(program.graph.nodes)} nodes, and the limit is {MOST_NODES}. Compile it in parts."
            )
        while True:
            imported = import_program(program, rejections or {})
            graph, found = self._legalize(choose_layouts(imported.graph, self.ports).graph)
            if not found and self.numbers is not Numbers.FLOAT:
                found = _computing_positions(graph)
            if not found and self.numbers is Numbers.PREQUANTIZED:
                found = unquantized_nodes(graph)
            found = found or dict.fromkeys(idle_nodes(graph))
            if not found:
                return replace(imported, graph=graph)
            assert not found.keys() <= imported.rejections.keys(), f"{list(found)} are on the host already"
            rejections = {**found, **imported.rejections}

    def _legalize(self, graph: Graph) -> tuple[Graph, Rejections]:
        def worth_a_table(chain: Graph) -> bool:
            return all(target.has_tables for target in self.targets) or any(map(self.trial, chain.ops))

        quantized = self.numbers is not Numbers.FLOAT
        graph, expanded, rejections = legalize(simplify(graph, quantized, worth_a_table), self.trial)
        if expanded and quantized and not rejections:  # an expansion brings chains and constants of its own
            graph, _, rejections = legalize(simplify(graph, quantized, worth_a_table), self.trial)
        return graph, rejections


def _computing_positions(graph: Graph) -> Rejections:
    """Nodes such as grid_sample, which work out in floats where to read."""
    rounding = {
        op.origin.nodes[0]
        for op in graph.ops
        if op.kind == Kind.CAST and op.inputs[0].dtype.is_float and op.output.dtype.is_integer
    }
    reason = Unsupported("it computes positions, which need more digits than a quantized tensor has")
    return {op.origin.nodes[0]: reason for op in graph.ops if op.kind == Kind.GATHER and op.origin.nodes[0] in rounding}


def _all_that_a_trial_sees(op: Op) -> Hashable:
    def seen(index: int, value: Value) -> Hashable:
        is_weight = index > 0 and traits(op).has_weights
        if not value.is_constant or is_weight:
            return value.type, op.inputs.index(value)
        return (value.type, value.data.tobytes()) if is_scalar(value) else value

    return op.kind, op.output.type, *itertools.starmap(seen, enumerate(op.inputs)), *op.attrs.items()


def host_ops(program: ExportedProgram, imported: Imported) -> list[HostOp]:
    """The causes, without their knock-on effects. A rejected node that no output needs costs nothing."""
    running = {op.origin.nodes[0] for op in imported.graph.ops if op.kind == Kind.HOST}
    found = []
    for node in program.graph.nodes:
        if node.name in running and (why := imported.rejections.get(node.name)):
            origin = origin_of(node)
            advice = why.advice or "change this layer, or accept that it runs on the CPU"
            where = {"source": origin.source, "module": origin.module, "node": node.name}
            found.append(HostOp(op=str(operator_of(node)), reason=why.reason, advice=advice, **where))
    return found
