"""Tracing one decomposition. This is off the usual path: common operators have rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from tosac.frontend.capture.isolation import quiet_tracing


def trace(function: Callable[..., Any], arguments: Any, traced: Sequence[int], examples: Sequence[Any]) -> GraphModule:
    """A flat graph of `function(*args, **kwargs)`, whose inputs are the `traced` leaves of `arguments`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, spec = pytree.tree_flatten(arguments)

    def flat(*tensors: torch.Tensor) -> list[Any]:
        given = dict(zip(traced, tensors, strict=True))
        args, kwargs = pytree.tree_unflatten([given.get(index, leaf) for index, leaf in enumerate(leaves)], spec)
        return pytree.tree_leaves(function(*args, **kwargs))

    with quiet_tracing(), torch.no_grad():
        tensors = [torch.empty(example.shape, dtype=example.dtype) for example in examples]
        module: GraphModule = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
        if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes):
            pure = torch.func.functionalize(module)
            module = make_fx(pure, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)
    return module
