"""Faults in Vela that are the same in every version of it, because they are planted around `Vela.run`."""

from dataclasses import replace

from tosac.targets.ethos_u.vela import Vela
from tosac_serializer.tosa import read_tosa, write_tosa


def is_kept_apart(op, graph):
    """Whether a copy, which is a pool of one element, comes between it and the layer before."""
    producers = {each.output: each for each in graph.ops}
    producer = producers.get(op.inputs[0])
    while producer and producer.kind == "RESHAPE":
        producer = producers.get(producer.inputs[0])
    return bool(producer) and producer.kind == "MAX_POOL2D" and tuple(producer.attrs["kernel"]) == (1, 1)


def plant(monkeypatch, fault, even_apart=False):
    """Vela compiles `fault(op)` in place of each maximum that reads another layer's result."""
    run = Vela.run

    def is_hit(op, graph):
        if op.kind != "REDUCE_MAX" or op.inputs[0] in graph.inputs:
            return False
        return even_apart or not is_kept_apart(op, graph)

    def faulty_run(vela, model, extra=(), output="raw", suffix=".tosa"):
        if suffix == ".tosa":
            graph = read_tosa(model)
            ops = tuple(fault(op) if is_hit(op, graph) else op for op in graph.ops)
            model = write_tosa(replace(graph, ops=ops))
        return run(vela, model, extra, output, suffix)

    monkeypatch.setattr(Vela, "run", faulty_run)


def as_minimum(op):
    return replace(op, kind="REDUCE_MIN")
