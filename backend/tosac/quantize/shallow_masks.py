"""Masks such as -1e4, which leave the scores their digits. Where one hides a whole row, the softmax ignores it.

    softmax(scores + mask)      becomes      softmax(scores + (mask - amax(mask)))

Quantized, every hidden score would saturate to one level, and the row would come out even. That is right only for
a mask as deep as -1e9, and calibration may be the first to show which kind a model uses.
"""

import functools
from collections.abc import Mapping

from tosac.ir.builder import Rebuilder
from tosac.ir.evaluate import is_scalar
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind, keeps_channels, traits
from tosac.passes.affine import SCORES_LOST_BELOW
from tosac.passes.legalize import SupportTrial, legalize
from tosac.quantize.comparisons import mask_fills
from tosac.quantize.masks import holding_masks, may_hold_masks
from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Graph, Op, Value


def without_shallow_rows(
    graph: Graph, statistics: Mapping[Value, Statistics], trial: SupportTrial
) -> tuple[Graph, Mapping[Value, Statistics]]:
    """The graph, and the statistics with those of its new tensors."""
    masks = _shallow_masks(graph, statistics)
    if not masks:
        return graph, statistics
    scores = _softmax_operands(graph)
    new = Rebuilder(graph)
    extended = dict(statistics)

    @functools.cache
    def raised(mask: Value) -> Expr:
        result = new[mask] - new[mask].reduce(Kind.AMAX, [-1])
        extended[result.value] = statistics[mask]
        return result

    for op in graph.ops:
        new.origin = op.origin
        if op.kind == Kind.ADD and op.output in scores and op.output not in masks:
            operands = (raised(value) if value in masks else new[value] for value in op.inputs)
            new.append(Op(op.kind, tuple(x.value for x in operands), op.outputs, op.attrs, op.origin))
        else:
            new.append(op)
    legal = legalize(new.graph(graph.inputs, graph.outputs), trial, in_floats=False)
    if legal.rejections:
        return graph, statistics
    return legal.graph, extended


def _shallow_masks(graph: Graph, statistics: Mapping[Value, Statistics]) -> set[Value]:
    """Those that hold nothing but zeros and their fill."""

    def seen_masked(value: Value) -> bool:
        return value in statistics and statistics[value].is_masked

    masked = holding_masks(graph, may_hold_masks(graph), seen_masked)
    fills = mask_fills(graph, masked, statistics)
    shallow = (value for value, fill in fills.items() if fill > SCORES_LOST_BELOW and value in statistics)
    return {value for value in shallow if value.rank and value.shape[-1] > 1 and not statistics[value].peaks.any()}


def _softmax_operands(graph: Graph) -> set[Value]:
    """The tensors whose rows may each be shifted, because only a softmax along them ever reads them."""
    readers = graph.readers()
    found: set[Value] = set()

    def ignores_a_shift(reader: Op | None, value: Value) -> bool:
        if reader is None or reader.kind == Kind.HOST:
            return False
        if traits(reader).takes_softmax:
            return value not in reader.inputs[1:]
        is_temperature = reader.kind == Kind.AFFINE and is_scalar(reader.inputs[1])
        return reader.output in found and (reader.kind == Kind.ADD or is_temperature or keeps_channels(reader))

    for op in reversed(graph.ops):
        if op.kind != Kind.HOST and all(ignores_a_shift(reader, op.output) for reader in readers[op.output]):
            found.add(op.output)
    return found
