"""Choosing an integer type, a scale and a zero point for every float tensor.

Tensors that copies link form a group with one grid. It covers what the group's readers need, not what its producers
make: a convolution in front of a ReLU gets the ReLU's range, and saturating does the ReLU's work.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from tosac.ir.grids import Range, grid_for, range_of
from tosac.ir.primitives import Kind, grid_of, only_copies, traits
from tosac.ir.remedies import how_to_keep_in_float
from tosac.passes.groups import Groups
from tosac.quantize.evidence import Evidence, Grid
from tosac.quantize.logits import MOST_COARSENING, find_logits
from tosac.quantize.markers import grid_with_marker, markers_of
from tosac.quantize.masks import KNOWN_MASK_BELOW, holding_masks, may_hold_masks, with_room_for_mask
from tosac.quantize.observe import Statistics, wide_before_clamp
from tosac.quantize.ranges import METHODS, where_it_matters
from tosac.quantize.recurrent import fixed_grids
from tosac.quantize.rules import Precisions, QuantRules
from tosac_schemas.graph import DType, Graph, Op, Quant, Value

_NARROWING = 16
_UNLIKE = 3  # a tensor with readers of its own is not coarsened further than this to share a grid


class GridPlan:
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
        self.method, self.takes_int16 = METHODS[method], takes_int16
        self.ops = [op for op in graph.ops if op.kind != Kind.HOST]
        self.producers, self.readers, self.maskable = graph.producers(), graph.readers(), may_hold_masks(graph)
        self.masked = holding_masks(graph, self.maskable, self._looks_masked)
        pooling = [op for op in self.ops if op.output in evidence.probabilities.pooling]
        self.pooling = set(pooling) if all(map(takes_int16, pooling)) else set()  # These work in 16 bits.
        self.groups: Groups[Value] = Groups()
        self.fixed: dict[Value, Grid] = {}  # by group
        self.crowded: list[tuple[Op, float]] = []
        self.ranges: dict[tuple[Statistics | Value, DType], Range] = {}
        self.grids = self._plan()

    def _plan(self) -> dict[Value, Grid]:
        if not self.pooling:
            self._check_pooled_in_int8()
        for op in self.ops:
            self._group(op)
        for entering, leaving in self.evidence.tied:
            if self.groups.find(leaving) not in self.fixed and not leaving.is_constant:
                self.groups.join(leaving, entering)
        on_device = {self.groups.find(value) for op in self.ops for value in (*op.inputs, op.output)}
        grids = self._choose_grids(self._choose_widths())
        return {
            group: grid for group, grid in grids.items() if group in on_device or len(self.ops) == len(self.graph.ops)
        }

    def _check_pooled_in_int8(self) -> None:
        probabilities = self.evidence.probabilities
        for value in probabilities.pooled:
            if seen := self.evidence.statistics.get(value):
                how = how_to_keep_in_float(self.producers[value].origin)
                advice = f"Keep the pooling on the CPU, {how}, or calibrate with a sample in which a class is certain."
                probabilities.check_pooled(value, float(seen.peaks[1].max()), advice)

    # Which tensors share a grid.

    def _group(self, op: Op) -> None:
        width = self.width_of(op)
        if traits(op).on_grid:
            self.fixed[op.output] = grid_of(op)
        elif op.kind == Kind.RECURRENT:
            self._fix_states(op)
        elif op.kind == Kind.CAST and op.inputs[0].dtype is DType.UINT8 and op.output.dtype.is_float:
            self.fixed[op.output] = DType.INT8, Quant(1.0, -128)  # every byte, whichever ones calibration saw
        elif (op.kind, width) in self.rules.fixed_outputs and not op.origin.kernel:  # A file has that grid already.
            self.fixed[op.output] = width, self.rules.fixed_outputs[op.kind, width]
        elif op.output.dtype.is_float and self.rules.shares_grid(op):
            sources = [value for value in reals_of(op) if not value.is_constant]
            grids = {self.fixed.get(self.groups.find(value)) for value in sources}
            stays = len(grids) == 1 and (grid := grids.pop()) is not None and _stays_within(op, range_of(*grid[::-1]))
            # A bound or a filler would be rounded twice, to its operand's grid and then to the model's own.
            stays = stays and not (_has_values_of_its_own(op) and self._ends_on_a_grid(op.output))
            spans = [self._range(value, width).span for value in sources] if len(sources) > 1 else [0.0]
            if 0 < min(spans) < max(spans) / 16 and op.kind == Kind.CONCAT:
                self.crowded.append((op, max(spans) / min(spans)))
            for value, span in zip(sources, spans, strict=False):
                coarsened = self._is_too_fine_to_share(value, span, max(spans)) or self._narrows(op, width)
                if stays or (self.groups.find(value) not in self.fixed and not coarsened):
                    self.groups.join(op.output, value)

    def _fix_states(self, op: Op) -> None:
        grids = self.recurrent_grids(op)
        if op.attrs["result"] in grids:
            self.fixed[op.output] = grids[op.attrs["result"]]
        for number, state in enumerate(op.inputs[1:], 1):
            if state in self.graph.inputs:
                self.fixed.setdefault(self.groups.find(state), grids[number])

    def recurrent_grids(self, op: Op) -> dict[int, Grid]:
        leaving = dict(self.evidence.tied)
        seen = [self._range(x, DType.INT16) | self._range(leaving.get(x, x), DType.INT16) for x in op.inputs[1:]]
        return fixed_grids(op.attrs["layer"], self.width_of(op), seen)

    def _is_too_fine_to_share(self, value: Value, span: float, widest: float) -> bool:
        """Whether other readers would lose by it: its own, or those of the tensor that it is a copy or a part of."""
        if len(self.readers[value]) > 1:
            return span * _UNLIKE < widest
        copy = self.producers.get(value)
        if copy and traits(copy).moves_data and len(copy.inputs) == 1 and span * _NARROWING < widest:
            return self._is_too_fine_to_share(copy.inputs[0], span, widest)
        return False

    def _ends_on_a_grid(self, value: Value) -> bool:
        return all(
            op and (op.kind == Kind.REQUANTIZE or (only_copies(op) and self._ends_on_a_grid(op.output)))
            for op in self.readers[value]
        )

    def _narrows(self, op: Op, width: DType) -> bool:
        """Whether a clamp keeps so little of its operand's range that it needs a grid of its own."""
        if (shared := wide_before_clamp(op, self.producers, self.readers)) is None:
            return False
        whole = self._range(shared, width)
        return 0 < Range(*np.clip(whole, op.attrs["low"], op.attrs["high"])).span * _NARROWING < whole.span

    def width_of(self, op: Op) -> DType:
        return DType.INT16 if op in self.pooling else self.precisions.of(op).activations

    def _choose_widths(self) -> set[Value]:
        """The groups that an operator with 16-bit activations makes or reads."""
        wide = [op for op in self.ops if self.width_of(op) is DType.INT16]
        values = [value for op in wide for value in (*reals_of(op), op.output)]
        if not self.rules.one_width and self.evidence.returns_a_flat_softmax(self.graph):
            # Only 16 bits both hold its small probabilities and reach 1.
            makers = [op for op in self.ops if op.output in self.evidence.probabilities.ranges]
            values += [op.output for op in makers] if all(map(self.takes_int16, makers)) else []
        return set(map(self.groups.find, values)) - self._int8_port_groups

    @functools.cached_property
    def _int8_port_groups(self) -> set[Value]:
        return set(map(self.groups.find, self.evidence.int8_ports))

    # What each grid covers.

    def _range(self, value: Value, width: DType) -> Range:
        probabilities = self.evidence.probabilities
        if value not in probabilities.ranges or (value in probabilities.pooling and not self.pooling):
            return self._calibrated(value, width)
        bounds = probabilities.ranges[value]
        if value in probabilities.mixed:
            return bounds | self._calibrated(value, width)
        seen = self._seen(value)  # It may hold a filler, but needs no headroom.
        return bounds | METHODS["minmax"](seen, width) if seen else bounds

    def _calibrated(self, value: Value, width: DType) -> Range:
        key = self.evidence.statistics.get(value, value), width
        if key not in self.ranges:
            seen = self._seen(value)
            method = METHODS["minmax"] if value.is_constant or self._is_whole(value) else self.method
            self.ranges[key] = method(seen, width) if seen else self.evidence.bounds.get(value, Range(0, 0))
        return self.ranges[key]

    def _seen(self, value: Value) -> Statistics | None:
        if not value.is_constant:
            return self.evidence.statistics.get(value)
        seen = Statistics(value in self.maskable, mask_below=KNOWN_MASK_BELOW)
        seen.add(torch.from_numpy(value.data))
        return seen

    def _looks_masked(self, value: Value) -> bool:
        seen = self._seen(value)
        return seen is not None and (seen.is_masked or (value in self.graph.inputs and not seen.peaks.any()))

    def with_mask(self, value: Value, width: DType) -> Range:
        if value not in self.masked:
            return self._range(value, width)
        return with_room_for_mask(value, width, self.readers, self.masked, lambda each: self._range(each, width))

    def _is_whole(self, value: Value) -> bool:
        seen = self.evidence.statistics.get(value)
        if value in self.evidence.probabilities.ranges:  # Calibration may have seen only certainties.
            return False
        return seen is not None and seen.is_whole and bool(seen.peaks.any()) and value not in self.masked

    def _logit_ranges(self, width: DType) -> dict[Value, Range]:
        """What each logit must cover beyond its calibrated range, for a probability to reach 0 and 1."""
        logits = find_logits(self.graph, self.evidence.probabilities.sources, self.evidence.statistics, width)
        groups = set(map(self.groups.find, logits.ranges))
        shared: dict[Value, float] = {}  # by group, the span that its other readers need
        for value, readers in self.readers.items():
            group = self.groups.find(value)
            if group not in groups or value in self.evidence.probabilities.ranges:
                continue
            if any(op not in logits.readers and not self._copies_within(op, group) for op in readers):
                shared[group] = max(shared.get(group, 0.0), self._range(value, width).span)
        most = {group: span * MOST_COARSENING[width] for group, span in shared.items() if span}
        return {v: r for v, r in logits.ranges.items() if r.span <= most.get(self.groups.find(v), math.inf)}

    def _copies_within(self, reader: Op | None, group: Value) -> bool:
        return reader is not None and only_copies(reader) and self.groups.find(reader.output) is group

    def _choose_grids(self, wide: set[Value]) -> dict[Value, Grid]:
        needs: defaultdict[Value, list[Range]] = defaultdict(list)
        asked: defaultdict[Value, set[Grid]] = defaultdict(set)
        symmetric, fractional, markers = set[Value](), set[Value](), dict[Value, float]()
        logit_ranges = functools.cache(self._logit_ranges)
        for value in reversed([*self.graph.inputs, *self.producers]):
            readers = self.readers[value]
            if not value.dtype.is_float:
                continue
            group = self.groups.find(value)
            width = DType.INT16 if group in wide else DType.INT8
            for op in dict.fromkeys(readers):
                if op and op.kind == Kind.REQUANTIZE:
                    asked[group].add(grid_of(op))
                elif not self._copies_within(op, group):
                    covered = self.with_mask(value, width)
                    covered |= logit_ranges(width).get(value, covered)
                    later = needs.get(self.groups.find(op.outputs[0]), ()) if op else ()
                    if op and not self._is_whole(value):
                        covered = where_it_matters(op, covered, max((r.span for r in later), default=math.inf), width)
                    needs[group].append(covered)
                    fractional.update(() if self._is_whole(value) else (group,))
                markers.update((group, marker) for marker in (markers_of(op) if op else ()))
                if op and op.kind in self.rules.symmetric_inputs:
                    symmetric.add(group)
        for op in self.ops:  # calibration sees only a few rows of an embedding
            if op.kind == Kind.GATHER and op.inputs[0].is_constant and self.evidence.statistics and reals_of(op):
                needs[self.groups.find(op.output)].append(self._range(op.inputs[0], DType.INT8))
        units = {self.groups.find(value) for value in self.evidence.units}
        widths = {group: DType.INT16 if group in wide else DType.INT8 for group in units}
        grids = {group: (width, Quant(2.0 ** (1 - width.bits))) for group, width in widths.items()}
        grids |= {self.groups.find(value): grid for value, grid in self.evidence.pinned.items()} | self.fixed
        for group in (needs.keys() | asked.keys()) - grids.keys():
            if len(asked[group]) == 1 and not any(need.span for need in needs[group]):
                grids[group] = asked[group].pop()
                continue
            ranges = needs[group] + [range_of(quant, dtype) for dtype, quant in asked[group]]
            width = DType.INT16 if group in wide or any(d is DType.INT16 for d, _ in asked[group]) else DType.INT8
            covered = Range(min(each.low for each in ranges), max(each.high for each in ranges))
            is_whole = group not in fractional and not asked[group]
            if group in markers and not is_whole:
                grids[group] = width, grid_with_marker(covered, markers[group], width, group in symmetric)
            else:
                grids[group] = width, grid_for(covered, width, group in symmetric, is_whole)
        return grids

    def grid(self, value: Value) -> Grid | None:
        if value.is_constant and value.dtype.is_float:
            width = self.precisions.default.activations
            return width, grid_for(self.with_mask(value, width), width)
        return self.grids.get(self.groups.find(value)) if value.dtype.is_float else None

    def is_an_int8_port(self, value: Value) -> bool:
        """Or shares its grid with one."""
        return self.groups.find(value) in self._int8_port_groups


def reals_of(op: Op) -> list[Value]:
    return [value for value in op.inputs if value.dtype.is_float]


def _has_values_of_its_own(op: Op) -> bool:
    """Other than zero, which every grid holds."""
    numbers = (op.attrs.get(name, 0.0) for name in ("value", "low", "high"))
    return any(each and math.isfinite(each) for each in numbers) or any(v.is_constant for v in reals_of(op))


def _stays_within(op: Op, covered: Range) -> bool:
    """Whether an operator that shares its operands' grid makes only values that the grid holds."""
    added = [op.attrs.get("value", 0.0), max(op.attrs.get("low", 0.0), 0), min(op.attrs.get("high", 0.0), 0)]
    added += [end(value.data) for value in reals_of(op) if value.is_constant for end in (np.min, np.max)]
    return op.kind != Kind.SUM and all(covered.low <= each <= covered.high for each in added)
