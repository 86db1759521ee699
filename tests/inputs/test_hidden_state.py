"""State is carried or refused by name wherever a module keeps it, and the module is left as it was."""

import copy
import dataclasses
import itertools
import queue
import threading
from collections import deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tosac
from toolkit import FLOAT, draw

FRAMES = [x for (x,) in draw((1, 4), count=12)]
Pair = namedtuple("Pair", "old new")


@dataclasses.dataclass(slots=True)
class Slotted:
    last: torch.Tensor


class Keeping(nn.Module):
    def __init__(self, step, kept):
        super().__init__()
        self.step = step
        self.kept = kept

    def forward(self, x):
        return self.step(self, x)


def zeros():
    return torch.zeros(1, 4)


def in_a_dict(self, x):
    last = self.kept["inner"]["last"]
    self.kept["inner"]["last"] = x
    return x + last * self.kept["gain"]


def rotated(self, x):
    self.kept.append(x)
    return x + self.kept.pop(0)


def pushed(self, x):
    oldest = self.kept[0]
    self.kept.append(x)
    return x + oldest


def in_a_tuple(self, x):
    old, new = self.kept
    self.kept = Pair(new, x)
    return x - old


def in_an_object(self, x):
    self.kept.last = self.kept.last * 0.5 + x
    return self.kept.last


def in_place_in_a_list(self, x):
    self.kept[0].add_(x)
    return self.kept[1] * 2


def rolled(self, x):
    self.kept = torch.cat([self.kept[1:], x])
    return x + self.kept[0]


def data_assigned(self, x):
    old = self.kept.data
    self.kept.data = self.kept * 0.5 + x
    return self.kept + old


def data_written(self, x):
    self.kept.data.mul_(0.5).add_(x)
    return self.kept * 2


def written(self, x):
    return self.kept.add_(x) * 2


CARRIED = {
    "dict": (in_a_dict, lambda: {"inner": {"last": zeros()}, "gain": torch.full((4,), 2.0)}),
    "rotated_list": (rotated, lambda: [zeros()] * 8),
    "deque": (pushed, lambda: deque([zeros(), zeros(), zeros()], maxlen=3)),
    "tuple": (in_a_tuple, lambda: Pair(zeros(), zeros())),
    "object": (in_an_object, lambda: SimpleNamespace(last=zeros(), lock=threading.Lock())),
    "slots": (in_an_object, lambda: Slotted(zeros())),
    "one_tensor_twice": (in_place_in_a_list, lambda: [zeros()] * 2),
    "long_tensor": (rolled, lambda: torch.zeros(10, 4)),
    "attribute_data": (data_assigned, zeros),
    "buffer_data": (data_assigned, lambda: nn.Buffer(zeros())),
    "buffer_data_in_place": (data_written, lambda: nn.Buffer(zeros())),
    "parameter_data": (data_assigned, lambda: nn.Parameter(zeros())),
    "parameter_data_in_place": (data_written, lambda: nn.Parameter(zeros())),
    "parameter": (written, lambda: nn.Parameter(zeros())),
}


@torch.no_grad()
def assert_follows(model, twin):
    """`twin` has never been compiled."""
    names = list(model.state_dict())
    compiled = tosac.compile(model.eval(), zeros(), target=FLOAT)
    assert list(model.state_dict()) == names
    for x in FRAMES:
        expected = twin.eval()(x.clone())
        torch.testing.assert_close(compiled(x), expected)
        torch.testing.assert_close(model(x.clone()), expected)
    return compiled


@pytest.mark.parametrize("name", CARRIED)
def test_tensors_of_a_fixed_shape_are_carried(name):
    step, first = CARRIED[name]
    model, twin = (Keeping(step, first()) for _ in range(2))
    if list(CARRIED).index(name) % 2:
        model = nn.Sequential(model)
    assert_follows(model, twin)


@torch.no_grad()
def test_a_program_that_writes_to_a_parameter_keeps_that_state():
    model, twin = (Keeping(written, nn.Parameter(zeros())) for _ in range(2))
    compiled = tosac.compile(torch.export.export(model, (zeros(),)), target=FLOAT)
    assert not model.kept.any()
    for x in FRAMES:
        torch.testing.assert_close(compiled(x), twin(x))


