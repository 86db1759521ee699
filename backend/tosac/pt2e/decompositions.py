"""Opening up nodes whose inner tensors need ranges of their own, since an observer sees only what a node returns.

Layers with weights to train are written out here. Any other node is replaced by its own mid operators.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from tosac.frontend.capture.isolation import quiet_tracing
from tosac.pt2e.lifting import concrete

aten = torch.ops.aten


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing_axes: int = 0) -> Tensor:
    def placed(values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * trailing_axes) if trailing_axes else values

    x = x if weight is None else x * placed(weight)
    return x if bias is None else x + placed(bias)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    return _scale_and_shift(F.layer_norm(x, shape, eps=eps), weight, bias)


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    return _scale_and_shift(F.rms_norm(x, shape, eps=eps), weight, None)


def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Tensor:
    return _scale_and_shift(F.group_norm(x, groups, eps=eps), weight, bias, x.dim() - 2)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Any:
    """It has no inner range, but with one left in the graph `convert_pt2e` traces about a hundred patterns for QAT."""
    if training or mean is None:
        return NotImplemented
    scale = (variance + rest[1]).rsqrt() * (1 if weight is None else weight)
    return _scale_and_shift(x, scale, (0 if bias is None else bias) - mean * scale, x.dim() - 2)


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() + _scale_and_shift(x.clamp(max=0), slopes, None, max(x.dim() - 2, 0))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float, is_causal: bool, scale: Any, grouped: bool
) -> Any:
    if mask is not None or grouped:  # rows that see nothing, and shared heads, are the importer's business
        return NotImplemented
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
    weights = scores.softmax(-1)
    return (F.dropout(weights, dropout) if dropout else weights) @ value


def _recurrent(cell: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    def unrolled(x: Tensor, initial: Any, parameters: list[Any], has_biases: bool, layers: int, *flags: Any) -> Any:
        dropout, train, bidirectional, batch_first = flags
        time, directions, each = int(batch_first), 1 + bidirectional, 4 if has_biases else 2
        if len(parameters) != each * layers * directions:  # it has projections
            return NotImplemented
        finals = []
        for layer in range(layers):
            x, outputs = F.dropout(x, dropout) if layer and dropout and train else x, []
            for index in range(layer * directions, (layer + 1) * directions):
                own: list[Any] = [*parameters[index * each : (index + 1) * each], None, None]
                order = -1 if index % directions else 1
                state, hidden = [part[index] for part in pytree.tree_leaves(initial)], []
                for step in F.linear(x, own[0], own[2]).unbind(time)[::order]:
                    state = cell(step, F.linear(state[0], own[1], own[3]), *state)
                    hidden.append(state[0])
                outputs.append(torch.stack(hidden[::order], time))
                finals.append(state)
            x = torch.cat(outputs, 2) if bidirectional else outputs[0]
        return [x, *(torch.stack(parts) for parts in zip(*finals, strict=True))]

    return unrolled


def _lstm(from_input: Tensor, from_hidden: Tensor, _: Tensor, cell: Tensor) -> list[Tensor]:
    entry, forget, candidate, exit = (from_input + from_hidden).chunk(4, -1)
    cell = entry.sigmoid() * candidate.tanh() + forget.sigmoid() * cell
    return [exit.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    inputs, hiddens = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (inputs[2] + (inputs[0] + hiddens[0]).sigmoid() * hiddens[2]).tanh()
    return [candidate + (inputs[1] + hiddens[1]).sigmoid() * (hidden - candidate)]


# Each takes all of the schema's arguments, in order, and returns NotImplemented to decline.
WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    aten.batch_norm.default: _batch_norm,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
    aten.group_norm.default: _group_norm,
    aten.prelu.default: _prelu,
    aten.scaled_dot_product_attention.default: _attention,
    aten.lstm.input: _recurrent(_lstm),
    aten.gru.input: _recurrent(_gru),
    aten.rnn_tanh.input: _recurrent(lambda from_input, from_hidden, _: [(from_input + from_hidden).tanh()]),
    aten.rnn_relu.input: _recurrent(lambda from_input, from_hidden, _: [(from_input + from_hidden).relu()]),
}


def write_out(model: GraphModule, node: Node) -> None:
    given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False)) | node.kwargs  # type: ignore[union-attr]
    arguments = [given.get(each.name, each.default_value) for each in node.target._schema.arguments]  # type: ignore[union-attr]
    sources = [source for source in node.all_input_nodes if torch.is_tensor(source.meta["val"])]

    def function(*tensors: Tensor) -> Any:
        known = dict(zip(sources, tensors, strict=True))
        return WRITTEN_OUT[node.target](*map_arg(arguments, lambda n: known.get(n, concrete(n.meta["val"]))))

    replace_node(model, node, function, sources)


class _DeclinedError(Exception):
    pass


def replace_node(model: GraphModule, node: Node, function: Callable[..., Any], sources: Sequence[Node]) -> None:
    """With the operators that `function` calls on the tensors of `sources`."""

    def flat(*tensors: Tensor) -> list[Tensor]:
        results = function(*tensors)
        if results is NotImplemented:
            raise _DeclinedError
        return pytree.tree_leaves(results)

    examples = [torch.zeros_like(concrete(source.meta["val"]), device="cpu") for source in sources]
    try:
        with quiet_tracing():
            traced: GraphModule = make_fx(flat, pre_dispatch=True)(*examples)
    except _DeclinedError:
        return
    traced.graph.eliminate_dead_code()
    mode = pytree.tree_leaves(node.meta["val"])[0].fake_mode
    place: dict[str, Any] = {key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta}
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), sources, strict=True))
    with model.graph.inserting_before(node):
        for inner in traced.graph.nodes:
            if inner.op == "get_attr":
                # contiguous() would keep a stride of 0 on an axis of one, which ExecuTorch cannot store.
                tensor = getattr(traced, inner.target).clone(memory_format=torch.contiguous_format)
                name = f"{node.name}{inner.target}"
                model.register_buffer(name, tensor)
                copies[inner] = model.graph.get_attr(name)
                copies[inner].meta = {**place, "val": mode.from_tensor(tensor, static_shapes=True)}
            elif inner.op == "call_function" and inner.users:
                arguments = map_arg((inner.args, inner.kwargs), copies.__getitem__)
                copies[inner] = model.graph.call_function(inner.target, *arguments)
                args, kwargs = map_arg(arguments, lambda source: source.meta["val"])
                with mode:
                    copies[inner].meta = {**place, "val": inner.target(*args, **kwargs)}
    results = [copies[result] for result in traced.graph.output_node().args[0]]  # type: ignore[union-attr]
    for item in [user for user in node.users if user.target is operator.getitem]:
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
        model.graph.erase_node(item)
    node.replace_all_uses_with(results[0])
    model.graph.erase_node(node)
