"""Evening out the ranges of a tensor's channels."""

from collections.abc import Mapping

from tosac.quantize.observe import Statistics
from tosac_schemas.graph import Graph, Value


def equalize(graph: Graph, statistics: Mapping[Value, Statistics]) -> Graph:
    return graph
