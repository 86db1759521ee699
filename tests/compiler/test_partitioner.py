import inspect
import warnings

import pytest
import torch
from torch import nn

import tosac
from random_models import RandomNet
from toolkit import FLOAT, INTEGER, U55, U85, Net, build, decibels, draw, settled


class SortsInTheMiddle(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        x = self.first(x).relu()
        x = x.sort(-1).values
        return self.second(x)


def tags(program):
    return {node.name: node.meta.get("delegation_tag") for node in program.graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize("target", [FLOAT, U55])
def test_an_unsupported_operator_splits_the_model_and_is_located(target):
    model, samples = settled(SortsInTheMiddle()), draw((1, 3, 8, 8))
    compiled = build(model, samples, target, npu_compiler=True)
    assert len(compiled.report.partitions) == 2
    assert decibels(model, compiled, samples) > (100 if target == FLOAT else 28)
    lines, first = inspect.getsourcelines(SortsInTheMiddle)
    line = first + next(index for index, text in enumerate(lines) if ".sort(" in text)
    (cause,) = compiled.report.host_ops
    assert (cause.op, cause.source) == ("aten.sort.default", f"test_partitioner.py:{line}")
    assert cause.source in str(compiled.report)
    assert "register_decomposition" in cause.advice


def test_tags_and_to_backend():
    model, samples = settled(SortsInTheMiddle()), draw((1, 3, 8, 8))
    program = torch.export.export(model, samples[0])
    result = tosac.Partitioner(FLOAT).partition(program)
    assert result.tagged_exported_program is program
    assert {name: tag for name, tag in tags(program).items() if tag} == {
        "conv2d": "tag0",
        "relu": "tag0",
        "conv2d_1": "tag1",
    }
    assert decibels(model, tosac.to_backend(program, tosac.Partitioner(FLOAT)), samples) > 100


def test_a_broken_limit_is_reported_with_its_values_and_module():
    model = settled(nn.Sequential(nn.Linear(4, 4), Net(lambda x: x @ x.t())))
    (cause,) = build(model, draw((3, 4)), U55, activations="int16").report.host_ops
    assert cause.module == "1"
    assert "int8 matrices, not int16" in cause.reason


def test_knock_on_effects_are_not_reported_as_causes():
    model = settled(lambda x: x.tanh()[x[:, 0] > 0].exp().sum(0) * 2)
    samples = draw((5, 3))
    compiled = build(model, samples, FLOAT)
    assert [op.op for op in compiled.report.host_ops] == ["aten.index.Tensor"]
    assert decibels(model, compiled, samples) > 100


def test_a_partition_that_only_moves_data_is_dropped():
    model, samples = settled(lambda x: x.sort(1).values.t()[1:].sort(0).values.tanh()), draw((4, 5))
    compiled = build(model, samples, FLOAT)
    assert [partition.operators for partition in compiled.report.partitions] == [{"TANH": 1}]
    assert decibels(model, compiled, samples) > 100


def test_nothing_delegated_warns_and_still_runs():
    (x,) = draw((4, 5))[0]
    with pytest.warns(tosac.TosacWarning, match="Nothing was delegated"):
        compiled = tosac.compile(Net(lambda x: x.sort().values).eval(), x, target=FLOAT)
    assert torch.equal(compiled(x), x.sort().values)


def test_fallback_can_be_forbidden():
    with pytest.raises(tosac.TosacError, match=r"aten\.sort"):
        build(settled(SortsInTheMiddle()), draw((1, 3, 8, 8)), FLOAT, fallback="error")


@pytest.mark.parametrize("seed", range(25))
def test_partitions_are_convex_and_what_is_tagged_compiles(seed):
    model = RandomNet(seed, 14, on_host=0.2)
    samples = draw(model.shape, count=2)
    program = torch.export.export(model, samples[0])
    result = tosac.Partitioner(FLOAT).partition(program)
    left: dict = {}  # for each node, the partitions that some path to it has left
    for node in program.graph.nodes:
        tag = node.meta.get("delegation_tag")
        left[node] = {
            t
            for s in node.all_input_nodes
            for t in (*left[s], s.meta.get("delegation_tag"))
            if t in left[s] or t != tag
        }
        assert tag is None or tag not in left[node]
    assert {op.op.split(".")[1] for op in result.host_ops} <= {"sort"}
    with warnings.catch_warnings(action="ignore", category=tosac.TosacWarning):
        lowered = tosac.to_backend(program, tosac.Partitioner(FLOAT))
    assert lowered.report.host_ops == result.host_ops
    assert decibels(model, lowered, samples) > 90


@pytest.mark.parametrize("seed", range(100, 140))
def test_random_networks_in_integers(seed):
    model, target = RandomNet(seed, on_host=0.05), (INTEGER, U55, U85, U55)[seed % 4]
    samples = draw(model.shape)
    compiled = build(model, samples, target, npu_compiler=True, layout="pytorch" if seed % 3 == 0 else "npu")
    assert {op.op.split(".")[1] for op in compiled.report.host_ops} <= {"sort"}
    assert decibels(model, compiled, samples) > 18
