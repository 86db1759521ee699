"""Showing a graph module to the importer, which reads exported programs, without renaming its nodes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node

from tosac.frontend.capture.program import functional, out_of_place

_TRAINING_FLAGS = ("training", "train")


def concrete(example: Any) -> Any:
    """With each dynamic size, such as the batch size of a training run, as it was in the example inputs."""
    if isinstance(example, torch.Tensor):
        return torch.empty([concrete(size) for size in example.shape], dtype=example.dtype, device="meta")
    if isinstance(example, torch.SymInt):
        return example if example.node.hint is None else example.node.hint
    return [concrete(each) for each in example] if isinstance(example, list | tuple) else example


def is_real(node: Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def attribute(model: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(model)


def _writes_to(node: Node) -> Node | None:
    mutates = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
    return node.all_input_nodes[0] if mutates else None


def _is_write_back(node: Node) -> bool:
    """How the module of a functional program updates a buffer or an input, once all else is done."""
    written = _writes_to(node)
    is_copy = node.target is torch.ops.aten.copy_.default and node.next.target in (node.target, "output")
    return is_copy and written is not None and written.op != "call_function"


def _is_counter(node: Node) -> bool:
    """A batch norm's count of batches, which nothing reads."""
    written = _writes_to(node)
    return written is not None and written.op == "get_attr" and len(written.users) + len(node.users) == 1


def _states(model: GraphModule) -> set[Any]:
    """The targets of the nodes that are written back to."""
    return {node.all_input_nodes[0].target for node in model.graph.nodes if _is_write_back(node)}


def shield_states(model: GraphModule) -> None:
    """`convert_pt2e` takes a state for a constant where it is read as an item of a list, so a copy goes there."""
    states = _states(model)
    for state in [node for node in model.graph.find_nodes(op="get_attr") if node.target in states]:
        for reader in [user for user in state.users if state not in user.args]:
            with model.graph.inserting_before(reader):
                copy = model.graph.call_function(torch.ops.aten.clone.default, (state,))
            copy.meta = {**reader.meta, "val": state.meta["val"]}
            reader.replace_input_with(state, copy)


def lift(model: GraphModule, only: Sequence[Node] = ()) -> ExportedProgram:
    """The model as it will run in eval mode, with its tensors as constants. Or `only` a node and its constants."""
    nodes = list(only or model.graph.nodes)
    updates = [node for node in nodes if _is_write_back(node)]
    states = _states(model)
    calls = [n for n in nodes if n.op == "call_function" and n not in updates and not _is_counter(n)]
    results = only[-1:] or [*model.graph.output_node().all_input_nodes, *(n.all_input_nodes[-1] for n in updates)]
    results = [node.all_input_nodes[-1] if node in updates else node for node in results]

    graph, inputs, constants = Graph(), [], {}
    copies: dict[Node, Node] = {}
    inside = set(calls)
    for node in dict.fromkeys([*(source for call in calls for source in call.all_input_nodes), *results]):
        if node in inside:
            continue
        copies[node] = graph.placeholder(node.name)
        held = attribute(model, node) if node.op == "get_attr" else None
        copies[node].meta = {**node.meta, "val": concrete(node.meta.get("val") if held is None else held)}
        if isinstance(held, torch.Tensor) and node.target not in states:
            constants[node.name] = held.detach()
        kind = InputKind.CONSTANT_TENSOR if node.name in constants else InputKind.USER_INPUT
        inputs.append(InputSpec(kind, TensorArgument(node.name), node.name if node.name in constants else None))
    for node in calls:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta["val"] = concrete(node.meta.get("val"))
        _switch_to_eval(copies[node])
    returned = [item for node in results for item in _items(graph, copies[node])]
    graph.output(tuple(returned))
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in returned]
    signature = ExportGraphSignature(inputs, outputs)
    return _Unverified(torch.nn.Module(), graph, signature, {}, {}, [], constants=dict(constants))


class _Unverified(ExportedProgram):
    """PyTorch's verifier wants fake tensors of one mode, and the importer reads only their types."""

    def validate(self) -> None:
        pass


def _items(graph: Graph, node: Node) -> list[Node]:
    if not isinstance(node.meta["val"], list):
        return [node] * isinstance(node.meta["val"], torch.Tensor)
    items = [graph.call_function(operator.getitem, (node, index)) for index in range(len(node.meta["val"]))]
    for item, example in zip(items, node.meta["val"], strict=True):
        item.meta["val"] = example
    return items


def _switch_to_eval(node: Node) -> None:
    if isinstance(node.target, OpOverload):
        for index, parameter in enumerate(node.target._schema.arguments[: len(node.args)]):
            if parameter.name in _TRAINING_FLAGS:
                node.update_arg(index, False)


def without_in_place_writes(model: GraphModule) -> GraphModule:
    """A quantize node makes a copy, so a write through a view would no longer reach the tensor behind it."""
    from tosac.frontend.capture.program import writes_are_private

    if not writes_are_private(lift(model)):
        examples = [concrete(node.meta["val"]) for node in model.graph.find_nodes(op="placeholder")]
        flat = [torch.zeros_like(each, device="cpu") if torch.is_tensor(each) else each for each in examples]
        args, kwargs = model._in_spec.unflatten(flat)
        model = functional(torch.export.export(model, args, kwargs)).module(check_guards=False)
    for node in model.graph.nodes:
        if _writes_to(node) and not _is_write_back(node) and not _is_counter(node):
            node.target = out_of_place(node.target) or node.target
    return model
