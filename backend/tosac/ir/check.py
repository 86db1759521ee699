"""What must hold of every mid graph. A failure is a bug in the pass that made it."""

from tosac.ir.primitives import Kind, traits
from tosac_schemas.graph import Graph


def check(graph: Graph) -> None:
    defined = set(graph.inputs)
    for op in graph.ops:
        assert isinstance(op.kind, Kind), f"{op.kind!r} is not a Kind"
        assert all(v.is_constant or v in defined for v in op.inputs), f"{op.kind} reads a tensor that nothing has made"
        assert defined.isdisjoint(op.outputs), f"{op.kind} makes a tensor for the second time"
        defined.update(op.outputs)
        if not traits(op).on_cpu:
            inferred, type = traits(op).infer([value.type for value in op.inputs], op.attrs), op.output.type
            has_own_dtype = type.quant or op.kind == Kind.MAP
            assert inferred.shape == type.shape, f"{op.kind} gives {inferred}, not {type}"
            assert has_own_dtype or inferred.dtype is type.dtype, f"{op.kind} gives {inferred}, not {type}"
    assert all(value.is_constant or value in defined for value in graph.outputs), "nothing makes an output"
