"""The equalization of `quantize/equalize.py`, in a prepared model.

torchao calls a quantizer before any data is seen, and never again. So the groups are found then, and given weights of
their own. The first observer that is asked for its scale rewrites those weights, and what the observers have seen.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tosac.ir.primitives import Kind, traits
from tosac.passes.groups import Groups
from tosac.pt2e.lifting import attribute, concrete, is_real
from tosac.pt2e.observers import Calibrator, WeightObserver
from tosac.pt2e.survey import Survey
from tosac.quantize.equalize import channel_factors

GAINS, _GROUP = "tosac_gains_of_a_norm", "tosac_equalized"
_OWN = "_equalized"
_aten = torch.ops.aten
_LAYERS = (_aten.linear.default, _aten.conv1d.default, _aten.conv2d.default)
_SCALINGS = (_aten.mul.Tensor, _aten.addcmul.default)  # by constants, as after a norm
_NORMS = (_aten.layer_norm.default, _aten.rms_norm.default)


class _Membership(NamedTuple):
    """In a node's meta, which survives torchao's copies of the graph."""

    group: str
    axis: int  # of its channels, from the end


def mark_groups(model: GraphModule, survey: Survey) -> None:
    """Marks the tensors that layers make, and that only layers and norms read, through what commutes with scaling."""
    groups, axes, spoiled = Groups[Node](), dict[Node, int](), set[Node]()
    for node in model.graph.nodes:
        sources = [each for each in node.all_input_nodes if is_real(each) and not survey.is_constant(each)]
        is_layer, is_norm = _is_a_layer(node, survey), _is_a_plain_norm(node, survey)
        if is_layer or is_norm:
            axis = _channel_axis(node) if is_layer else -1
            spoiled.update(each for each in sources if axes.get(each) != axis)
            axes |= {node: axis} if is_layer else {}
        elif node.target in _SCALINGS and (found := _axis_of_constants(node, survey)):
            spoiled.update(sources)
            axes[node] = found
        elif sources and all(each in axes for each in sources) and (found := _axis_after(node, axes, survey)):
            axes[node] = found
            for each in sources:
                groups.join(node, each)
        elif node.target is not _aten.sym_size.int:
            spoiled.update(sources)
    spoiled.update(node for node in axes if not all(isinstance(size, int) for size in node.meta["val"].shape[1:]))
    spoiled = {groups.find(node) for node in spoiled}
    for node in [node for node in axes if groups.find(node) not in spoiled]:
        node.meta[_GROUP] = _Membership(groups.find(node).name, axes[node])
    for node in list(model.graph.nodes):
        reads_a_member = bool(node.all_input_nodes) and _GROUP in node.all_input_nodes[0].meta
        is_rescaled = _GROUP in node.meta and node.target in (*_LAYERS, *_SCALINGS, _aten.add.Tensor)
        if is_rescaled or (reads_a_member and node.target in _LAYERS):
            _give_own_constants(model, node, survey)
        elif node.target in _NORMS and reads_a_member:
            _give_gains(model, node)


def _is_a_layer(node: Node, survey: Survey) -> bool:
    if node.target not in _LAYERS or not survey.is_delegated(node) or node.kwargs:
        return False
    constants = [each for each in node.args[1:3] if isinstance(each, Node)]
    are_private = all(survey.is_constant(each) and len(each.users) == 1 for each in constants)
    return are_private and not survey.is_constant(node.all_input_nodes[0]) and constants[0].meta["val"].ndim > 1


def _is_a_plain_norm(node: Node, survey: Survey) -> bool:
    kinds = [op.kind for op in survey.operators(node)]
    return node.target in _NORMS and kinds == [Kind.NORMALIZE] and len(tree_leaves(node.args[1])) == 1


def _axis_of_constants(node: Node, survey: Survey) -> int | None:
    """If its operands are one tensor, and constants with an entry for each of that tensor's channels."""
    if not survey.is_delegated(node) or node.kwargs or not len(node.all_input_nodes) == len(node.args) > 1:
        return None
    constants = [each for each in node.all_input_nodes if survey.is_constant(each)]
    shapes = {tuple(each.meta["val"].shape) for each in constants}
    long = {(axis - len(shape), size) for shape in shapes for axis, size in enumerate(shape) if size > 1}
    if len(constants) != len(node.args) - 1 or len(long) != 1 or any(math.prod(shape) == 1 for shape in shapes):
        return None
    is_a_product = node.target is not _aten.addcmul.default or survey.is_constant(node.all_input_nodes[0])
    return int(long.pop()[0]) if is_a_product else None


def _channel_axis(layer: Node) -> int:
    return 1 - int(layer.all_input_nodes[1].meta["val"].ndim)


def _axis_after(node: Node, axes: Mapping[Node, int], survey: Survey) -> int | None:
    """Where the channels are in the result, if scaling them in the operands scales them there. It is tried out."""
    if node.target is _aten.add.Tensor and (axis := _axis_of_constants(node, survey)):
        (x,) = axes.keys() & node.all_input_nodes
        return axis if axis == axes[x] and x.meta["val"].shape[axis] == node.meta["val"].shape[axis] else None
    kinds_pass = all(traits(op).passes_factors is not traits(None).passes_factors for op in survey.operators(node))
    if not survey.is_delegated(node) or not is_real(node) or not kinds_pass:
        return None
    if not all(each in axes or not isinstance(each.meta.get("val"), Tensor) for each in node.all_input_nodes):
        return None
    shapes = {each: concrete(each.meta["val"]).shape for each in node.all_input_nodes if each in axes}
    counts = {shape[axes[each]] for each, shape in shapes.items()}
    if len(counts) != 1 or (count := counts.pop()) == 1:
        return None
    chance, factors = torch.Generator().manual_seed(0), torch.linspace(1, 2, count)
    plain = {each: 100 * torch.randn(shape, generator=chance) for each, shape in shapes.items()}
    scaled = {each: x * _along(factors, axes[each]) for each, x in plain.items()}
    before, after = (_call(node, tensors) for tensors in (plain, scaled))
    fitting = (axis for axis in range(-before.ndim, 0) if before.shape[axis] == count)
    return next((axis for axis in fitting if after.allclose(before * _along(factors, axis), atol=1e-2)), None)


