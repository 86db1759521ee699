"""A check of a lookup's indices that ExecuTorch runs on the CPU, so that the lookup itself can be delegated."""

from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten


def check_indices(model: GraphModule, lookup: Node) -> bool:
    """They first pass through the table 0, 1, 2..., whose kernel fails on any that is out of range.

    The compiler sees that the results are in range, and drops the table wherever a port does the checking.
    Returns whether the node is a lookup that can be checked so.
    """
    if lookup.target is aten.embedding.default:
        table, indices = lookup.all_input_nodes[:2]
        size = table.meta["val"].shape[0]
    elif lookup.target in (aten.index_select.default, aten.gather.default):
        table, indices = lookup.all_input_nodes[0], lookup.all_input_nodes[-1]
        size = (table.meta["val"].shape or [1])[cast(int, lookup.args[1])]
    else:
        return False
    example = indices.meta["val"]
    if not isinstance(size, int) or table is indices:
        return False

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        node: Node = model.graph.call_function(op, args, kwargs)
        with example.fake_mode:
            result = op(*(each.meta["val"] if isinstance(each, Node) else each for each in args), **kwargs)
        node.meta = {**lookup.meta, "val": result}
        return node

    with model.graph.inserting_before(lookup):
        numbers = call(aten.unsqueeze.default, call(aten.arange.default, size, dtype=torch.int32), 1)
        checked = call(aten.squeeze.dim, call(aten.embedding.default, numbers, indices), -1)
        lookup.replace_input_with(indices, call(aten._to_copy.default, checked, dtype=example.dtype))
    return True
