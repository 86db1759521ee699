"""What is known of a float graph's tensors when their scales are chosen."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tosac.ir.grids import Range
from tosac.ir.primitives import Kind
from tosac.quantize.narrow_tables import (
    LargeTable,
)
from tosac.quantize.observe import Statistics
from tosac.quantize.probabilities import Probabilities
from tosac_schemas.graph import DType, Graph, Op, Quant, Value

Grid = tuple[DType, Quant]
_FLAT_DB = 25.0  # A softmax that int8 would leave less of is spread too thinly for it.


@dataclass(frozen=True)
class Evidence:
    """All that the scales are chosen from."""

    statistics: Mapping[Value, Statistics] = field(default_factory=dict)
    bounds: Mapping[Value, Range] = field(default_factory=dict)  # where there are no statistics
    tied: Sequence[tuple[Value, Value]] = ()  # a state's input and output
    units: Collection[Value] = ()  # ports that span -1 to 1, whatever was seen
    int8_ports: Collection[Value] = ()  # whatever the layers beside them have
    pinned: Mapping[Value, Grid] = field(default_factory=dict)  # where several methods must agree
    probabilities: Probabilities = field(default_factory=Probabilities)
    large_tables: dict[Op, LargeTable] = field(default_factory=dict)  # by lookup, filled as they are needed

    def returns_a_flat_softmax(self, graph: Graph) -> bool:
        """One that no class stands out of, as a heat map or the weights of attention."""
        softmaxes = (op for op in graph.ops if op.kind == Kind.SOFTMAX and op.output in self.probabilities.sources)
        seen = (self.statistics.get(op.inputs[0]) for op in softmaxes)
        return any(each and each.softmax_in_int8.db < _FLAT_DB for each in seen)
