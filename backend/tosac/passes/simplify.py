"""The float graph's passes, in order."""

from collections.abc import Callable

from tosac.passes import affine
from tosac.passes.chains import merge_chains
from tosac.passes.norms import find_norms
from tosac.passes.peepholes import apply_peepholes, merge_attention, share_duplicates, wide_pools_as_layers
from tosac.passes.slices import hoist_slices
from tosac_schemas.graph import Graph


def simplify(graph: Graph, quantized: bool, worth_a_table: Callable[[Graph], bool]) -> Graph:
    graph = apply_peepholes(share_duplicates(wide_pools_as_layers(graph) if quantized else graph))
    graph = find_norms(graph) if quantized else graph
    graph = affine.fold_into_producers(affine.merge_affines(graph))
    if not quantized:
        return hoist_slices(affine.fold_into_readers(graph))
    graph = affine.fold_into_readers(merge_chains(graph, worth_a_table))
    return affine.affines_as_layers(hoist_slices(merge_attention(graph)))
