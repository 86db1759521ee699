"""What results are judged against: the model as the user passed it, so that a fault of the importer shows too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from tosac.frontend.data.images import PerChannel
from tosac.frontend.pixels import with_pixel_input
from tosac.frontend.program import functional, operator_of, stored_tensors
from tosac.frontend.user_module import UserModule


class Original:
    """The user's module, or else their `functional` program. `program.module()` is slow, and writes to the buffers."""

    def __init__(self, program: ExportedProgram, module: UserModule | None) -> None:
        self.program, self._module, self._stored = program, module, stored_tensors(program)
        signature = program.graph_signature
        placeholders = {spec.target: spec.arg.name for spec in signature.input_specs}
        returned = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
        self._outputs = [n for spec, n in returned if spec.kind == OutputKind.USER_OUTPUT and isinstance(n, Node)]
        self._written = {placeholders[s.target]: n for s, n in returned if s.kind == OutputKind.BUFFER_MUTATION}
        self._stored |= {name: self._stored[name].clone() for name in self._written}
        self._versions = self._count_writes()

    @classmethod
    def of(cls, model: Any, exported: ExportedProgram, pixels: bool, mean: PerChannel, std: PerChannel) -> "Original":
        module = UserModule.of(model, exported, mean, std)
        return cls(functional(with_pixel_input(exported, mean, std) if pixels else exported), module)

    @property
    def has_changed(self) -> bool:
        """The weights are still the user's own, and training goes on writing to them."""
        return self._count_writes() != self._versions

    def _count_writes(self) -> int:
        return sum(tensor._version for tensor in self._stored.values() if not tensor.is_inference())

    def start(self) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """A function from each sample of a sequence to its outputs."""
        if self._module:
            return self._module.start()
        stored = dict(self._stored)

        def step(sample: Sequence[Tensor]) -> list[Tensor]:
            values = self._interpret(sample, stored)
            stored.update({name: values[node] for name, node in self._written.items()})
            return [values[node] for node in self._outputs]

        return step

    @torch.no_grad()
    def _interpret(self, sample: Sequence[Tensor], stored: dict[str, Tensor]) -> dict[Node, Any]:
        nodes, inputs = self.program.graph.nodes, iter(sample)
        last_reader = {source: node for node in nodes for source in node.all_input_nodes}
        values: dict[Node, Any] = {}
        for node in nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = operator_of(node)(*args, **kwargs)
                for source in node.all_input_nodes:
                    if last_reader[source] is node:
                        del values[source]
            elif node.name in stored:
                values[node] = stored[node.name]
            elif node.op == "placeholder":
                example = node.meta.get("val")
                values[node] = next(inputs).clone() if isinstance(example, Tensor) else example
        return values
