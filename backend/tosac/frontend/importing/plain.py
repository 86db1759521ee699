"""One ATen call on tensors of fixed shape, imported without an exported program around it."""

import functools
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tosac.frontend.capture.isolation import quiet_tracing
from tosac.frontend.importing.calls import Meaning, as_expr, as_tensor_if_known, import_call, leaves_of, torch_dtype
from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.held import Complex
from tosac_schemas.errors import Unsupported


class TypedExpr(NamedTuple):
    """The mid IR has no int64, but PyTorch's rules of promotion go by it."""

    expr: Expr
    dtype: torch.dtype


def replaced(arguments: Any, function: Any) -> Any:
    """With `function` applied to each leaf of nested lists and dicts."""
    if isinstance(arguments, dict):
        return {key: replaced(value, function) for key, value in arguments.items()}
    is_nested = isinstance(arguments, list | tuple) and not isinstance(arguments, TypedExpr)
    return [replaced(item, function) for item in arguments] if is_nested else function(arguments)


@functools.cache
def _fakes() -> FakeTensorMode:
    return FakeTensorMode()


def import_plain(builder: Builder, op: OpOverload, *args: Any, **kwargs: Any) -> list[TypedExpr | Complex | None]:
    graph, meanings = Graph(), dict[Node, Meaning]()

    def as_node(leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            leaf = TypedExpr(leaf, torch_dtype(leaf.dtype))
        if not isinstance(leaf, TypedExpr | Complex | torch.Tensor):
            return leaf
        meaning, node = leaf.expr if isinstance(leaf, TypedExpr) else leaf, graph.placeholder("x")
        dtype = torch.complex64 if isinstance(leaf, Complex) else leaf.dtype
        with _fakes():
            node.meta["val"] = torch.empty(tuple(meaning.shape), dtype=dtype)
        meanings[node] = as_tensor_if_known(meaning, dtype)
        return node

    node = graph.call_function(op, tuple(replaced(args, as_node)), replaced(kwargs, as_node))
    example_args, example_kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    try:
        with quiet_tracing(), _fakes(), enable_python_dispatcher():  # as export does. C++'s istft reads its window
            node.meta["val"] = op(*example_args, **example_kwargs)
    except Exception as error:  # It ran when the model was exported, so its shape depends on the data.
        raise Unsupported("the size or value of its result depends on the data") from error

    def typed(found: Meaning, example: Any) -> TypedExpr | Complex | None:
        if isinstance(found, Complex):
            return found
        if isinstance(found, torch.Tensor) and found.is_complex():
            return Complex.constant(builder, found.resolve_conj().numpy())
        if not isinstance(found, Expr | torch.Tensor):
            return None
        return TypedExpr(found if isinstance(found, Expr) else as_expr(builder, found), example.dtype)

    with torch.no_grad():
        return list(map(typed, leaves_of(import_call(builder, node, meanings)), leaves_of(node.meta["val"])))


def real_results(builder: Builder, op: OpOverload, *args: Any) -> list[Expr]:
    return [each.expr for each in import_plain(builder, op, *args) if isinstance(each, TypedExpr)]


def aten(op: OpOverload, x: Expr, *args: Any) -> Expr:
    """For rules that are best said in other ATen operators."""
    (result,) = real_results(x.builder, op, x, *args)
    return result
