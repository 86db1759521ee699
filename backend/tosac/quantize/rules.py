"""What a target demands of a quantization, and what the user asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tosac_schemas.graph import DType, Op, Quant


@dataclass(frozen=True)
class QuantRules:
    """By kind of mid operator. The defaults demand nothing."""

    fixed_outputs: Mapping[tuple[str, DType], Quant] = field(default_factory=dict)
    same_scale: frozenset[str] = frozenset()  # beyond those whose role says so
    symmetric_inputs: frozenset[str] = frozenset()
    per_tensor_weights: frozenset[str] = frozenset()
    one_width: bool = False  # an operator's result must be as wide as its operands

    def __or__(self, other: QuantRules) -> QuantRules:
        return QuantRules(
            {**self.fixed_outputs, **other.fixed_outputs},
            self.same_scale | other.same_scale,
            self.symmetric_inputs | other.symmetric_inputs,
            self.per_tensor_weights | other.per_tensor_weights,
            self.one_width or other.one_width,
        )


@dataclass(frozen=True)
class Precision:
    activations: DType = DType.INT8
    weights: DType = DType.INT8


@dataclass(frozen=True)
class Precisions:
    default: Precision = Precision()
    by_node: Mapping[str, Precision] = field(default_factory=dict)

    def of(self, op: Op) -> Precision:
        return next((self.by_node[node] for node in op.origin.nodes if node in self.by_node), self.default)
