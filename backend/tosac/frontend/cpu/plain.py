"""One ATen call on tensors of fixed shape, imported without an exported program around it."""

import functools
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tosac.frontend.calls import CpuBuilder, Meaning, as_expr, import_call, leaves_of, torch_dtype
from tosac.frontend.cpu import rules  # noqa: F401 (they register)
from tosac.frontend.isolation import quiet_tracing
from tosac.ir.expr import Expr
from tosac_schemas.errors import Unsupported


class Typed(NamedTuple):
    """The mid IR has no int64, but PyTorch's rules of promotion go by it."""

    expr: Expr
    dtype: torch.dtype


def replaced(arguments: Any, function: Any) -> Any:
    """With `function` applied to each leaf of nested lists and dicts."""
    if isinstance(arguments, dict):
        return {key: replaced(value, function) for key, value in arguments.items()}
    is_nested = isinstance(arguments, list | tuple) and not isinstance(arguments, Typed)
    return [replaced(item, function) for item in arguments] if is_nested else function(arguments)


@functools.cache
def _fakes() -> FakeTensorMode:
    return FakeTensorMode()


def import_plain(builder: CpuBuilder, op: OpOverload, *args: Any, **kwargs: Any) -> list[Typed | None]:
    graph, meanings = Graph(), dict[Node, Meaning]()

    def as_node(leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            leaf = Typed(leaf, torch_dtype(leaf.dtype))
        if not isinstance(leaf, Typed | torch.Tensor):
            return leaf
        meaning, node = leaf.expr if isinstance(leaf, Typed) else leaf, graph.placeholder("x")
        with _fakes():
            node.meta["val"] = torch.empty(tuple(meaning.shape), dtype=leaf.dtype)
        is_known = isinstance(meaning, Expr) and meaning.is_constant
        meanings[node] = torch.tensor(meaning.data).to(leaf.dtype) if is_known else meaning
        return node

    node = graph.call_function(op, tuple(replaced(args, as_node)), replaced(kwargs, as_node))
    example_args, example_kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    try:
        with quiet_tracing(), _fakes():
            node.meta["val"] = op(*example_args, **example_kwargs)
    except Exception as error:  # It ran when the model was exported, so its shape depends on the data.
        raise Unsupported("the size or value of its result depends on the data") from error

    def typed(found: Meaning, example: Any) -> Typed | None:
        if not isinstance(found, Expr | torch.Tensor):
            return None
        return Typed(found if isinstance(found, Expr) else as_expr(builder, found), example.dtype)

    with torch.no_grad():
        return list(map(typed, leaves_of(import_call(builder, node, meanings)), leaves_of(node.meta["val"])))


def aten(op: OpOverload, x: Expr, *args: Any) -> Expr:
    """For rules that are best said in other ATen operators."""
    assert isinstance(x.builder, CpuBuilder)
    (result,) = import_plain(x.builder, op, x, *args)
    assert result
    return result.expr
