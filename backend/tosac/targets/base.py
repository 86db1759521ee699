"""What the pipeline asks of a target."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.ir.kinds import Kind
from tosac.ir.primitives import Role, traits
from tosac.quantize.rules import Precision, QuantRules
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import DType, Graph, Op, Quant, TensorType, Value

if TYPE_CHECKING:
    from tosac.compiler.options import Options


class Lowered(NamedTuple):
    graph: Graph
    values: Mapping[Value, Value]  # for each mid tensor, the one that holds it


@dataclass(frozen=True)
class Built:
    """One partition's files by kind, such as "tosa", and what else the manifest should say about it."""

    files: Mapping[str, bytes]
    details: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # for the user to read


class Target(abc.ABC):
    name: str
    computes_floats = False
    activation_types: tuple[DType, ...] = ()
    weight_types: tuple[DType, ...] = ()
    rules = QuantRules()
    has_command_stream = False
    has_tables = True  # a chain of element-wise functions costs no more than one of them

    @abc.abstractmethod
    def lower(self, graph: Graph) -> Lowered:
        """To the target's own operators. Raises `Unsupported`."""

    @abc.abstractmethod
    def build(self, graph: Graph, options: Options) -> Built:
        """Serializes a lowered graph and, if the options say so, runs the NPU's own compiler on it."""

    def check_options(self, options: Options) -> None:  # noqa: B027 (most targets have nothing to check)
        """Raises `TosacError` before any work is done."""

    def rewrite(self, graph: Graph, options: Options) -> Graph:
        """Exact rewrites of a quantized partition that make it cheaper on this target."""
        return graph

    def lower_on_trial(self, graph: Graph) -> Lowered:
        """As much of `lower` as can fail. It reads no weights."""
        return self.lower(graph)

    def wary_of(self, nodes: frozenset[str]) -> Target:
        """The same target, with its plainest lowering for FX nodes that the NPU's compiler got wrong."""
        return self

    def trial(self, op: Op, precision: Precision | None = None) -> Unsupported | None:
        """Why `op` cannot be lowered: as it is or, given a precision, once it is quantized."""
        op = op if precision is None else _as_if_quantized(op, precision, self.rules)
        try:
            self.lower_on_trial(
                Graph(tuple(dict.fromkeys(v for v in op.inputs if not v.is_constant)), (op,), op.outputs)
            )
        except Unsupported as reason:
            return reason
        return None


def _as_if_quantized(op: Op, precision: Precision, rules: QuantRules) -> Op:
    """With the types that quantization will give it, but arbitrary scales."""
    widths = (
        [op.attrs["storage"]]
        if op.kind == Kind.REQUANTIZE
        else [v.dtype for v in op.inputs if op.kind == Kind.DEQUANTIZE]
    )
    width = widths[0] if widths else precision.activations
    quant = op.attrs.get("quant") or Quant(2.0 ** (3 - width.bits))
    role = traits(op).role
    keeps_scalars = role is Role.COMPUTES and op.kind not in rules.same_scale and scalar_function(op)

    def retyped(value: Value, dtype: DType = width, quant: Quant = quant) -> Value:
        if not value.dtype.is_float or (value.is_constant and keeps_scalars):
            return value
        zeros = (lambda: np.zeros(value.shape, dtype.numpy)) if value.is_constant else None
        return Value(TensorType(value.shape, dtype, quant), value.name, zeros)

    same = {value: retyped(value) for value in op.inputs}
    inputs = [same[value] for value in op.inputs]
    if traits(op).has_weights:
        inputs[1:] = retyped(op.inputs[1], precision.weights, Quant(2.0**-7)), op.inputs[2]
    output = retyped(op.output, width, rules.fixed_outputs.get((op.kind, width), quant))
    return replace(op, inputs=tuple(inputs), outputs=(output,))
