"""Finding the probabilities that a model returns. They span 0 to 1, whichever classes calibration saw."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from tosac.ir.evaluate import is_scalar
from tosac.ir.grids import Range
from tosac.ir.primitives import Kind, only_copies, traits
from tosac.passes.softmaxes import parts_of_a_log_softmax
from tosac.quantize.probability_ops import (
    adds_up_classes,
    is_host_sigmoid,
    is_logarithm,
    is_plain_arithmetic,
    is_softmax,
    keeps_order,
    softsign_operand,
)
from tosac.quantize.probability_trace import ProbabilityTrace
from tosac.quantize.saturation import is_real_function
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Graph, Op, Value

LEAST_STEPS = 32  # from 0 to 1. With fewer, a score is lost.
_NEARLY_CERTAIN = 0.9


@dataclass(frozen=True)
class Probabilities:
    """The tensors from a sigmoid or a softmax to an output."""

    ranges: Mapping[Value, Range] = field(default_factory=dict)  # what each must cover
    masks: Mapping[Value, Tensor] = field(default_factory=dict)  # the elements that need it
    mixed: Collection[Value] = ()  # those that hold other things too, such as boxes
    sources: Collection[Value] = ()  # the results of the sigmoids and softmaxes, their logarithms, and thresholds
    pooling: Collection[Value] = ()  # the results of the steps of weighted means, whose terms are too small for int8
    pooled: Collection[Value] = ()  # of those, the means themselves and their copies

    def check_pooled(self, value: Value, greatest: float, advice: str) -> None:
        """For a tensor that has only int8, and so keeps a calibrated range that ends at `greatest`."""
        if value in self.pooled and greatest < _NEARLY_CERTAIN * self.ranges[value].high:
            raise TosacError(
                "The model returns a weighted mean of probabilities, as attention pooling does, and calibration never "
                f"saw it above {greatest:.2g}. In int8 its terms cannot both reach 1 and keep their small values, so "
                f"a class could go undetected. {advice}"
            )


def find_probabilities(graph: Graph, tied: Sequence[tuple[Value, Value]] = ()) -> Probabilities:
    """`tied` has each state's input and output."""
    inner = _feeding_a_layer(graph)
    returned = Counter(graph.outputs) - Counter(leaving for _, leaving in tied)
    deciders = [op for op in graph.ops if _decides(op) and inner.isdisjoint(op.outputs)]
    ends = [*returned, *(value for op in deciders for value in op.inputs)]
    ops = _leading_to(graph, ends)

    # A state may smooth a probability over time. Then, if it starts from 0 to 1, it stays there.
    states = {entering: leaving for entering, leaving in tied if entering.dtype.is_float and entering not in inner}
    makers = graph.producers()
    softsigns = {op for op in ops if softsign_operand(op, makers)}
    trace = ProbabilityTrace(ops, states, softsigns)
    if states:
        fractions = [entering for entering, leaving in states.items() if trace.is_a_fraction(leaving)]
        trace = ProbabilityTrace(ops, fractions, softsigns)

    masks = trace.followed_back(ends)
    ranges = {value: trace.range_of(value, mask) for value, mask in masks.items()}
    mixed = {value for value, mask in masks.items() if not mask.all()}
    sources = trace.sources.intersection(masks)
    # The CPU's results may have a size that depends on the data, and then they have no bounds to follow.
    sources.update(op.outputs[0] for op in deciders if is_softmax(op) or is_host_sigmoid(op))
    sources.update(op.output for op in ops if op.outputs[0] not in inner and parts_of_a_log_softmax(op, makers))
    sources.update(op.output for op in _returned_thresholds(graph, returned))
    pooling = {op.output for end, steps in trace.means.items() if end in masks for op in steps}
    pooled = {end for end, steps in trace.means.items() if end in masks and steps[0].kind == Kind.MUL}
    for op in ops:  # Its copies share its scale, and on some targets that of its terms.
        if only_copies(op) and pooling.issuperset(op.inputs):
            pooling.add(op.output)
        if only_copies(op) and pooled.issuperset(op.inputs) and op.output in masks:
            pooled.add(op.output)
    return Probabilities(ranges, masks, mixed, sources, pooling, pooled)


def _returned_thresholds(graph: Graph, returned: Collection[Value]) -> Iterator[Op]:
    """Such as `logits > 0`, where its truth values are the model's answer."""
    answers = set(returned)
    for op in reversed(graph.ops):
        if op.kind == Kind.HOST or op.output not in answers:
            continue
        if op.kind in (Kind.GT, Kind.GE) and op.inputs[0].dtype.is_float and any(map(is_scalar, op.inputs)):
            yield op
        elif traits(op).moves_data or not op.inputs[0].dtype.is_float:
            answers.update(op.inputs)


def _is_a_layer(op: Op) -> bool:
    return traits(op).is_product or (traits(op).has_weights and not is_plain_arithmetic(op))


def _feeding_a_layer(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for op in reversed(graph.ops):
        if not found.isdisjoint(op.outputs) or _is_a_layer(op):
            found.update(op.inputs)
    return found


def _decides(op: Op) -> bool:
    """Whether it may turn scores into the model's answer, as a threshold or a suppression does."""
    return op.kind == Kind.HOST or not op.output.dtype.is_float


def _leading_to(graph: Graph, ends: Sequence[Value]) -> list[Op]:
    """The operators that bounds may start at or pass, on their way to `ends`."""
    wanted = set(ends)
    found = []
    for op in reversed(graph.ops):
        if wanted.isdisjoint(op.outputs) or not op.outputs[0].dtype.is_float:
            continue
        if keeps_order(op) or is_real_function(op) or op.kind == Kind.DIV or adds_up_classes(op) or is_logarithm(op):
            wanted.update(op.inputs)
        found.append(op)
    return found[::-1]
