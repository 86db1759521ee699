"""Lowering through ExecuTorch, and reading what comes out."""

from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary

from tosac.executorch import Partitioner


def lower(program, target="ethos-u55-128"):
    return to_edge_transform_and_lower(program, partitioner=[Partitioner(target)])


def calls(lowered, method="forward"):
    """The names of the host's operators, and the backend of each delegate, in order."""
    module = lowered.exported_program(method).graph_module
    nodes = [node for node in module.graph.nodes if node.op == "call_function" and node.target.__name__ != "getitem"]
    return [
        getattr(module, node.args[0].target).backend_id
        if "call_delegate" in node.target.__name__
        else node.target.__name__.split(".")[:2][-1]
        for node in nodes
    ]


class Pte:
    def __init__(self, data):
        self._program = deserialize_pte_binary(data).program
        self._plan = plan = self._program.execution_plan[0]
        self.operators = [operator.name for operator in plan.operators]
        self.backends = [delegate.id for delegate in plan.delegates]
        self.payloads = [self._program.backend_delegate_data[each.processed.index].data for each in plan.delegates]
        self.ports = self._tensors(plan.inputs + plan.outputs)
        steps = [instruction.instr_args for instruction in plan.chains[0].instructions]
        self.arguments = [self._tensors(step.args) for step in steps if hasattr(step, "delegate_index")]

    def _tensors(self, indices):
        tensors = (self._plan.values[index].val for index in indices)
        return [(tensor.scalar_type.name, list(tensor.sizes), list(tensor.dim_order)) for tensor in tensors]
