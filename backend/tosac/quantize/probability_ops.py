"""What an operator does to a probability, whether it runs on the target or on the CPU."""

from collections.abc import Callable, Mapping

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.ir.primitives import Kind, Role, traits
from tosac.quantize.intervals import only_averages
from tosac.quantize.saturation import is_real_function, saturation_of
from tosac_schemas.graph import Graph, Op, Value

_LARGEST_EPSILON = 1.1e-3  # under a logarithm
_ARITHMETIC = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.AFFINE, Kind.SUM, Kind.MEAN, Kind.PROD)
_HOST_SOFTMAXES = frozenset({"softmax", "_softmax", "_safe_softmax", "special_softmax"})
_HOST_SIGMOIDS = frozenset({"sigmoid", "hardsigmoid", "special_expit"})
_HOST_ARITHMETIC = frozenset({"add", "mul", "addcmul", "mean", "prod", "clamp", "clamp_min", "clip"})
_HOST_SELECTIONS = {
    *("topk", "sort", "msort", "kthvalue", "median", "nanmedian", "max", "amax", "min", "amin", "cummax", "cummin"),
    *("index", "index_select", "gather", "take", "take_along_dim", "masked_select", "where", "cat", "stack"),
    *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "view", "reshape", "flatten"),
    *("squeeze", "unsqueeze", "permute", "transpose", "t", "expand", "repeat", "clone", "contiguous", "to", "_to_copy"),
    *("numpy_T", "mT", "movedim", "unflatten", "flip", "concat", "concatenate", "alias", "detach", "_unsafe_view"),
}


def is_log_sigmoid(op: Op) -> bool:
    if op.kind == Kind.HOST:
        return _host_name(op).startswith("log_sigmoid")
    function = scalar_function(op)
    if function is None or not is_real_function(op):
        return False
    logits = np.linspace(-4.0, 8.0, 13)  # Further down, an epsilon may level it off.
    expected = -np.logaddexp(0, -logits)
    tolerance = _LARGEST_EPSILON / np.exp(expected)
    # The layer before it may have taken over a negation.
    return any(np.allclose(function(sign * logits), expected, atol=tolerance) for sign in (1, -1))


def is_logarithm(op: Op) -> bool:
    """Of a probability, perhaps with an epsilon or a floor."""
    if op.kind == Kind.HOST:
        return _host_name(op) == "log"
    function = scalar_function(op)
    if function is None or not is_real_function(op):
        return False
    probabilities = np.linspace(0.125, 1.0, 8)
    return np.allclose(function(probabilities), np.log(probabilities), atol=_LARGEST_EPSILON / probabilities)


def softsign_operand(op: Op, makers: Mapping[Value, Op]) -> Value | None:
    """x, if the CPU computes x / (abs(x) + 1) in steps, because the target has no table for it."""
    if _host_name(op) != "div" or len(op.inputs) != 2 or op.attrs["call"].kwargs:
        return None
    x, divisor = op.inputs
    addition = makers.get(divisor)
    if addition is None or _host_name(addition) != "add" or addition.attrs["call"].args[1:] != (1,):
        return None
    size = makers.get(addition.inputs[0])
    is_its_size = size is not None and (size.kind == Kind.ABS or _host_name(size) == "abs") and size.inputs == (x,)
    return x if is_its_size else None


def is_a_written_out_sigmoid(chain: Graph, takes: Callable[[Op], bool]) -> bool:
    """Whether the chain levels off only as a whole, as a softsign does, and the targets have a table for it."""
    if any(map(saturation_of, chain.ops)):
        return False
    whole = Op(Kind.MAP, chain.inputs, chain.outputs, {"body": chain}, chain.ops[-1].origin)
    return (is_log_sigmoid(whole) or saturation_of(whole) is not None) and takes(whole)


def adds_up_classes(layer: Op) -> bool:
    """Whether each result is the sum of some of a row's values, as in a `cumsum`."""
    if _host_name(layer) == "cumsum":
        return True
    if not traits(layer).has_weights or not all(value.is_constant for value in layer.inputs[1:]):
        return False
    x, weight, bias = layer.inputs
    if weight.type.size != weight.shape[0] * x.shape[-1] or bias.data.any():
        return False
    return bool(weight.data.max() == 1 and np.isin(weight.data, (0, 1)).all())


def is_softmax(op: Op) -> bool:
    return op.kind == Kind.SOFTMAX or _host_name(op) in _HOST_SOFTMAXES


def is_host_sigmoid(op: Op) -> bool:
    return _host_name(op) in _HOST_SIGMOIDS


def only_selects(op: Op) -> bool:
    """Whether each float result is one of the operands' values, or lies between them."""
    return traits(op).role is not Role.COMPUTES or _host_name(op) in _HOST_SELECTIONS


def is_plain_arithmetic(layer: Op) -> bool:
    """Whether it only stands in for a pool, a resize, or a factor for each channel."""
    if not traits(layer).has_weights or not all(value.is_constant for value in layer.inputs[1:]):
        return False
    _, weight, bias = layer.inputs
    if weight.shape[-1] > 1:
        return only_averages(weight, bias)
    rows = weight.data.reshape(weight.shape[0], -1)
    return bool(((rows >= 0).all(1) | (rows <= 0).all(1)).all())


def _host_name(op: Op) -> str:
    return str(op.attrs["call"].name.split(".")[1]) if op.kind == Kind.HOST else ""


def keeps_order(op: Op) -> bool:
    """Whether the extremes of its results come from those of its operands."""
    return op.kind in _ARITHMETIC or _host_name(op) in _HOST_ARITHMETIC or only_selects(op) or is_plain_arithmetic(op)
