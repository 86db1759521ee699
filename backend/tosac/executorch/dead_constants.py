"""Drop the buffers and constants that nothing reads. Quantizing leaves some, and ExecuTorch would store them."""

import copy
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node


def without_dead_constants(program: ExportedProgram) -> ExportedProgram:
    """The program itself is left as it is."""
    unread = {node.name for node in program.graph.find_nodes(op="placeholder") if not node.users}
    signature = copy.deepcopy(program.graph_signature)
    stored = (spec for spec in signature.input_specs if spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR))
    written = set(signature.buffers_to_mutate.values())
    dead = {spec.arg.name: spec.target for spec in stored if spec.arg.name in unread and spec.target not in written}
    if not dead:
        return program
    signature.input_specs = [spec for spec in signature.input_specs if spec.arg.name not in dead]
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in (each for each in program.graph.nodes if each.name not in dead):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name  # FX would rename "input", and the signature would lose it
    state, constants = (
        {name: tensor for name, tensor in table.items() if name not in dead.values()}
        for table in (program.state_dict, program.constants)
    )
    kept = program.range_constraints, program.module_call_graph, program.example_inputs
    named: dict[str, Any] = {"constants": constants, "verifiers": program.verifiers}
    return ExportedProgram(program.graph_module, graph, signature, state, *kept, **named)