def _call(node: Node, tensors: Mapping[Node, Tensor]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: tensors.get(each, concrete(each.meta["val"])))
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _along(factors: Tensor, axis: int) -> Tensor:
    return factors.reshape(-1, *[1] * (-1 - axis))


def _constant(model: GraphModule, node: Node) -> Any:
    if node.op == "get_attr":
        return attribute(model, node)
    return _call(node, {each: _constant(model, each) for each in node.all_input_nodes})


def _stored(model: GraphModule, name: str, tensor: Tensor, reader: Node) -> Node:
    model.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))
    with model.graph.inserting_before(reader):
        node = model.graph.get_attr(name)
    node.meta["val"] = reader.meta["val"].fake_mode.from_tensor(model.get_buffer(name), static_shapes=True)
    return node


def _give_own_constants(model: GraphModule, node: Node, survey: Survey) -> None:
    """The exported module shares its tensors with the user's."""
    for index, old in enumerate(node.args):
        if isinstance(old, Node) and survey.is_constant(old):
            node.update_arg(index, _stored(model, f"{node.name}{_OWN}{index}", _constant(model, old), node))


def _give_gains(model: GraphModule, norm: Node) -> None:
    x = norm.all_input_nodes[0]
    ones = torch.ones(x.meta["val"].shape[-1], dtype=x.meta["val"].dtype)
    gains = _stored(model, f"{norm.name}_gains", ones, norm)
    with model.graph.inserting_before(norm):
        product = model.graph.call_function(_aten.mul.Tensor, (x, gains))
    product.meta = {**norm.meta, GAINS: True}
    norm.update_arg(0, product)


@dataclass
class _Group:
    """It holds the model's tensors themselves, so that a deep copy of the model keeps to its own."""

    observers: dict[Calibrator, set[tuple[int, ...]]] = field(default_factory=dict)  # and the shapes that each sees
    made_by: list[tuple[Tensor, int]] = field(default_factory=list)  # weights and biases, and their channels' axis
    read_by: list[tuple[Tensor, int]] = field(default_factory=list)  # weights, and their groups
    gains: list[Tensor] = field(default_factory=list)

    def equalize(self) -> None:
        seen = [each for observer, shapes in self.observers.items() for each in observer.seen_with(shapes)]
        is_mixed = any(weight.shape[1] > 1 for weight, _ in self.read_by)
        if not seen or (found := channel_factors(seen, is_mixed, bool(self.gains))) is None:
            return
        factors = torch.from_numpy(found)
        for each in seen:
            each.scale(found)
        for tensor, axis in self.made_by:
            tensor.mul_(_along(factors, axis))
        for weight, groups in self.read_by:
            weight.view(groups, len(weight) // groups, weight.shape[1], -1).div_(factors.view(groups, 1, -1, 1))
        for gains in self.gains:
            gains.copy_((1 / factors).round())


@dataclass
class _Equalizer:
    groups: list[_Group]
    weights: list[tuple[WeightObserver, Tensor]]

    def __call__(self) -> None:
        groups, self.groups = self.groups, []
        for group in groups:
            group.equalize()
        for observer, weight in self.weights if groups else ():
            observer.reset_min_max_vals()
            observer(weight)


def connect_observers(model: GraphModule, observers: Mapping[Any, nn.Module]) -> None:
    groups, weights = defaultdict[str, _Group](_Group), list[tuple[WeightObserver, Tensor]]()
    refused = set[str]()
    for node in model.graph.nodes:
        made, read = (each.meta.get(_GROUP) for each in (node, *(node.all_input_nodes or [node])[:1]))
        if node.target in _LAYERS and (made or read):
            weight, *bias = (attribute(model, each) for each in node.args[1:3] if each is not None)
            if isinstance(observer := observers.get((node.args[1], node)), WeightObserver):
                weights.append((observer, weight))
            else:  # another quantizer has the layer
                refused.update(each.group for each in (made, read) if each)
            if made:
                groups[made.group].made_by += [(each, -each.ndim) for each in (weight, *bias)]
            if read:
                channels = node.all_input_nodes[0].meta["val"].shape[read.axis]
                groups[read.group].read_by.append((weight, channels // weight.shape[1]))
        elif node.meta.get(GAINS) and read:
            groups[read.group].gains.append(attribute(model, node.all_input_nodes[1]))
        elif made:
            constants = (each for each in node.all_input_nodes if each.op == "get_attr" and _OWN in str(each.target))
            groups[made.group].made_by += [(attribute(model, each), made.axis) for each in constants]
        for observer in _observers_of(node, observers) if made else ():
            shape = tuple(node.meta["val"].shape[1:])
            if isinstance(observer, Calibrator) and observer.channel_axes.setdefault(shape, made.axis) == made.axis:
                groups[made.group].observers.setdefault(observer, set()).add(shape)
            else:
                refused.add(made.group)
    equalizer = _Equalizer([group for name, group in groups.items() if name not in refused], weights)
    for observer in observers.values():
        if isinstance(observer, Calibrator | WeightObserver):
            observer.before_scales = equalizer


def _observers_of(node: Node, observers: Mapping[Any, nn.Module]) -> Iterator[nn.Module]:
    return (observers[key] for key in (node, *((node, user) for user in node.users)) if key in observers)
