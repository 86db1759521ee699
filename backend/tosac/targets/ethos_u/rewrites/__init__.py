"""Exact rewrites that make a quantized partition cheaper on an Ethos-U. Each is chosen by shapes and the target."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tosac.targets.ethos_u.rewrites.convolutions import tune_convolutions
from tosac.targets.ethos_u.rewrites.cost import Npu
from tosac.targets.ethos_u.rewrites.movement import avoid_copies, lift_to_rank_4, simplify_windows_and_views
from tosac_schemas.graph import Graph

if TYPE_CHECKING:
    from tosac.compiler.options import Options


def rewrite_for_ethos_u(graph: Graph, accelerator: str, options: Options) -> Graph:
    npu = Npu.named(accelerator, options)
    return avoid_copies(simplify_windows_and_views(tune_convolutions(lift_to_rank_4(graph), npu), npu))
