"""Aliases that export does not see, so that a write through one would be lost.

Some operators can return a view of an operand although their schemas do not say so, a buffer can be reached through a
plain object, and the elements of an expanded tensor are aliases of each other.
"""

import copy
import operator
import re
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from tosac_schemas.errors import TosacError

_UNDECLARED = re.compile(
    r"dropout|type_as|atleast_|broadcast_|einsum|meshgrid|unsafe_|cartesian_prod|conj_physical|sum_to_size|to_dense"
)


def may_alias_undeclared(op: Any) -> bool:
    return isinstance(op, OpOverload) and not op._schema.is_mutable and bool(_UNDECLARED.search(op._opname))


def with_aliases_declared(module: GraphModule) -> GraphModule:
    """A copy in which each such operator that does return a view is spelled as the views that it takes.

    A write to an expanded tensor goes to one of its copies, since PyTorch's retrace would add up all of them.
    """
    regions = {name: child for name, child in module.named_children() if isinstance(child, GraphModule)}
    result = GraphModule(module, copy.deepcopy(module.graph))
    result.meta.update(module.meta)
    for name, region in regions.items():
        setattr(result, name, with_aliases_declared(region))
    for original, node in zip(module.graph.nodes, result.graph.nodes, strict=True):
        node.name = original.name
    for node in list(result.graph.nodes):
        if may_alias_undeclared(node.target) and (views := _as_views(node)):
            _inline(views, node)
        elif axes := repeated_axes_written(node):
            _write_once(node, axes)
    result.recompile()
    return result


def repeated_axes_written(node: Node) -> list[int]:
    """Those along which an in-place operator's target is one element over and over."""
    is_write = isinstance(node.target, OpOverload) and node.target._schema.is_mutable and node.all_input_nodes
    target = node.all_input_nodes[0].meta.get("val") if is_write else None
    if not isinstance(target, torch.Tensor) or torch.Tag.inplace_view in getattr(node.target, "tags", ()):
        return []
    sizes = enumerate(zip(target.shape, target.stride(), strict=True))
    return [axis for axis, (size, stride) in sizes if type(size) is type(stride) is int and size > 1 and not stride]


def _write_once(node: Node, axes: list[int]) -> None:
    name = getattr(node.target, "_opname", "")
    if name not in ("zero_", "fill_", "masked_fill_"):
        raise TosacError(f"{name} writes to an expanded tensor, whose elements share memory. Clone it first.")
    target = one = node.all_input_nodes[0]

    def call(op: OpOverload, *args: Any) -> Node:
        made = node.graph.call_function(op, args)
        made.meta = dict(node.meta)
        return made

    with node.graph.inserting_before(node):
        for axis in axes:
            one = call(torch.ops.aten.slice.Tensor, one, axis, 0, 1)
        if name == "masked_fill_":  # An element is filled if any of its copies is.
            mask = call(torch.ops.aten.expand_as.default, node.args[1], target)
            node.update_arg(1, call(torch.ops.aten.any.dims, mask, axes, True))
        node.graph.node_copy(node).update_arg(0, one)
    node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (target,), {}


def _as_views(node: Node) -> GraphModule | None:
    """Whether the result is a view depends on the arguments, so the operator is tried on tensors without data."""
    sources, op = node.all_input_nodes, node.target
    examples: list[Any] = [source.meta.get("val") for source in sources]
    are_static = all(isinstance(x, torch.Tensor) and all(type(n) is int for n in x.shape) for x in examples)
    if not callable(op) or not are_static:
        return None

    def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, tensors, strict=True)).__getitem__)
        return tree_leaves(op(*args, **kwargs))

    operands = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in examples]
    given, returned = ({StorageWeakRef(x.untyped_storage()) for x in each} for each in (operands, call(*operands)))
    declared = {torch.ops.aten._unsafe_view.default: torch.ops.aten.view.default}
    return make_fx(call, decomposition_table=declared)(*operands) if given & returned else None


def _inline(views: GraphModule, node: Node) -> None:
    """The nodes that hold the results keep their names, which the program's signature may use."""
    graph = node.graph
    copies = dict(zip(views.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        for step in views.graph.nodes:
            if step.op == "call_function":
                args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
                copies[step] = graph.create_node("call_function", step.target, args, kwargs, f"{node.name}_view")
                copies[step].meta = dict(node.meta)  # The retrace that follows corrects the example value.
    results = [copies[each] for each in tree_leaves(views.graph.output_node().args)]
    items = {user: user.args[1] for user in node.users if user.target is operator.getitem}
    for holder, index in (items or {node: 0}).items():
        assert isinstance(index, int)
        holder.target, holder.args, holder.kwargs = torch.ops.aten.alias.default, (results[index],), {}
    if items:
        graph.erase_node(node)


def read_buffers_by_name(program: ExportedProgram, model: nn.Module) -> None:
    """Export takes a buffer for a constant if it is reached through a plain object, such as a key-value cache."""
    specs = program.graph_signature.input_specs
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    named = {spec.target: nodes[spec.arg.name] for spec in specs if spec.kind == InputKind.BUFFER}
    buffers = {id(buffer): named[name] for name, buffer in model.named_buffers() if name in named}
    lifted = (spec for spec in specs if spec.kind == InputKind.CONSTANT_TENSOR)
    twins = {nodes[spec.arg.name]: buffers.get(id(program.constants.get(str(spec.target)))) for spec in lifted}
    for constant, buffer in twins.items():
        if buffer is not None:
            constant.replace_all_uses_with(buffer)
    if any(twins.values()):
        program.graph_module.recompile()
