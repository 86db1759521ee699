"""The operators of a split model's .tflite file that are C functions."""

from dataclasses import replace

from tosac_schemas.graph import DType, Graph, Op, TensorType, Value, constant


def custom_codes(graph: Graph) -> dict[Op, str]:
    calls = (op for op in graph.ops if "function" in op.attrs or "extern" in op.attrs)
    return {op: f"tosac_cpu{number}" for number, op in enumerate(calls)}


def with_custom_codes(graph: Graph) -> Graph:
    codes = custom_codes(graph)
    ops = (replace(op, kind=codes[op], attrs={}) if op in codes else op for op in graph.ops)
    return Graph(graph.inputs, tuple(ops), graph.outputs)


def other_kinds(graph: Graph) -> list[str]:
    return sorted({op.kind for op in graph.ops if not op.kind.startswith("tosac_cpu")})


def with_stand_ins(graph: Graph) -> Graph:
    """For measuring the arena without the C functions. Each becomes builtins that hold the same tensors."""
    codes, ops = custom_codes(graph), list[Op]()
    for op in graph.ops:
        if op in codes:
            # A cast's tensors are not looked at until it runs. Each result is read, so that all are held at once.
            sources = op.inputs or (constant([0], DType.INT8),)
            ops += [Op("CAST", sources[:1], (result,)) for result in op.outputs]
            ops += [Op("CAST", (held,), (Value(TensorType((1,), DType.INT8)),)) for held in (*sources, *op.outputs)]
        else:
            ops.append(op)
    return Graph(graph.inputs, tuple(ops), graph.outputs)
