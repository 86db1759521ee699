"""Writes by index, with constant and run-time indices."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from catalogue import ids, signed_ids
from judging import LITERT, MICRO, assert_right_and_whole, on_targets
from toolkit import FLOAT, U55, U85, operators

ROWS, PLACES = torch.tensor([4, 0, 4, 2]), torch.tensor([[0, 3], [2, 2], [1, 0]])
CHOSEN = torch.arange(30).view(6, 5) % 4 == 1


def distinct(high, count):
    return lambda: torch.randperm(high)[:count]


def at_constants(x, v):
    copied = x.index_copy(0, ROWS[1:], v[1:]), x.index_fill(1, ROWS, -2.0), x.slice_scatter(v[:3], 0, 1, 6, 2)
    summed = x.index_add(0, ROWS, v, alpha=-2), x.index_put((ROWS, ROWS - 3), v[:, 0], accumulate=True)
    return *copied, *summed, x.scatter_reduce(1, PLACES, v, "amax"), x.masked_scatter(CHOSEN, v)


def at_run_time(x, rows, places, v):
    summed = x.index_put((rows,), v, accumulate=True), x.scatter_add(1, places, v)
    return x.index_fill(0, rows, 1.5), x.scatter(1, places[:, :1], v), *summed, x.scatter_reduce(1, places, v, "amin")


def folds(x):
    return F.fold(x, (5, 6), (3, 2), padding=(1, 0), stride=(2, 1)), F.fold(x, (7, 6), (3, 2), dilation=(2, 1))


CASES = {
    "at_constants": ([FLOAT, U55, MICRO], at_constants, (6, 5), (4, 5)),
    "at_run_time": ([LITERT, U55, U85], at_run_time, (6, 5), signed_ids(6, 4), ids(5, 4, 3), (4, 5)),
    "the_last_write_stays": ([U85], lambda x, i, v: x.index_put((i,), v), (5, 3), ids(5, 9), (9, 3)),
    "folds": ([U55], folds, (1, 12, 15)),
}


@on_targets(CASES)
def test_right_and_whole(target, case):
    assert_right_and_whole(target, *case)


def test_many_rows_are_one_scatter():
    compiled = assert_right_and_whole(U85, lambda x, i, v: x.index_copy(0, i, v), (300, 8), distinct(300, 40), (40, 8))
    assert operators(compiled)["SCATTER"] == 1


class Decoder(nn.Module):
    """One step of attention with two heads, over a cache that indexing writes."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(12, 36)
        self.register_buffer("cache", torch.zeros(2, 2, 6, 6))

    def forward(self, x, position):
        projected = self.project(x).view(3, 2, 1, 6)
        self.cache[:, :, position] = projected[1:]
        return F.scaled_dot_product_attention(projected[0], *self.cache, (torch.arange(6) <= position)[None])


@pytest.mark.parametrize("target", [U55, U85])
def test_a_cache_is_state_on_the_npu(target):
    positions = iter(torch.arange(6)[:, None])
    compiled = assert_right_and_whole(target, Decoder(), (1, 12), lambda: next(positions), count=6)
    assert [port.state for port in compiled.report.partitions[0].outputs] == [None, "cache"]
