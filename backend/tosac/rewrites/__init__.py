"""Exact rewrites that make a quantized partition cheaper on an Ethos-U."""

from tosac.targets.base import Target
from tosac_schemas.graph import Graph


def rewrite_for_ethos_u(graph: Graph, target: Target) -> Graph:
    return graph
