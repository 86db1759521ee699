"""Tiles, and the other passes that cut cost, on tiny float graphs."""

import functools
import random

import numpy as np
import pytest

from graphs import after, conv, graph_of, numbers
from tosac.ir.builder import Builder
from tosac.ir.dilation import undilated
from tosac.ir.expr import Expr, concat
from tosac.ir.layer import Layer
from tosac.ir.primitives import Kind
from tosac.ir.regions import by_regions
from tosac.passes.peepholes import drop_idle_taps
from tosac.passes.tiles import Stage, with_tiles
from tosac_schemas.graph import DType, Quant, constant


def tiled(graph, axis, tiles, start=0, stop=None):
    return after(functools.partial(with_tiles, stages=[Stage(start, stop or len(graph.ops), axis, tiles)]), graph)


def depthwise(x, **geometry):
    return Layer(numbers(x.shape[3], 3, 3, 1), numbers(x.shape[3]), groups=x.shape[3], **geometry).apply(x)


def test_each_tile_runs_through_the_stage_before_the_next():
    graph = graph_of(lambda x: conv(conv(x, taps=3, pad=(1, 1, 1, 1)), taps=3, stride=(2, 2)), (1, 9, 12, 3))
    assert tiled(graph, -2, 2) == "slice conv conv slice conv conv concat"


def test_a_bottleneck_is_cut_by_channels_with_no_overlap():
    graph = graph_of(lambda x: depthwise(conv(x, 32), stride=(2, 2)), (1, 7, 7, 3))
    assert tiled(graph, -1, 2) == "conv conv conv conv concat"


@pytest.mark.parametrize(("axis", "slices"), [(-3, 3), (-2, 1)])
def test_attention_is_cut_by_heads_or_by_queries(axis, slices):
    graph = graph_of(
        lambda q, k, v: q.op(Kind.MATMUL, k).op(Kind.SOFTMAX).op(Kind.MATMUL, v), (2, 6, 4), (2, 4, 5), (2, 5, 3)
    )
    assert tiled(graph, axis, 2).count("slice") == 2 * slices


def test_a_quantized_constant_is_moved_but_never_computed_with():
    x = Expr(Builder(), constant(np.arange(6).reshape(2, 3), DType.INT8, Quant(0.5, 3)))
    assert x.slice((1, 0), (1, 3)).data.tolist() == [[3, 4, 5]]
    assert not x.op(Kind.MUL, x, like=x.type).is_constant
    assert not x.op(Kind.PAD, pads=((0, 0), (1, 1)), value=0.0).is_constant


def test_a_stage_that_cannot_be_cut_stays():
    graph = graph_of(lambda x: conv(x).op(Kind.SOFTMAX), (1, 2, 3, 3))
    assert tiled(graph, -1, 2) == tiled(graph, -2, 4) == "conv softmax"


@pytest.mark.parametrize("seed", range(60))
def test_random_stages_compute_the_same(seed):
    rng = random.Random(seed)

    def network(x):
        results = []
        for _ in range(4):
            pad, stride = tuple(rng.choices((0, 1, 1), k=4)), tuple(rng.choices((1, 1, 2), k=2))
            y = conv(x, x.shape[3], 3, pad=(2, 2, 2, 2), dilation=(2, 2)).clamp(0)
            x = rng.choice([y + x, concat([y, x], 3), y.reshape(*y.shape[:2], -1, 2) if y.shape[3] == 4 else y])
            pools = (x.op(kind, kernel=(2, 3), stride=stride, pad=pad) for kind in (Kind.MAX_POOL, Kind.AVG_POOL))
            x = rng.choice([depthwise(x, pad=pad, stride=stride), *pools]) if min(x.shape[1:3]) > 4 else x
            results += [y] * (rng.random() < 0.2)
        return [x, *results]

    graph = graph_of(network, (1, 17, 22, 4))
    start = rng.randrange(len(graph.ops) - 1)
    tiled(graph, rng.choice((-1, -2, -2, -3)), rng.choice((2, 3)), start, rng.randrange(start + 1, len(graph.ops) + 1))


@pytest.mark.parametrize("seed", range(40))
def test_a_dilated_layer_computes_the_same_without_its_dilation(seed):
    rng = random.Random(seed)
    groups, kernel, gaps = rng.choice((1, 4)), rng.choices((1, 2, 3), k=2), tuple(rng.choices(range(1, 8), k=2))
    geometry = tuple(rng.choices((1, 1, 2), k=2)), tuple(rng.choices(range(10), k=4)), gaps, groups
    layer, shape = Layer(numbers(4, *kernel, 4 // groups), numbers(4), *geometry), (rng.choice((1, 2)), 15, 17, 4)
    after(lambda _: graph_of(lambda x: undilated(Layer.apply, layer, x), shape), graph_of(layer.apply, shape))


@pytest.mark.parametrize("seed", range(40))
def test_a_layer_computes_the_same_by_regions(seed):
    rng = random.Random(seed)
    groups, kernel, gaps = rng.choice((1, 4)), rng.choices((2, 3), k=2), tuple(rng.choices(range(1, 8), k=2))
    pad = tuple(rng.randint(0, gap) for gap in gaps for _ in range(2))
    geometry = tuple(rng.choices((1, 2, 3), k=2)), pad, gaps, groups
    layer, shape = Layer(numbers(4, *kernel, 4 // groups), numbers(4), *geometry), (rng.choice((1, 2)), 15, 17, 4)
    after(lambda _: graph_of(lambda x: by_regions(Layer.apply, layer, x), shape), graph_of(layer.apply, shape))


@pytest.mark.parametrize(("pad", "taps"), [((6, 6, 6, 6), (1, 1)), ((6, 6, 12, 0), (1, 1)), ((7, 4, 9, 9), (1, 3))])
def test_taps_that_read_only_padding_are_dropped(pad, taps):
    graph = graph_of(lambda x: conv(x, taps=3, pad=pad, dilation=(6, 6)), (1, 5, 4, 3))
    after(drop_idle_taps, graph)
    assert drop_idle_taps(graph).ops[-1].inputs[1].shape[1:3] == taps
