"""Exact rewrites that make a quantized partition cheaper on an Ethos-U. Each is chosen by shapes and the target."""

import functools

from tosac.passes.running import run_passes
from tosac.targets.ethos_u.rewrites.cliffs import avoid_cliffs
from tosac.targets.ethos_u.rewrites.convolutions import tune_convolutions
from tosac.targets.ethos_u.rewrites.cost import Npu
from tosac.targets.ethos_u.rewrites.movement import avoid_copies, lift_to_rank_4, tune_windows_and_views
from tosac_schemas.graph import Graph


def rewrite_for_ethos_u(graph: Graph, npu: Npu) -> Graph:
    return run_passes(
        graph,
        lift_to_rank_4,  # first, because it turns linear layers into convolutions
        functools.partial(tune_convolutions, npu=npu),
        functools.partial(tune_windows_and_views, npu=npu),
        functools.partial(avoid_cliffs, npu=npu),  # after the convolutions, which add pads
        avoid_copies,  # last, because the others make concatenations
    )
