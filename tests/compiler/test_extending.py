"""What a user or a contributor can change from outside: rules, tags and targets."""

import subprocess
import sys

import pytest
import torch

import tosac
from toolkit import FLOAT, build, decibels, draw, operators, settled
from tosac.frontend.importing.registry import DECOMPOSITIONS

aten = torch.ops.aten


@pytest.fixture
def register(monkeypatch):
    """Whatever it registers is gone after the test."""
    monkeypatch.setattr(DECOMPOSITIONS, "_entries", dict(DECOMPOSITIONS))
    return tosac.register_decomposition


def test_a_users_decomposition_replaces_a_built_in_rule_once(register):
    model, samples = settled(torch.tanh), draw((3, 4))
    assert "TANH" in operators(build(model, samples, FLOAT))
    register(aten.tanh.default)(lambda x: 2 * torch.sigmoid(2 * x) - 1)
    compiled = build(model, samples, FLOAT)
    assert "SIGMOID" in operators(compiled) and "TANH" not in operators(compiled)
    assert decibels(model, compiled, samples) > 100
    with pytest.raises(ValueError, match="already registered"):
        register(aten.tanh)(torch.tanh)


def test_the_built_in_rule_serves_inside_its_replacement(register):
    register(aten.exp.default)(lambda x: torch.exp(x.clamp(max=20)))
    assert operators(build(settled(torch.exp), draw((3, 4)), FLOAT)) == {"CLAMP": 1, "EXP": 1}


def retagging(**changes):
    """A partitioner that gives these nodes another tag, or none."""

    class Retagging(tosac.Partitioner):
        def partition(self, program):
            result = super().partition(program)
            for node in result.tagged_exported_program.graph.nodes:
                if node.name in changes:
                    node.meta["delegation_tag"] = changes[node.name]
            return result

    return Retagging(FLOAT)


def lowered_with(partitioner, function=lambda x: x.exp().tanh().sigmoid()):
    model, samples = settled(function), draw((3, 4))
    compiled = tosac.to_backend(torch.export.export(model, samples[0]), partitioner)
    assert decibels(model, compiled, samples) > 100
    return [list(partition.operators) for partition in compiled.report.partitions], compiled.report.host_ops


def test_a_node_that_a_subclass_untags_stays_on_the_host():
    partitions, (host_op,) = lowered_with(retagging(tanh=None))
    assert partitions == [["EXP"], ["SIGMOID"]]
    assert (host_op.node, host_op.reason) == ("tanh", "the partitioner did not tag it")


def test_each_tag_is_a_partition():
    assert lowered_with(retagging()) == ([["EXP", "SIGMOID", "TANH"]], ())
    assert lowered_with(retagging(sigmoid="own")) == ([["EXP", "TANH"], ["SIGMOID"]], ())


def test_tags_that_form_a_cycle_are_refused():
    with pytest.raises(tosac.TosacError, match="comes back"):
        lowered_with(retagging(tanh="own"))


def test_a_tag_on_what_the_target_lacks_is_answered():
    with pytest.warns(tosac.TosacWarning, match="atan is tagged, but stays on the CPU"):
        lowered_with(retagging(atan="tag0"), lambda x: x.exp().atan())


TOY_TARGET = """
import sys
import torch
import tosac
from tosac.targets.tosa import TosaTarget
from tosac_schemas.errors import require


class Toy(TosaTarget, names={"toy": "An NPU without tables"}):
    specification = "TOSA-1.0+INT"

    def limits(self, op):
        require(op.kind != "TABLE", "the toy has no tables")


model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).eval(), torch.ones(2, 4)
tosac.compile(model, x, target="toy", calibration=[x, -x]).save(sys.argv[1])
loaded = tosac.load(sys.argv[1])
print(loaded.report, loaded.verify([x], model=model), sep="\\n")
"""


def test_a_target_is_one_subclass_in_one_file(tmp_path):
    (tmp_path / "toy.py").write_text(TOY_TARGET)
    run = subprocess.run([sys.executable, "toy.py", "bundle"], cwd=tmp_path, capture_output=True, text=True)
    for expected in ("toy: 1 partition, 1 CPU operator", "the toy has no tables", "Passed"):
        assert expected in run.stdout, run.stderr