def test_state_that_only_feeds_other_state_is_carried():
    def chained(self, x):
        values = [x, *(getattr(self, f"stage{index}") for index in range(7))]
        for index in range(7):
            setattr(self, f"stage{index}", values[index])
        return x + values[-1]

    model = Keeping(chained, None)
    vars(model).update(dict.fromkeys((f"stage{index}" for index in range(7)), zeros()))
    assert_follows(model, copy.deepcopy(model))


def test_a_model_that_checks_its_input_is_still_probed():
    def checking(self, x):
        assert torch.compiler.is_exporting() or not x.any()
        return in_an_array(self, x + 1)

    with pytest.raises(tosac.TosacError, match="plain attribute kept"):
        tosac.compile(Keeping(checking, np.zeros(1)).eval(), zeros(), target=FLOAT, check=False)


def test_a_closure_over_the_module_leaves_it_as_it_was():
    def make():
        model = Keeping(lambda _, x: written(model, x), zeros())
        return model

    assert_follows(make(), make())


def in_an_array(self, x):
    self.kept += 1
    return x * float(self.kept[0])


def in_a_growing_list(self, x):
    self.kept.append(x)
    return x + self.kept[-50] if len(self.kept) >= 50 else x


def at_one_count(self, x):
    self.kept["calls"] += 1
    return x * 0 if self.kept["calls"] == 77 else x


def at_a_computed_count(self, x):
    self.kept["calls"] += 1
    return x * 0 if self.kept["calls"] * 160 == self.kept["rate"] * self.kept["seconds"] else x


def at_the_end_of_a_period(self, x):
    self.kept["calls"] += 1
    return x * 0 if self.kept["calls"] % (self.kept["rate"] * self.kept["seconds"]) == 0 else x


def through_a_view(self, x):
    self.kept[0].add_(x)
    return x + self.kept[1]


def in_the_class(self, x):
    type(self).total = type(self).total + x
    return type(self).total


HISTORY = [zeros(), zeros()]


def in_a_global(self, x):
    HISTORY.append(x)
    return x + HISTORY.pop(0)


def in_a_closure():
    total = zeros()

    def summing(self, x):
        nonlocal total
        total = total + x
        return total

    return summing


def in_a_default(self, x, total=zeros()):  # noqa: B008
    return total.add_(x) * 2


