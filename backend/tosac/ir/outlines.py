"""A source node as the analysis of integers reads it: its body, unless its PyTorch operator says more."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tosac.ir.host import CallOperand, HostCall
from tosac.ir.integer_bounds import FLOOR_DIVIDE, FMOD, INT32, INT64, REMAINDER, STATED, Bounds, hull
from tosac.ir.model import Node
from tosac.ir.primitives import Kind
from tosac_schemas.graph import DType, Graph, Op, Value, constant

_DIVISIONS: dict[str, str] = {"floor_divide": FLOOR_DIVIDE, "remainder": REMAINDER, "fmod": FMOD}
_DIVISIONS |= {"floor": FLOOR_DIVIDE, "trunc": Kind.INT_DIV}  # the rounding modes of `div`
_RIGHT_SHIFTS = ("rshift", "irshift", "bitwise_right_shift")
_POOLS = re.compile(r"max_pool(\d)d")
_RANKS = re.compile(r"((arg)?sort|topk|kthvalue|(nan)?median|mode)$")
_CASTS = re.compile(r"(to|to_copy|to_dim_order_copy|type_as|copy)$")
_GROWS = re.compile(
    r"add|sub|mul|mm$|mv$|dot$|pow|square|neg|abs|ldexp|lcm|lshift|left_shift|sum|prod|outer|inner|kron|cross|trace|diff"
    r"|linear|conv|reduce|put|scatter|avg_pool|lerp|vander"
)


def outline(node: Node, bounds_of: Callable[[Value], Bounds]) -> Graph:
    """Its outputs stand for the node's results."""
    if not node.makes_int64 or not node.fallback.ops:
        return node.body
    host = node.fallback.ops[-1]
    call: HostCall = host.attrs["call"]
    name = call.name.split(".")[1].strip("_")
    if division := _division(name, call, host, node.results[0]):
        return Graph((), (division,), division.outputs)
    if (pool := _POOLS.search(name)) and host.inputs[0].dtype is not DType.OPAQUE:
        cells = math.prod(host.inputs[0].shape[-int(pool[1]) :])
        return _with_stated_bounds(node, node.body, Bounds(0, cells - 1), last=1)
    if not any(op.kind == Kind.HOST for op in node.body.ops):
        return node.body
    body = _with_stated_bounds(node, node.body, _bounds_by_name(name, call, host, bounds_of), len(node.results))
    if places := _bounds_of_places(name, call, host):
        return _with_stated_bounds(node, body, places, last=1)
    return body


def _bounds_of_places(name: str, call: HostCall, host: Op) -> Bounds | None:
    """Of the last result, if that holds positions in an operand."""
    if not host.inputs or any(value.dtype is DType.OPAQUE for value in host.inputs):
        return None
    x = host.inputs[0]
    if name == "nms":
        return Bounds(-1, x.shape[0] - 1)
    if name == "nonzero":
        return Bounds(0, max(x.shape, default=1) - 1)
    if not _RANKS.match(name) or not call.name.startswith("aten."):
        return None
    parameters = {each.name: each.default_value for each in call.function._schema.arguments}  # type: ignore[attr-defined]
    arguments = parameters | dict(zip(parameters, call.args, strict=False)) | dict(call.kwargs)
    if "dim" not in arguments or not x.rank:
        return None
    return Bounds(0, x.shape[arguments["dim"]] - 1)


def _division(name: str, call: HostCall, host: Op, result: Value) -> Op | None:
    def as_value(argument: Any) -> Value:
        return host.inputs[argument.index] if isinstance(argument, CallOperand) else constant(argument, DType.INT64)

    if name in _RIGHT_SHIFTS and isinstance(call.args[1], int) and 0 <= call.args[1] < DType.INT64.bits - 1:
        operands = (as_value(call.args[0]), as_value(1 << call.args[1]))
        return Op(FLOOR_DIVIDE, operands, (Value(result.type),), origin=host.origin)
    if kind := _DIVISIONS.get(call.kwargs.get("rounding_mode", name)):
        return Op(kind, tuple(map(as_value, call.args)), (Value(result.type),), origin=host.origin)
    return None


def _with_stated_bounds(node: Node, body: Graph, bounds: Bounds, last: int) -> Graph:
    """For the `last` results. The body's CPU call is left out, because it may have several."""
    ops = [op for op in body.ops if op.kind != Kind.HOST]
    outputs = list(body.outputs)
    for index in range(len(outputs) - last, len(outputs)):
        if outputs[index].dtype in (DType.INT32, DType.OPAQUE):
            outputs[index] = Value(outputs[index].type)
            ops.append(Op(STATED, (), (outputs[index],), {"bounds": bounds}, node.origin))
    return Graph((), tuple(ops), tuple(outputs))


def _bounds_by_name(name: str, call: HostCall, host: Op, bounds_of: Callable[[Value], Bounds]) -> Bounds:
    """Of an operator that has no body."""
    sources = list(_integer_arguments(call, host, bounds_of))
    if _CASTS.match(name):
        return hull(map(bounds_of, host.inputs))
    if call.name.startswith("aten.") and _GROWS.search(name):
        return INT64
    return INT32 if all(map(INT32.holds, sources)) else INT64


def _integer_arguments(call: HostCall, host: Op, bounds_of: Callable[[Value], Bounds]) -> Iterator[Bounds]:
    for argument in tree_leaves([list(call.args), dict(call.kwargs)]):
        if isinstance(argument, CallOperand) and argument.dtype in (torch.int64, None):
            bounds = bounds_of(host.inputs[argument.index])
            if math.isfinite(bounds.size):  # Only floats have no bounds.
                yield bounds
        elif isinstance(argument, Tensor) and argument.dtype == torch.int64:
            yield Bounds.of_data(argument.to_dense().numpy())
        elif isinstance(argument, int) and "slice" not in call.name:  # A slice to the end stops at 2**63 - 1.
            yield Bounds(argument, argument)
