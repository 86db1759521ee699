"""Giving every float tensor its integer type, as `grid_plan.py` has chosen it.

Where two grids must differ, a `requantize` goes between them. The layers' weights are rounded afterwards, in
`weights.py`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tosac.ir.builder import Builder
from tosac.ir.grids import grid_for, quantize_constant, range_of, scale_of, zero_point_for
from tosac.ir.primitives import Kind, traits
from tosac.quantize.evidence import Evidence, Grid
from tosac.quantize.grid_plan import GridPlan, reals_of
from tosac.quantize.narrow_tables import (
    LargeTable,
    NarrowTable,
    is_like_an_embedding,
    narrow_lookup,
    table_of,
)
from tosac.quantize.recurrent import width_of
from tosac.quantize.rules import Precisions, QuantRules
from tosac.quantize.weights import tame_bias
from tosac.quantize.zeros import passing_zeros_out
from tosac_schemas.graph import Array, DType, Graph, Op, Quant, TensorType, Value

_LONG_TAIL = 0.03  # losing more than this of the probability is worth a second matrix product


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    values: Mapping[Value, Value]  # for each tensor of the float graph, its counterpart
    crowded: Sequence[tuple[Op, float]]  # joins whose operands differ widely in range, and by what factor
    input_means: Mapping[Value, Array] = field(default_factory=dict)  # by channel, for each layer's result
    keeping_zeros: Collection[Value] = ()  # the results of layers in which a bias of zero must stay zero


class Quantizer:
    def __init__(
        self,
        graph: Graph,
        evidence: Evidence,
        rules: QuantRules,
        precisions: Precisions,
        method: str,
        takes_int16: Callable[[Op], bool],
    ) -> None:
        self.graph, self.evidence, self.rules, self.precisions = graph, evidence, rules, precisions
        self.takes_int16 = takes_int16
        self.plan = GridPlan(graph, evidence, rules, precisions, method, takes_int16)
        self.readers = self.plan.readers
        self.builder = Builder()
        self.values: dict[Value, Value] = {}
        self.input_means: dict[Value, Array] = {}
        self.passing_zeros_out = passing_zeros_out(graph)
        self.keeping_zeros: set[Value] = set()
        self.converted: dict[tuple[Value, Grid], Value] = {}
        self.tables: dict[Value, Value] = {}  # as a lookup reads them, for a product that is tied to it

    def run(self) -> Quantized:
        inputs = [self._renewed(value, self.plan.grid(value)) for value in self.graph.inputs]
        for op in self.graph.ops:
            self.builder.origin = op.origin
            self._rebuild(op)
        tied = {leaving: self.plan.grid(entering) for entering, leaving in self.evidence.tied}
        outputs = [self._on_grid(value, tied.get(value) or self.plan.grid(value)) for value in self.graph.outputs]
        graph = self.builder.graph(inputs, outputs)
        return Quantized(graph, self.values, self.plan.crowded, self.input_means, self.keeping_zeros)

    def _renewed(self, value: Value, grid: Grid | None) -> Value:
        self.values[value] = Value(TensorType(value.shape, *grid), value.name) if grid else value
        return self.values[value]

    def _on_grid(self, value: Value, grid: Grid | None) -> Value:
        if grid and value.is_constant:
            return quantize_constant(value, *grid)
        return self._convert(self.values.get(value, value), grid)

    def _convert(self, x: Value, grid: Grid | None) -> Value:
        if grid is None or (x.dtype, x.type.quant) == grid:
            return x
        if (x, grid) not in self.converted:
            self.converted[x, grid] = Value(TensorType(x.shape, *grid))
            attrs = {"quant": grid[1], "storage": grid[0]}
            self.builder.append(Op(Kind.REQUANTIZE, (x,), (self.converted[x, grid],), attrs, self.builder.origin))
        return self.converted[x, grid]

    def _rebuild(self, op: Op) -> None:
        if table := self._narrow_table(op):
            self._look_up_in_int8(op, table)
            return
        if op.kind == Kind.HOST:
            outputs = tuple(self._renewed(value, self.plan.grid(value)) for value in op.outputs)
            self.builder.append(replace(op, inputs=tuple(self.values[v] for v in op.inputs), outputs=outputs))
            return
        grid = self.plan.grid(op.output)
        if op.kind == Kind.REQUANTIZE or (op.kind == Kind.CAST and self.rules.shares_grid(op)):
            self.values[op.output] = self._on_grid(op.inputs[0], grid)
            return
        made: Grid | None
        if grid and op.kind == Kind.RECURRENT:
            inputs, made = self._recurrent_operands(op, grid)
        elif grid and self.rules.shares_grid(op):
            made = grid
            inputs = [self._on_grid(v, made if v.dtype.is_float else None) for v in op.inputs]
            self.tables |= {op.inputs[0]: inputs[0]} if op.kind == Kind.GATHER and op.inputs[0].is_constant else {}
        else:
            inputs, width = self._operands(op)
            made = grid and (_in_width(grid, width) if self.rules.one_width and op.kind != Kind.DEQUANTIZE else grid)
            if (op.kind, width) in self.rules.fixed_outputs:
                made = width, self.rules.fixed_outputs[op.kind, width]
            if op.origin.kernel and op.kind == Kind.SOFTMAX and grid and grid[0] is DType.INT16 and grid[1].zero_point:
                made = grid  # The kernel goes from int8 to it.
        seen = self.evidence.statistics.get(op.inputs[0])
        if op.kind == Kind.ATTEND and seen and seen.tail > _LONG_TAIL:
            op = replace(op, attrs={"long_tail": True})
        result = Value(TensorType(op.output.shape, *made) if made else op.output.type, op.output.name)
        self.builder.append(replace(op, inputs=tuple(inputs), outputs=(result,)))
        self.values[op.output] = self._convert(result, grid)
        if traits(op).has_weights and seen and seen.mean is not None:
            self.input_means[result] = seen.mean
            if op.output in self.passing_zeros_out:
                self.keeping_zeros.add(result)

    def _recurrent_operands(self, op: Op, wanted: Grid) -> tuple[list[Value], Grid]:
        """And its result's grid."""
        width, grids = width_of(op.attrs["layer"], self.plan.width_of(op)), self.plan.recurrent_grids(op)
        own = self.plan.grid(op.inputs[0])
        assert own
        inputs = [self._on_grid(op.inputs[0], _in_width(own, width))]
        inputs += [self._on_grid(state, grids[number]) for number, state in enumerate(op.inputs[1:], 1)]
        return inputs, grids.get(op.attrs["result"]) or _in_width(wanted, width)

    def _narrow_table(self, op: Op) -> NarrowTable | None:
        """For a lookup whose rows are widened for its 16-bit readers, in place of its whole table."""
        if not self.evidence.statistics or (reals := table_of(op)) is None or not self._is_wide(op.output):
            return None
        if not self.precisions.wide_tables.isdisjoint(op.origin.nodes) or op.origin.node in self.precisions.in_float:
            return None
        large = self.evidence.large_tables.setdefault(op, LargeTable(reals))
        if op.output in self.plan.masked or large.must_stay_exact:
            return None  # These must stay exact.
        lookups, others = self._readers_of_table(op)
        if not all(map(self._multiplies_a_table_in_int8, others)):
            return None  # The table would be stored twice.
        if op.kind == Kind.HOST and any(each is None or each.kind == Kind.HOST for each in self.readers[op.output]):
            return None  # The CPU needs the rows themselves, and so the table in float.

        if not is_like_an_embedding(reals):
            return large.plain if self.plan.width_of(op) is DType.INT8 else None
        if others or not all(self._is_wide(each.output) for each in lookups) or not self._takes_factors(op.output):
            table = large.plain
        else:
            table = large.with_factors
        if others or self.plan.width_of(op) is DType.INT8 or table.tells_rows_apart():
            return table
        return None

    def _is_wide(self, value: Value) -> bool:
        grid = self.plan.grid(value)
        return grid is not None and grid[0] is DType.INT16

    def _readers_of_table(self, lookup: Op) -> tuple[list[Op], list[Op | None]]:
        """Those that look it up, and the others."""
        if lookup.kind == Kind.HOST:
            return [lookup], []
        readers = self.readers[lookup.inputs[0]]
        lookups = [each for each in readers if each and each.kind == Kind.GATHER]
        return lookups, [each for each in readers if each not in lookups]

    def _multiplies_a_table_in_int8(self, op: Op | None) -> bool:
        """Such a product narrows a 16-bit operand, since widening the other would double an embedding's table."""
        if op is None or op.kind != Kind.MATMUL or self.plan.width_of(op) is not DType.INT8:
            return False
        readers = self.readers[op.inputs[0]]
        return any(each and each.kind == Kind.GATHER and table_of(each) is not None for each in readers)

    def _takes_factors(self, rows: Value) -> bool:
        factors = Value(rows.type.with_shape((*rows.shape[:-1], 1)))
        return self.takes_int16(Op(Kind.MUL, (rows, factors), (Value(rows.type),)))

    def _look_up_in_int8(self, op: Op, table: NarrowTable) -> None:
        grid = self.plan.grid(op.output)
        assert grid
        lookup = replace(op, inputs=tuple(self.values.get(value, value) for value in op.inputs))
        ops = list(narrow_lookup(lookup, table, TensorType(op.output.shape, *grid)))
        for each in ops:
            self.builder.append(each)
        self.values[op.output] = ops[-1].output
        if op.kind == Kind.GATHER and table.row_factors is None:
            self.tables[op.inputs[0]] = ops[0].inputs[0]

    def _operands(self, op: Op) -> tuple[list[Value], DType]:
        """An operator works in 16 bits if it was asked to, or if an operand has them and the target agrees."""
        width = self.plan.width_of(op)
        has_a_wide_operand = any(self.values[v].dtype is DType.INT16 for v in reals_of(op) if not v.is_constant)
        if has_a_wide_operand and not self._multiplies_a_table_in_int8(op) and self.takes_int16(op):
            width = DType.INT16
        if traits(op).has_weights and not self.rules.one_width and self.plan.is_an_int8_port(op.inputs[0]):
            width = DType.INT8  # Its result can still have 16 bits, and the port needs no conversion.
        symmetric, keeps_scalars = op.kind in self.rules.symmetric_inputs, self.rules.keeps_scalars(op)

        def operand(value: Value) -> Value:
            if not value.dtype.is_float or (value.is_constant and keeps_scalars):
                return self.values.get(value, value)
            if value in self.tables and self.tables[value].dtype is width and not symmetric:
                return self.tables[value]
            if value.is_constant:
                stated = None if symmetric else _as_in_its_file(op, value, width)
                return stated or quantize_constant(
                    value, width, grid_for(self.plan.with_mask(value, width), width, symmetric)
                )
            x = self.values[value]
            assert x.type.quant
            return self._convert(x, _in_width((x.dtype, x.type.quant), width, symmetric))

        if not traits(op).has_weights:
            return [operand(value) for value in op.inputs], width
        x, result = operand(op.inputs[0]), self.plan.grid(op.output)
        bias = tame_bias(op, x.type, TensorType((), *result)) if result else op.inputs[2]
        return [x, op.inputs[1], bias], width


def _as_in_its_file(op: Op, constant: Value, width: DType) -> Value | None:
    """On the scale that a TFLite kernel has it on."""
    if not (op.origin.kernel and (scale := op.origin.kernel.constant_scale)):
        return None
    zero = zero_point_for(np.rint(constant.data / scale), width)
    return None if zero is None else quantize_constant(constant, width, Quant(scale, zero))


def _in_width(grid: Grid, width: DType, symmetric: bool = False) -> Grid:
    dtype, quant = grid
    if dtype is DType.INT8 and width is DType.INT16:
        return width, Quant(scale_of(TensorType((), *grid)) / 128)  # exact
    if dtype is width and not (symmetric and quant.zero_point):
        return grid
    return width, grid_for(range_of(quant, dtype), width, symmetric)
