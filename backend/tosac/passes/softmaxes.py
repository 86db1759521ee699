"""A softmax or a sigmoid that is written out, found as one operator. Its inner tensors then need no calibrated ranges.

exp(x) / sum(exp(x)),  exp(log_softmax(x))  and  exp(x - logsumexp(x))      become      softmax(x)
1 / (1 + exp(-x))  and  exp(x) / (1 + exp(x))                           become      sigmoid(x)
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tosac.ir.builder import Rebuilder, as_pass
from tosac.ir.evaluate import is_scalar
from tosac.ir.expr import Expr
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph, Op, Value

Makers = Mapping[Value, Op]
_EPSILONS = Range(1e-21, 2e-4)  # A smaller one's logarithm would be taken for a mask.


class _Softmax(NamedTuple):
    logits: Value
    axis: int
    epsilon: float = 0.0  # in the divisor


@as_pass
def find_softmaxes(new: Rebuilder, op: Op, takes: Callable[[Op], bool]) -> Expr | None:
    found = None
    if op.kind in (Kind.DIV, Kind.MUL):
        found = _as_a_quotient(op, new.makers)
    if op.kind == Kind.EXP:
        found = _as_an_exponential(op, new.makers)
    if found is None:
        return None
    logits = _without_offset(found, new.makers)
    rows = new[logits].move(found.axis, -1)
    count = rows.shape[-1]
    if found.epsilon:
        if _feeds_a_layer(new.source, op.output):  # Only a returned probability must reach 1.
            return None
        if not _is_lost_in_the_total(found, new.makers):  # It is one more class, with a constant logit.
            rows = new[found.logits].move(found.axis, -1)
            rows = rows.pad({rows.rank - 1: (0, 1)}, math.log(found.epsilon))
    result = rows.op(Kind.SOFTMAX)
    if result.is_constant or not takes(new.producers[result.value]):
        return None
    return result.narrow(result.rank - 1, 0, count).move(-1, found.axis)


def _feeds_a_layer(graph: Graph, value: Value) -> bool:
    reached = {value}
    for op in graph.ops:
        if not reached.isdisjoint(op.inputs):
            if traits(op).has_weights or traits(op).is_product:
                return True
            reached.update(op.outputs)
    return False


def _is_lost_in_the_total(found: _Softmax, makers: Makers) -> bool:
    """With its row's maximum taken off, one exponential is 1."""
    shift = _made_by(found.logits, Kind.SUB, makers)
    peak = _made_by(shift.inputs[1], Kind.AMAX, makers) if shift else None
    if shift is None or peak is None:
        return False
    return peak.inputs[0] is shift.inputs[0] and tuple(peak.attrs["axes"]) == (found.axis,)


@as_pass
def find_sigmoids(new: Rebuilder, op: Op) -> Expr | None:
    addition = _made_by(op.inputs[-1], Kind.ADD, new.makers) if op.kind in (Kind.RECIPROCAL, Kind.DIV) else None
    if addition is None:
        return None
    terms = [value for value in addition.inputs if not _is_one(value)]
    exponential = _made_by(terms[0], Kind.EXP, new.makers) if len(terms) == 1 else None
    if exponential is None:
        return None
    x = new[exponential.inputs[0]]
    if op.kind == Kind.RECIPROCAL or _is_one(op.inputs[0]):
        return (-x).op(Kind.SIGMOID)
    return x.op(Kind.SIGMOID) if op.inputs[0] is exponential.output else None


def _is_one(value: Value) -> bool:
    return is_scalar(value) and value.data.item() == 1


def _made_by(value: Value, kind: Kind, makers: Makers) -> Op | None:
    op = makers.get(value)
    return op if op and op.kind == kind else None


def _behind_a_total(total: Value, makers: Makers) -> _Softmax | None:
    """x, if `total` is the sum of exp(x) along one axis."""
    summing = _made_by(total, Kind.SUM, makers)
    if summing is None or len(summing.attrs["axes"]) != 1:
        return None
    exponential = _made_by(summing.inputs[0], Kind.EXP, makers)
    return _Softmax(exponential.inputs[0], summing.attrs["axes"][0]) if exponential else None


def _as_a_quotient(op: Op, makers: Makers) -> _Softmax | None:
    dividend, divisor = op.inputs
    if op.kind == Kind.MUL:
        if _made_by(divisor, Kind.EXP, makers):
            dividend, divisor = divisor, dividend
        if (scaling := _made_by(divisor, Kind.MUL, makers)) and _is_one(scaling.inputs[1]):  # as PyTorch writes 1 / x
            divisor = scaling.inputs[0]
        reciprocal = _made_by(divisor, Kind.RECIPROCAL, makers)
        if reciprocal is None:
            return None
        divisor = reciprocal.inputs[0]
    epsilon = 0.0
    addition = _made_by(divisor, Kind.ADD, makers)
    if addition and is_scalar(addition.inputs[1]) and _EPSILONS.low <= addition.inputs[1].data.item() <= _EPSILONS.high:
        divisor = addition.inputs[0]
        epsilon = addition.inputs[1].data.item()
    found = _behind_a_total(divisor, makers)
    exponential = _made_by(dividend, Kind.EXP, makers)
    if found is None or exponential is None or exponential.inputs[0] is not found.logits:
        return None
    return found._replace(epsilon=epsilon)


def parts_of_a_log_softmax(op: Op, makers: Makers) -> tuple[Value, Value, Value] | None:
    """If `op` is the last step of one: the logits, the sum of their exponentials, and its logarithm."""
    logarithm = _made_by(op.inputs[-1], Kind.LOG, makers) if op.kind == Kind.SUB else None
    if logarithm is None:
        return None
    found = _behind_a_total(logarithm.inputs[0], makers)
    if found is None or found.logits is not op.inputs[0]:
        return None
    return _without_offset(found, makers), logarithm.inputs[0], logarithm.output


def _as_an_exponential(op: Op, makers: Makers) -> _Softmax | None:
    difference = _made_by(op.inputs[0], Kind.SUB, makers)
    if difference is None:
        return None
    x, total = difference.inputs
    peak = None
    if addition := _made_by(total, Kind.ADD, makers):  # logsumexp takes the peak off, and adds it again
        total, peak = addition.inputs
    logarithm = _made_by(total, Kind.LOG, makers)
    found = _behind_a_total(logarithm.inputs[0], makers) if logarithm else None
    if found is None:
        return None
    if peak is None:
        return found if found.logits is x else None
    shift = _made_by(found.logits, Kind.SUB, makers)
    return found if shift and shift.inputs == (x, peak) and peak.shape[found.axis] == 1 else None


def _without_offset(found: _Softmax, makers: Makers) -> Value:
    """A softmax takes each row's maximum off by itself."""
    shift = _made_by(found.logits, Kind.SUB, makers)
    if shift is None or shift.inputs[1].is_constant:
        return found.logits
    x, offset = shift.inputs
    is_peak = offset in makers and makers[offset].kind in (Kind.AMAX, Kind.CLAMP)
    return x if is_peak and offset.shape[found.axis] == 1 and x.shape == found.logits.shape else found.logits
