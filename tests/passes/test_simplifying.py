"""Each pass on the float graph: where it applies, and a near miss where it must not."""

import functools

import pytest

from graphs import after, conv, graph_of, kinds, numbers
from tosac.ir.expr import concat
from tosac.ir.primitives import Kind
from tosac.passes import affine, peepholes
from tosac.passes.chains import merge_chains
from tosac.passes.constants import share_weights
from tosac.passes.norms import find_norms
from tosac.passes.simplify import simplify
from tosac.passes.slices import hoist_slices

IMAGE, ROWS = (1, 6, 6, 4), (1, 4, 4)
all_chains = functools.partial(merge_chains, worth_merging=lambda _: True)
no_chains = functools.partial(merge_chains, worth_merging=lambda _: False)


def by_channel(x, shift=1.0):
    terms = numbers(x.shape[-1], seed=1), shift * numbers(x.shape[-1], seed=2)
    return x.op(Kind.AFFINE, *(x.constant(term).with_rank(x.rank) for term in terms))


def also_returned(first, second):
    return lambda x: [y := first(x), second(y)]


def rms_norm(x, root=Kind.RSQRT):
    return x * ((x * x).reduce(Kind.MEAN, [-1]) + 1e-5).op(root)


def pool(x, taps):
    return x.op(Kind.AVG_POOL, kernel=(taps, taps), stride=(1, 1), pad=(0, 0, 0, 0))


def padded_conv(x):
    return conv(x, taps=3, pad=(1, 1, 1, 1))


def halves(x):
    return [part.op(Kind.TANH) for part in x.split(3, 2)]


# The pass, the graph, its input, and the operators afterwards.
CASES = {
    "arithmetic_merges": (affine.merge_affines, lambda x: (-(x * 2 + 1) - 3) / 4, ROWS, "affine"),
    "arithmetic_cancels": (affine.merge_affines, lambda x: (x * 2 * 0.5).op(Kind.EXP), ROWS, "exp"),
    "a_mask_stays_apart": (affine.merge_affines, lambda x: (x + -1e9) * 2, ROWS, "add affine"),
    "batch_norm_folds": (affine.fold_into_producers, lambda x: by_channel(conv(x)), IMAGE, "conv"),
    "not_if_read_twice": (affine.fold_into_producers, also_returned(conv, by_channel), IMAGE, "conv affine"),
    "input_scaling_folds": (affine.fold_into_readers, lambda x: conv(by_channel(x)), IMAGE, "conv"),
    "a_gain_passes_padding": (affine.fold_into_readers, lambda x: padded_conv(by_channel(x, 0)), IMAGE, "conv"),
    "a_shift_does_not": (affine.fold_into_readers, lambda x: padded_conv(by_channel(x)), IMAGE, "affine conv"),
    "lone_affine": (affine.affines_as_layers, by_channel, IMAGE, "conv"),
    "chain": (all_chains, lambda x: x * (x * 1.7).op(Kind.SIGMOID), ROWS, "map"),
    "chain_not_worth_it": (no_chains, lambda x: x * x.op(Kind.SIGMOID), ROWS, "sigmoid mul"),
    "chain_ends_at_a_reduction": (all_chains, lambda x: x.op(Kind.EXP).reduce(Kind.SUM, [1]) * 2, ROWS, "exp sum mul"),
    "norm": (find_norms, rms_norm, ROWS, "normalize"),
    "centred_norm": (find_norms, lambda x: rms_norm(x - x.reduce(Kind.MEAN, [-1])), ROWS, "normalize"),
    "no_norm": (find_norms, lambda x: rms_norm(x, Kind.RECIPROCAL), ROWS, "mul mean add reciprocal mul"),
    "duplicates": (peepholes.share_duplicates, lambda x: (x + 1) * (x + 1), ROWS, "add mul"),
    "no_duplicates": (peepholes.share_duplicates, lambda x: (x + 1) * (x + 2), ROWS, "add add mul"),
    "pad_in_conv": (peepholes.apply_peepholes, lambda x: conv(x.pad({1: (1, 2)}), taps=3), IMAGE, "conv"),
    "pad_with_ones": (peepholes.apply_peepholes, lambda x: conv(x.pad({1: (1, 2)}, 1), taps=3), IMAGE, "pad conv"),
    "slice_of_slice": (peepholes.apply_peepholes, lambda x: x.narrow(1, 1, 3).narrow(1, 1, 2), ROWS, "slice"),
    "slice_of_part": (peepholes.apply_peepholes, lambda x: concat([-x, x], 1).narrow(1, 5, 2), ROWS, "slice"),
    "slice_across": (peepholes.apply_peepholes, lambda x: concat([x, x], 1).narrow(1, 3, 2), ROWS, "concat slice"),
    "two_means": (peepholes.apply_peepholes, lambda x: x.reduce(Kind.MEAN, [1]).reduce(Kind.MEAN, [2]), IMAGE, "mean"),
    "broadcast": (peepholes.apply_peepholes, lambda x: x + x.narrow(1, 0, 1).tile((1, 4, 1)), ROWS, "slice add"),
    "log_of_softmax": (
        peepholes.apply_peepholes,
        lambda x: x.op(Kind.SOFTMAX).op(Kind.LOG),
        ROWS,
        "amax sub exp sum log sub",
    ),
    "wide_pool": (peepholes.wide_pools_as_layers, lambda x: pool(x, 5), IMAGE, "conv"),
    "narrow_pool": (peepholes.wide_pools_as_layers, lambda x: pool(x, 4), IMAGE, "avg_pool"),
    "attention": (peepholes.merge_attention, lambda x: x.op(Kind.SOFTMAX).op(Kind.MATMUL, x), ROWS, "attend"),
    "attention_with_its_map": (
        peepholes.merge_attention,
        lambda x: [shares := x.op(Kind.SOFTMAX), shares.op(Kind.MATMUL, x)],
        ROWS,
        "softmax matmul",
    ),
    "slice_moves_back": (hoist_slices, lambda x: x.op(Kind.SOFTMAX).narrow(1, 0, 1), ROWS, "slice softmax"),
    "not_within_a_row": (hoist_slices, lambda x: x.op(Kind.SOFTMAX).narrow(2, 0, 1), ROWS, "softmax slice"),
    "layer_is_cut": (hoist_slices, lambda x: halves(conv(x)), IMAGE, "conv conv tanh tanh"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_leaves_these_operators(name):
    run, function, shape, expected = CASES[name]
    assert after(run, graph_of(function, shape)) == expected


def test_a_batch_norm_folds_before_a_table_can_take_it():
    graph = graph_of(lambda x: (conv(x) * 3 + 1).op(Kind.TANH), IMAGE)
    assert after(lambda each: simplify(each, True, lambda _: True, lambda _: True), graph) == "conv tanh"


@pytest.mark.parametrize(("seed", "stored"), [(0, 1), (1, 2)])
def test_only_equal_weights_are_shared(seed, stored):
    graph = graph_of(lambda x: conv(conv(x), seed=seed), IMAGE)
    assert after(share_weights, graph) == kinds(graph)
    assert len({op.inputs[1] for op in share_weights(graph).ops}) == stored
