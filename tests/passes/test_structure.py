"""The passes that lay out, legalize and cut a graph, and the hook between all passes."""

from dataclasses import replace

import pytest
from torch import nn

from graphs import after, conv, graph_of, kinds
from toolkit import U55, build, draw, settled
from tosac.frontend.capture.models import export_model
from tosac.frontend.importing.importer import import_program
from tosac.ir.check import check
from tosac.ir.primitives import Kind
from tosac.passes.choices import RewriteCandidate, choose
from tosac.passes.inline import inline_nodes
from tosac.passes.layout import Ports, choose_layouts
from tosac.passes.legalize import legalize
from tosac.passes.partition import idle_nodes, split
from tosac.passes.running import run_passes
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import Graph, Op, Origin, Value


def in_nchw(x):
    return conv(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def two_layers(x):
    return in_nchw(in_nchw(x).op(Kind.TANH))


def refusing(*refused):
    return lambda op: Unsupported(f"no {op.kind}") if op.kind in refused else None


def with_hosted(graph, *hosted):
    """Each operator is a source node, named by its position."""
    ops = (
        replace(op, kind=Kind.HOST if op.kind in hosted else op.kind, origin=Origin((str(index),)))
        for index, op in enumerate(graph.ops)
    )
    return replace(graph, ops=tuple(ops))


def test_transposes_between_layers_cancel():
    graph = graph_of(two_layers, (1, 4, 6, 5))
    assert after(lambda each: choose_layouts(each, Ports.FIXED).graph, graph) == "view conv tanh conv view"


def test_free_ports_take_the_layers_order():
    graph, inputs, outputs = choose_layouts(graph_of(two_layers, (1, 4, 6, 5)), Ports.FREE)
    assert (kinds(graph), inputs, outputs) == ("conv tanh conv", ((0, 2, 3, 1),), ((0, 2, 3, 1),))


def test_a_rejected_operator_expands_as_far_as_it_must():
    graph = graph_of(lambda x: x.op(Kind.SOFTMAX), (2, 5))
    assert after(lambda each: legalize(each, refusing(Kind.SOFTMAX)).graph, graph) == "amax sub exp sum div"
    further = refusing(Kind.SOFTMAX, Kind.DIV)
    assert after(lambda each: legalize(each, further).graph, graph) == "amax sub exp sum reciprocal mul"


def test_a_failed_expansion_reports_the_operators_own_reason():
    graph = with_hosted(graph_of(lambda x: x.op(Kind.SOFTMAX), (2, 5)))
    result = legalize(graph, refusing(Kind.SOFTMAX, Kind.EXP))
    assert (kinds(result.graph), result.rejections["0"].reason) == ("softmax", "no softmax")


def test_a_branch_beside_a_host_operator_needs_no_third_partition():
    graph = graph_of(lambda x: x.op(Kind.EXP).op(Kind.SIN) + x.op(Kind.TANH), (4,))
    steps = split(with_hosted(graph, Kind.SIN))
    assert [step.kind if isinstance(step, Op) else kinds(step) for step in steps] == ["exp tanh", "host", "add"]


def test_a_partition_that_only_moves_data_is_idle():
    graph = graph_of(lambda x: x.op(Kind.SIN).narrow(0, 0, 2).op(Kind.SIN).op(Kind.EXP), (4,))
    assert idle_nodes(with_hosted(graph, Kind.SIN)) == {"1"}


def test_one_model_inlines_with_any_nodes_on_the_host():
    model = import_program(export_model(nn.Sequential(nn.Tanh(), nn.Sigmoid()).eval(), draw((2, 3))[0]))
    assert kinds(inline_nodes(model, ())) == "tanh sigmoid"
    assert kinds(inline_nodes(model, {"tanh"})) == "host sigmoid"


def test_the_cheapest_candidate_is_made_and_a_refusal_is_explained(tmp_path, monkeypatch):
    def rewrite(size):
        require(size > 1, "it is too small")
        yield RewriteCandidate("dear", lambda: pytest.fail("only the winner is made"), 9)
        yield RewriteCandidate("cheap", lambda: "made", 2)

    monkeypatch.setenv("TOSAC_DUMP", str(tmp_path / "dump"))
    op = Op(Kind.EXP, (), (), origin=Origin(("layer",)))
    assert [choose(op, rewrite, size) for size in (1, 2)] == [None, "made"]
    assert "rewrite at layer declines: it is too small" in (tmp_path / "dump").read_text()


BREAKS = {
    "nothing has made": lambda graph: replace(graph, ops=graph.ops[::-1]),
    "second time": lambda graph: replace(graph, ops=graph.ops * 2),
    "nothing makes an output": lambda graph: replace(graph, ops=graph.ops[:1]),
    "not a Kind": lambda graph: replace(graph, ops=(replace(graph.ops[0], kind="exp"), graph.ops[1])),
    "gives float32": lambda graph: Graph(
        graph.inputs, (replace(graph.ops[0], outputs=(Value(graph.inputs[0].type.with_shape([3])),)),), ()
    ),
}


@pytest.mark.parametrize("complaint", BREAKS)
def test_a_pass_that_breaks_the_graph_is_caught(complaint):
    graph = graph_of(lambda x: -x.op(Kind.EXP), (4,))
    check(graph)
    with pytest.raises(AssertionError, match=complaint):
        run_passes(graph, BREAKS[complaint])


def test_the_dump_shows_the_graph_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("TOSAC_DUMP", str(tmp_path / "dump"))
    build(settled(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))), draw((1, 3, 8, 8)), U55)
    sections = dict(part.split(":\n", 1) for part in (tmp_path / "dump").read_text().split("\n\n") if ":\n" in part)
    assert "affine(" in sections["After merge_affines"]
    assert "affine(" not in sections["After fold_into_producers"]
    assert "int8" in sections["After quantize"]
    assert "CONV2D(" in sections[f"Lowered for {U55}"]
