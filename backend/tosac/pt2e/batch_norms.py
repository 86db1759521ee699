"""Keeping torchao from folding a batch norm where that changes the model.

It folds one into the layer before it even when something else reads that layer or shares its weights. `prepare_pt2e`
does so before it calls the quantizer, and leaves no trace, so the only place to step in is its own folding function.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import quantize_pt2e

_QAT_EPSILON = 1e-5  # torchao's patterns for training, and its switch to eval mode, replace any other with this
_folded: weakref.WeakSet[GraphModule] = weakref.WeakSet()


def is_post_training(model: GraphModule) -> bool:
    """torchao does not tell a quantizer which of its functions is calling, but only `prepare_pt2e` folds first."""
    return model in _folded


def shield_batch_norms(model: GraphModule) -> None:
    """Hides each unsound pair from torchao by a copy between the two. The compiler then folds what can be folded."""
    uses = Counter(node.target for node in model.graph.find_nodes(op="get_attr") for _ in node.users)

    def is_own(argument: object) -> bool:
        return isinstance(argument, Node) and argument.op == "get_attr" and uses[argument.target] == 1

    for norm in [node for node in model.graph.nodes if node.op == "call_function" and "batch_norm" in str(node.target)]:
        layer = norm.args[0]
        name = getattr(layer.target, "_opname", "")
        if not name.startswith(("conv", "linear")):
            continue
        weight, *bias = (argument for argument in layer.args[1:3] if argument is not None)
        is_sound = (
            len(layer.users) == 1
            and all(map(is_own, [weight, *bias]))
            and all(getattr(argument, "op", None) == "get_attr" for argument in norm.args[1:5])
            and layer.meta["val"].dim() == weight.meta["val"].dim()  # so both mean the same axis by "channels"
            and ("transpose" not in name or layer.meta["val"].shape[1] == weight.meta["val"].shape[1])
        )
        if not is_sound:
            _precede(norm, torch.ops.aten.clone.default)


def standardize_epsilons(model: GraphModule) -> None:
    """norm(x, eps) = norm(k * x, k * k * eps), so a norm in training can have the only epsilon that torchao keeps."""
    rescaled: set[tuple[str, int]] = set()
    for norm in model.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default):
        mean, variance, training, _, epsilon = norm.args[3:8]
        if training and mean is not None and epsilon not in (0, _QAT_EPSILON):
            factor = math.sqrt(_QAT_EPSILON / epsilon)
            _precede(norm, torch.ops.aten.mul.Tensor, factor)
            norm.update_arg(7, _QAT_EPSILON)
            for path, power in {(mean.target, 1), (variance.target, 2)} - rescaled:
                owner, _, name = path.rpartition(".")
                setattr(model.get_submodule(owner), name, model.get_buffer(path) * factor**power)
                rescaled.add((path, power))


def _precede(norm: Node, op: Callable[..., torch.Tensor], *args: float) -> None:
    source = norm.all_input_nodes[0]
    with norm.graph.inserting_before(norm):
        node = norm.graph.call_function(op, (source, *args))
    node.meta = {**norm.meta, "val": source.meta["val"]}
    norm.update_arg(0, node)


@functools.cache
def guard_torchao() -> None:
    fold: Callable[[GraphModule], None] = quantize_pt2e._fuse_conv_bn_

    def fold_where_sound(model: GraphModule) -> None:
        shield_batch_norms(model)
        _folded.add(model)
        fold(model)

    quantize_pt2e._fuse_conv_bn_ = fold_where_sound
