"""ExecuTorch's way to say what is delegated: a tag on each FX node."""

import operator
from collections.abc import Container

from torch.export import ExportedProgram
from torch.fx import Node

from tosac.ir.model import Model
from tosac.passes.partition import number_stages


def delegation_tags(program: ExportedProgram, model: Model, rejected: Container[str]) -> dict[Node, str]:
    """A node that only computes a constant goes with its readers, if they are all in one partition."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    running = {node: None for node in calls if node.name not in model.constant_nodes}

    def on_cpu(node: Node) -> bool:
        return node.name in rejected or (node.target is operator.getitem and on_cpu(node.all_input_nodes[0]))

    def follows_readers(node: Node) -> bool:
        """In a quantized program, so that partitions meet at integer tensors."""
        return "dequantize" in str(node.target) or (model.is_quantized and "quantize" not in str(node.target))

    sources = {node: [source for source in node.all_input_nodes if source in running] for node in running}
    stages = number_stages(list(running), sources.__getitem__, on_cpu, follows_readers)
    for node in reversed(calls):
        # An assertion has no readers, and goes with the tensor that it checks.
        theirs = {stages.get(other, 0) for other in node.users or node.all_input_nodes}
        if node not in running and node.name not in rejected and len(theirs) == 1:
            stages[node] = theirs.pop()
    numbers = {stage: index for index, stage in enumerate(sorted({stage for stage in stages.values() if stage % 2}))}
    return {node: f"tag{numbers[stages[node]]}" for node in calls if stages.get(node) in numbers}
