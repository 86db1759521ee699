"""Deciding whether an embedding and its output layer keep one table, and saying what became of them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tosac.compiler.analysis import Analysis
from tosac.compiler.options import Options
from tosac.compiler.placement import Numbers, Placer
from tosac.ir.model import Model, in_order
from tosac.ir.primitives import Kind
from tosac.ir.randomness import random_state_kept
from tosac.passes.tied_tables import TiedLayer, tied_layers
from tosac.quantize.fidelity import worst_db
from tosac.quantize.simulation import simulate
from tosac.runtime.report import kib
from tosac_schemas.graph import DType, Graph

_MOST_LOSS_DB = 2.0
_AMPLE_DB = 30.0


def sharing_tables(placer: Placer, model: Model, options: Options) -> Placer | None:
    """A placer that makes products of the tied layers, if there are any and that is worth trying."""
    if placer.numbers is not Numbers.CALIBRATED or model.weight_scales:
        return None
    nodes = frozenset(each.layer.origin.node for each in tied_layers(model) if not _why_not(each, placer, options))
    return replace(placer, as_products=nodes) if nodes else None


def is_as_good(shared: Analysis, apart: Analysis) -> bool:
    """A table has one scale where a layer has one for each row, and takes no part in equalization."""
    return shared.host_ops == apart.host_ops and _reached(shared) >= min(_reached(apart) - _MOST_LOSS_DB, _AMPLE_DB)


def _reached(analysis: Analysis) -> float:
    graph = analysis.quantize().graph
    with random_state_kept():  # a host operator may draw numbers
        results = in_order(lambda xs: simulate(graph, xs), analysis.model.states, analysis.samples)
        return worst_db(analysis.float_results(analysis.samples), results)


def _why_not(tied: TiedLayer, placer: Placer, options: Options) -> str:
    if lacking := [target.name for target in placer.targets if not target.multiplies_tables]:
        return f"{lacking[0]} cannot use a layer's weights as a table"
    if options.has_a_goal:
        return "the search for precisions treats them apart"
    widths = {placer.precisions.of(op).activations for op in tied}
    if len(widths) > 1:
        return "their precisions differ"
    if options.optimize == "cycles":
        return 'optimize="cycles" keeps a layer, which is faster than a product with a wide table'
    is_wide = widths != {DType.INT8} and options.optimize != "flash"
    return 'a table of 16 bits is slower to multiply, so only optimize="flash" shares it' * is_wide


def notes_on_tied_tables(analysis: Analysis, graph: Graph) -> Iterator[str]:
    """`graph` is the quantized one."""
    if analysis.placer.numbers is Numbers.FLOAT:
        return
    tables = [op.inputs[0] for op in graph.ops if op.kind == Kind.GATHER and op.inputs[0].is_constant]
    for tied in tied_layers(analysis.model):
        lookup, layer = tied
        names = " and ".join(op.origin.module or op.origin.node for op in (lookup, layer))
        own = [op for op in graph.ops if layer.origin.node in op.origin.nodes]
        copies = [value for op in own for value in op.inputs if value.is_constant and value.rank > 1]
        if copies and any(np.array_equal(copies[0].data, table.data) for table in tables):
            yield f'{names} are tied, and keep one table. With optimize="cycles" they keep two, which may be faster.'
        elif copies:
            size = math.ceil(layer.inputs[1].type.size * copies[0].dtype.bits / 8)
            reason = _why_not(tied, analysis.placer, analysis.options) or "one table would lose precision"
            yield f"{names} are tied, but {reason}. The second copy costs {kib(size)} of flash, before compression."
