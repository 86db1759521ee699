"""Masks such as -1e4, which leave the scores their digits. Where one hides a whole row, the softmax ignores it.

    softmax(scores + mask)      becomes      softmax(scores + (mask - amax(mask)))

Quantized, every hidden score would saturate to one level, and the row would come out even. That is right only for
a mask as deep as -1e9, and calibration may be the first to show which kind a model uses.
"""

import functools
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from tosac.ir.builder import Rebuilder
from tosac.ir.evaluate import is_scalar
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind, keeps_channels, traits
from tosac.ir.remedies import how_to_keep_in_float
from tosac.passes.affine import MASK_BELOW, SCORES_LOST_BELOW
from tosac.passes.hidden_rows import tests_for_a_mask
from tosac.passes.legalize import SupportTrial, legalize
from tosac.quantize.comparisons import mask_fills
from tosac.quantize.masks import KNOWN_MASK_BELOW, holding_masks, may_hold_masks
from tosac.quantize.observe import Statistics
from tosac.quantize.summed_masks import with_masks_joined
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, Graph, Op, Value


def without_shallow_rows(
    graph: Graph, statistics: Mapping[Value, Statistics], trial: SupportTrial
) -> tuple[Graph, Mapping[Value, Statistics]]:
    """The graph, and the statistics with those of its new tensors."""
    joined, statistics = with_masks_joined(graph, statistics, _plain_masks(graph, statistics), softmax_operands(graph))
    if joined is not graph:
        legal = legalize(joined, trial, in_floats=False)
        if legal.rejections:
            origin = next(op.origin for op in joined.ops if op.origin.node in legal.rejections)
            raise TosacError(
                "A softmax has several masks, and one is as shallow as -1e4. The target cannot tell a key that is "
                "hidden twice from one that is hidden once, so a row that is hidden entirely would differ from "
                "the original model's. Join the masks as booleans and apply them once, or keep the attention on the "
                f"CPU, {how_to_keep_in_float(origin)}."
            )
        graph = legal.graph
    raised, extended = _with_rows_raised(graph, statistics)
    if raised is graph:
        return graph, statistics
    legal = legalize(raised, trial, in_floats=False)
    if legal.rejections:
        return graph, statistics
    return legal.graph, extended


def _with_rows_raised(graph: Graph, statistics: Mapping[Value, Statistics]) -> tuple[Graph, Mapping[Value, Statistics]]:
    scores = softmax_operands(graph)
    fills = _plain_masks(graph, statistics)
    masks = {value for value, fill in fills.items() if fill > SCORES_LOST_BELOW and value.rank and value.shape[-1] > 1}
    terms = (value for op in graph.ops if op.kind == Kind.ADD and op.output in scores for value in op.inputs)
    masks.update(value for value in terms if value.is_constant and _shallow_peaks(value).any())
    if not masks:
        return graph, statistics
    new = Rebuilder(graph)
    extended = dict(statistics)

    @functools.cache
    def raised(mask: Value) -> Expr:
        if mask.is_constant:
            return new[mask].constant(mask.data - _shallow_peaks(mask))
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
    return new.graph(graph.inputs, graph.outputs), extended


def _shallow_peaks(mask: Value) -> Array:
    """Of the rows that a constant hides entirely without losing their scores, and zero for the others."""
    peaks = mask.data.max(-1, keepdims=True)
    return np.where((peaks > SCORES_LOST_BELOW) & (peaks < KNOWN_MASK_BELOW), peaks, 0)


def _plain_masks(graph: Graph, statistics: Mapping[Value, Statistics]) -> dict[Value, float]:
    """The fill of each mask that holds nothing else but zeros."""

    def seen_masked(value: Value) -> bool:
        return value in statistics and statistics[value].is_masked

    masked = holding_masks(graph, may_hold_masks(graph), seen_masked)
    fills = mask_fills(graph, masked, statistics)
    return {value: fill for value, fill in fills.items() if value in statistics and not statistics[value].peaks.any()}


def softmax_operands(graph: Graph) -> set[Value]:
    """The tensors whose rows may each be shifted, because only a softmax along them, or a test for -inf, reads them."""
    readers = graph.readers()
    found: set[Value] = set()

    def ignores_a_shift(reader: Op | None, value: Value) -> bool:
        if reader is None or reader.kind == Kind.HOST:
            return False
        if traits(reader).takes_softmax:
            return value not in reader.inputs[1:]
        if reader.kind == Kind.AMAX and tuple(reader.attrs["axes"]) == (value.rank - 1,):
            return all(map(_tests_for_a_mask, readers[reader.output]))
        if reader.kind == Kind.CLAMP and reader.attrs["low"] < SCORES_LOST_BELOW and reader.attrs["high"] == np.inf:
            return reader.output in found
        is_temperature = reader.kind == Kind.AFFINE and is_scalar(reader.inputs[1])
        return reader.output in found and (reader.kind == Kind.ADD or is_temperature or keeps_channels(reader))

    for op in reversed(graph.ops):
        if op.kind != Kind.HOST and all(ignores_a_shift(reader, op.output) for reader in readers[op.output]):
            found.add(op.output)
    for value in graph.inputs:
        if readers[value] and all(ignores_a_shift(reader, value) for reader in readers[value]):
            found.add(value)
    return found


def uneven_hidden_rows(scores: Tensor) -> Tensor:
    """The peak of each row that is hidden entirely, but not evenly. Quantized, its keys would all be equal."""
    rows = scores.reshape(-1, *scores.shape[-1:])
    peaks = rows.amax(-1)
    has_visible_keys = peaks.max() > KNOWN_MASK_BELOW  # If not, these are log-likelihoods, and no mask.
    return peaks[(peaks < MASK_BELOW) & (peaks > rows.amin(-1)) & has_visible_keys]


def check_mask_input(name: str, mask: Tensor, place: str) -> None:
    if len(uneven_hidden_rows(mask)):
        raise TosacError(
            f"In {place}, the mask {name} hides a whole row with unequal values, as a sum of two masks or "
            "of a mask and a bias does. Integers keep only whether a key is hidden, so that row would differ from "
            "the original model's. Hide all keys with one value, and add any bias in the model."
        )


def _tests_for_a_mask(op: Op | None) -> bool:
    if op and op.kind == Kind.MAP:
        body = op.attrs["body"]
        return all(map(_tests_for_a_mask, body.readers()[body.inputs[0]]))
    return op is not None and tests_for_a_mask(op)
