"""Branches and loops, as one fixed graph."""

import re

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

import tosac
from catalogue import ids
from judging import MICRO, assert_right_and_whole, on_targets, shipped
from toolkit import FLOAT, U55, U85, Net, draw, settled


def by_turns():
    """Rows whose first value is far from zero, on each side in turn."""
    signs = iter([1, -1] * 8)
    return lambda: torch.cat([torch.full((1, 1), 2.0 * next(signs)), torch.randn(1, 15)], 1)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 8)), nn.Linear(4, 8)

    def forward(self, x):
        return torch.cond(x[0, 0] > 0, lambda x: self.large(x).tanh(), lambda x: self.small(x[:, :4]), (x,))


def guarded_logarithm(x):
    """The branch that is not taken gives NaN."""
    return torch.cond(x.min() > 0, lambda x: x.log(), lambda x: x * 2, (x[:, :1].repeat(1, 3),))


def counted(layer, x):
    return torch.while_loop(lambda i, y: i < 7, lambda i, y: (i + 2, layer(y) + x * i), (torch.tensor(1), x.relu()))[1]


def scanned(layer, xs):
    return scan(lambda h, x: (layer(h).tanh() + x, h * x), torch.ones(4), xs, reverse=True)


CASES = {
    "while_loop": ([U55], Net(counted, nn.Linear(4, 4)), (2, 4)),
    "scan": ([MICRO], Net(scanned, nn.Linear(4, 4)), (3, 4)),
    "map": ([U85], lambda xs, y: map_rows(lambda x, y: x.softmax(0) * y, xs, y), (3, 4), (4,)),
}


@on_targets(CASES)
def test_loops_of_a_known_length_are_unrolled(target, case):
    assert_right_and_whole(target, *case)


def test_the_report_gives_the_cost_of_each_branch():
    compiled = assert_right_and_whole(U55, Gated(), by_turns())
    note = r"torch.cond at \S*test_control_flow.py:\d+ .* ([\d,]+) cycles for the true one and ([\d,]+) for the false"
    if_true, if_false = (int(each.replace(",", "")) for each in re.search(note, str(compiled.report)).groups())
    assert 0 < 4 * if_false < if_true < compiled.report.cycles


@pytest.mark.parametrize("target", [FLOAT, U85])
def test_the_branch_not_taken_does_not_spoil_the_result(target):
    assert_right_and_whole(target, guarded_logarithm, by_turns())


class GuardedLookup(nn.Module):
    def forward(self, x, i):
        return torch.cond(i.max() < 4, lambda x, i: x[i], lambda x, i: x[:2] * 2, (x, i))


class UntilSmall(nn.Module):
    def forward(self, x, _):
        return torch.while_loop(lambda x: x.abs().sum() > 1, lambda x: (x / 2,), (x,))


@pytest.mark.parametrize(
    ("model", "reason"), [(GuardedLookup(), "index that is out of range"), (UntilSmall(), "depends on the data")]
)
def test_refusals_name_the_line_and_the_cause(model, reason):
    with pytest.raises(tosac.TosacError, match=rf"test_control_flow.py:\d+ .*{reason}"):
        shipped(settled(model), draw((4,), ids(4, 2)), FLOAT)