REFUSED = {
    "attribute 0.kept,": lambda: Keeping(in_an_array, np.zeros(1)),
    "plain attribute 0.kept": lambda: Keeping(in_a_growing_list, []),
    "0.kept, which": lambda: Keeping(at_one_count, {"calls": 0}),
    "in the plain attribute 0.kept": lambda: Keeping(through_a_view, [base := zeros(), base[0]]),
    "class attribute Shared.total": lambda: type("Shared", (Keeping,), {"total": zeros()})(in_the_class, None),
    "global HISTORY": lambda: Keeping(in_a_global, None),
    "closure variable total of summing": lambda: Keeping(in_a_closure(), None),
    "default argument of in_a_default": lambda: Keeping(in_a_default, None),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_state_is_refused_by_name(name):
    model = nn.Sequential(REFUSED[name]()).eval()
    with pytest.raises(tosac.TosacError, match=name):
        tosac.compile(model, zeros(), target=FLOAT, check=False)
    first = model(FRAMES[0])
    assert torch.equal(first, FRAMES[0]) or torch.equal(first, FRAMES[0] * 2)


@pytest.mark.parametrize("step", [at_a_computed_count, at_the_end_of_a_period])
def test_a_counter_that_waits_for_a_computed_count_is_refused(step):
    model = Keeping(step, {"calls": 0, "rate": 16000, "seconds": 3}).eval()
    with pytest.raises(tosac.TosacError, match="kept, which"):
        tosac.compile(model, zeros(), target=FLOAT, check=False)
    assert type(model.kept["calls"]) is int


def waiting_for(is_due):
    def step(self, x):
        self.kept["calls"] += 1
        return x * 0 if is_due(self.kept["calls"], self.kept["rate"], self.kept["seconds"]) else x

    return Keeping(step, {"calls": 0, "rate": 16000, "seconds": 60}).eval()


DUE = {
    "/": lambda calls, rate, seconds: calls / rate > seconds,
    "/ ==": lambda calls, rate, seconds: calls * 160 / rate == seconds,
    "//": lambda calls, rate, seconds: calls // rate == seconds,
    "// >": lambda calls, rate, seconds: calls // rate > seconds,
    "// %": lambda calls, rate, seconds: calls // rate % seconds == seconds - 1,
    "<": lambda calls, rate, seconds: not calls < rate * seconds,
    "<=": lambda calls, rate, seconds: not calls <= rate * seconds,
    "left": lambda calls, rate, seconds: rate * seconds - calls < 0,
    "float": lambda calls, rate, seconds: calls * (1 / rate) >= seconds,
}


@pytest.mark.parametrize("name", DUE)
def test_a_counter_is_followed_through_arithmetic(name):
    with pytest.raises(tosac.TosacError, match="kept, which"):
        tosac.compile(waiting_for(DUE[name]), zeros(), target=FLOAT, check=False)


def test_a_count_that_is_never_reached_makes_no_state():
    model = waiting_for(lambda calls, rate, _: calls / rate <= 0)
    assert torch.equal(tosac.compile(model, zeros(), target=FLOAT, check=False)(FRAMES[0]), FRAMES[0])


def in_a_queue(self, x):
    self.kept.put(x)
    return x + self.kept.get() if self.kept.qsize() > 2 else x


@pytest.mark.parametrize(
    "make",
    [lambda: Keeping(in_a_queue, queue.Queue()), lambda: Keeping(lambda m, x: x * next(m.kept), itertools.count())],
)
def test_state_that_no_search_finds_is_refused(make):
    with pytest.raises(tosac.TosacError, match="same calls are repeated"):
        tosac.compile(make().eval(), zeros(), target=FLOAT, check=False)


def test_an_export_that_loses_a_write_is_refused():
    def losing(self, x):
        if not torch.compiler.is_exporting():
            self.kept[0] = self.kept[0] + x
        return x + self.kept[0]

    with pytest.raises(tosac.TosacError, match="writes to kept in a way that export cannot follow"):
        tosac.compile(Keeping(losing, [zeros()]).eval(), zeros(), target=FLOAT, check=False)


RECORDS = {}


def recording(self, x):
    RECORDS["input"] = x
    self.kept["log"].append(x)
    self.kept["calls"] += 1
    self.kept["last"] = x
    return nn.functional.dropout(x, 0.5, self.training) * self.kept["gain"]


def caching(self, x):
    return x + self.kept.setdefault(x.shape, torch.arange(4.0))


def masking(self, x):
    self.kept.data *= torch.ones(4, 4).tril()
    return x @ self.kept


def constraining(self, x):
    self.kept.data = self.kept.data / self.kept.data.norm()
    return x @ self.kept


def in_scratch(self, x):
    return self.kept[0].copy_(x) * 2


HARMLESS = {
    recording: lambda: {"log": [], "calls": 0, "last": zeros(), "gain": torch.arange(4.0)},
    caching: dict,
    masking: lambda: nn.Parameter(torch.arange(16.0).reshape(4, 4)),
    constraining: lambda: nn.Parameter(torch.arange(16.0).reshape(4, 4)),
    in_scratch: lambda: [zeros()],
}


@pytest.mark.parametrize("step", HARMLESS)
def test_a_write_that_no_later_call_sees_is_no_state(step):
    compiled = assert_follows(Keeping(step, HARMLESS[step]()), Keeping(step, HARMLESS[step]()))
    (partition,) = compiled.report.partitions
    assert len(partition.inputs) == 1


class TwoSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = {"ids": torch.ones(1, 4, dtype=torch.int32)}
        self.total = nn.Parameter(zeros())

    def put(self, x, ids):
        self.memory["ids"] = ids
        self.total.data = self.total + x
        return x * 2

    def get(self, x):
        return x + self.total * self.memory["ids"]


@torch.no_grad()
def test_methods_share_hidden_state():
    model = TwoSteps().eval()
    ids = torch.ones(1, 4, dtype=torch.int32)
    methods = {"put": (model.put, (zeros(), ids)), "get": (model.get, zeros())}
    compiled = tosac.compile_methods(methods, target=FLOAT)
    assert not list(model.buffers()) and not model.total.any()
    for count, x in enumerate(FRAMES[:3]):
        torch.testing.assert_close(compiled["put"](x, ids * count), model.put(x, ids * count))
        torch.testing.assert_close(compiled["get"](x), model.get(x))
