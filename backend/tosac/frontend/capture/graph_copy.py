"""Copying a program's graph call by call, so that a pass can put other calls in the place of some."""

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, ExportGraphSignature, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from tosac.frontend.capture.isolation import quiet_tracing
from tosac.frontend.capture.program import origin_of, stored_tensors

_SIZED_BY_LATER_OPERANDS = ("index", "masked_select", "repeat_interleave")


def is_static(example: Any) -> bool:
    sizes = (size for leaf in tree_leaves(example) for size in (leaf.shape if isinstance(leaf, Tensor) else [leaf]))
    return not any(isinstance(size, torch.SymInt | torch.SymBool | torch.SymFloat) for size in sizes)


class GraphCopy:
    """Export leaves a size open if a tensor's values decide it. Here it is worked out, if that tensor is constant."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self.graph = program, Graph()
        self._fakes = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes]) or FakeTensorMode()
        self._values: dict[Node, Any] = {}
        self._constants: set[Node] = set()
        self.has_changed = False

    def run(self) -> ExportedProgram:
        """The program itself, if the copy is no different."""
        program, signature = self._program, self._program.graph_signature
        written = {spec.target for spec in signature.output_specs if spec.kind == OutputKind.BUFFER_MUTATION}
        stored = stored_tensors(program)
        inputs = [self.graph.node_copy(node) for node in program.graph.find_nodes(op="placeholder")]
        for node, spec in zip(inputs, signature.input_specs, strict=True):
            node.name = spec.arg.name
            if node.name in stored and spec.target not in written:
                self._values[node] = stored[node.name]
                self._constants.add(node)
        with quiet_tracing(), torch.no_grad():
            results = self.inline(program.graph_module, inputs, {})
            if not self.has_changed:
                return program
            self.graph.output(tuple(results))
            specs = [
                replace(spec, arg=replace(spec.arg, name=y.name) if isinstance(y, Node) else ConstantArgument("", y))
                for spec, y in zip(signature.output_specs, results, strict=True)
            ]
            module = GraphModule(self._regions(), self.graph)
            module.meta.update(program.graph_module.meta)
            return program._update(module, ExportGraphSignature(signature.input_specs, specs))

    def _regions(self) -> dict[str, Any]:
        return {str(node.target): node.meta.pop("region") for node in self.graph.find_nodes(op="get_attr")}

    def inline(self, module: GraphModule, operands: Sequence[Any], outer: dict[str, Any]) -> Any:
        """What `module` returns. `outer` is the metadata of the call that holds it."""
        copies = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                copies[node] = getattr(module, node.target)
            elif node.op == "call_function":
                meta = outer | node.meta
                if outer and not origin_of(node).source:  # as in code that PyTorch generated
                    meta |= {key: outer[key] for key in ("stack_trace", "nn_module_stack") if key in outer}
                copies[node] = self.copy(node, *map_arg((node.args, node.kwargs), copies.__getitem__), meta)
        return map_arg(module.graph.output_node().args[0], copies.__getitem__)

    def copy(self, node: Node, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
        if node.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        args = [self._attached(each, meta) if isinstance(each, GraphModule) else each for each in args]
        return self.call(node.target, args, kwargs, meta, node.meta.get("val"), node.name)

    def _attached(self, region: GraphModule, meta: dict[str, Any]) -> Node:
        node = self.graph.create_node("get_attr", f"region_{len(self.graph.nodes)}")
        node.meta = {key: value for key, value in meta.items() if key != "val"} | {"region": region}
        return node

    def call(
        self, op: Any, args: Any, kwargs: Any, meta: dict[str, Any], example: Any = ..., name: str | None = None
    ) -> Any:
        """A new node, or a Python number if that is what the call gives and it is known."""
        node = self.graph.create_node("call_function", op, tuple(args), kwargs, name)
        node.meta = meta | {"val": example}
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if not is_random and self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)
        if example is ... or not is_static(example):
            found = self._example_of(node)
            self.has_changed |= found is not example
            if isinstance(found, int | float):
                self.graph.erase_node(node)
                return found
            node.meta["val"] = found
        return node

    def _example_of(self, node: Node) -> Any:
        op: Any = node.target

        def fake(x: Tensor) -> Tensor:
            with self._fakes:
                return torch.empty(x.shape, dtype=x.dtype)

        def run(operand: Any) -> Any:
            args, kwargs = map_arg((node.args, node.kwargs), operand)
            return op(*args, **kwargs)

        if self.is_known(node):
            return tree_map_only(Tensor, fake, self.value_of(node))
        first, *later = node.all_input_nodes
        if not all(is_static(source.meta.get("val")) for source in node.all_input_nodes):
            return node.meta["val"]
        is_sized_later = isinstance(op, OpOverload) and op._opname in _SIZED_BY_LATER_OPERANDS and first is node.args[0]
        if is_sized_later and later and self._constants.issuperset(later):
            zeros = torch.zeros(first.meta["val"].shape, dtype=first.meta["val"].dtype)
            return fake(run(lambda source: zeros if source is first else self.value_of(source)))
        with contextlib.suppress(Exception), self._fakes:  # Then the size does depend on the data.
            return run(lambda source: tree_map_only(Tensor, fake, source.meta["val"]))
        return node.meta["val"]

    def is_known(self, x: Any) -> bool:
        return not isinstance(x, Node) or x in self._constants

    def value_of(self, x: Any) -> Any:
        """Computed only when it is asked for, since most constants are weights that no size depends on."""
        if isinstance(x, Node) and x not in self._values:
            op: Any = x.target
            args, kwargs = map_arg((x.args, x.kwargs), self.value_of)
            self._values[x] = op(*args, **kwargs)
        return self._values[x] if isinstance(x, Node) else x
