"""The float graph's passes, in order."""

import functools
from collections.abc import Callable

from tosac.passes import affine
from tosac.passes.chains import merge_chains
from tosac.passes.floats import round_in_float
from tosac.passes.hidden_rows import compare_masks_alone, find_hidden_rows
from tosac.passes.magnitudes import find_magnitudes
from tosac.passes.norms import center_variances, find_gains, find_norms
from tosac.passes.peepholes import (
    apply_peepholes,
    drop_idle_taps,
    merge_attention,
    share_duplicates,
    wide_pools_as_layers,
)
from tosac.passes.phases import angles_by_polynomial, skip_angles
from tosac.passes.running import Pass, run_passes
from tosac.passes.slices import hoist_slices
from tosac.passes.softmaxes import find_sigmoids, find_softmaxes
from tosac_schemas.graph import Graph, Op


def simplify(
    graph: Graph, quantized: bool, worth_a_table: Callable[[Graph], bool], takes: Callable[[Op], bool]
) -> Graph:
    """`takes` tells whether the targets have an operator."""

    def in_integers(each: Pass) -> Pass | None:
        return each if quantized else None

    passes = (
        in_integers(wide_pools_as_layers),  # first, so that the rest see the layers
        in_integers(drop_idle_taps),
        skip_angles if quantized else angles_by_polynomial,
        None if quantized else round_in_float,
        share_duplicates,  # before any pass that counts a tensor's readers
        in_integers(center_variances),
        in_integers(share_duplicates),  # the deviations that it adds
        apply_peepholes,
        in_integers(find_hidden_rows),
        in_integers(compare_masks_alone),
        in_integers(find_norms),  # while their arithmetic is as the model wrote it
        in_integers(functools.partial(find_magnitudes, takes=takes)),  # those that are not part of a norm
        in_integers(find_gains),
        in_integers(functools.partial(find_softmaxes, takes=takes)),
        in_integers(find_sigmoids),
        affine.merge_affines,
        affine.fold_into_producers,  # before a chain can swallow a batch norm
        in_integers(functools.partial(merge_chains, worth_merging=worth_a_table)),
        affine.fold_into_readers,  # only what no table has taken for nothing
        in_integers(merge_attention),
        hoist_slices,  # once layers are whole, since it cuts them
        in_integers(affine.affines_as_layers),  # last, for those that found no neighbour
    )
    return run_passes(graph, *filter(None, passes))
