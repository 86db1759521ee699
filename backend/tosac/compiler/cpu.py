"""Turning the calls that the NPU rejects into mid operators that have C, or else into externs."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tosac.cpu.legal import for_the_cpu
from tosac.frontend.importing.cpu.host_calls import import_for_cpu
from tosac.ir.builder import Builder, Rebuilder
from tosac.ir.expr import Expr
from tosac.ir.held import Complex, Held, Rows
from tosac.ir.primitives import Kind
from tosac_schemas.errors import Unsupported, require
from tosac_schemas.graph import DType, Graph, Op, Origin, TensorType, Value


class Extern(NamedTuple):
    """An operator that the user's firmware must supply."""

    operator: str
    reason: str
    origin: Origin


def type_on_the_cpu(type: TensorType) -> TensorType:
    """It has one kind of float, and a quantized tensor is one until `passes/integers.py` finds otherwise."""
    is_real = type.quant or type.dtype.is_float
    return TensorType(type.shape, DType.FP32 if is_real else type.dtype)


def import_call(builder: Builder, op: Op, operands: Sequence[Held], needed: Collection[Value]) -> dict[Value, Held]:
    """Adds an ATen call to the builder as mid operators that have C, or else as an extern, and gives its results.

    Raises `Unsupported` if it can be neither.
    """
    builder.origin = op.origin
    try:
        return _as_mid_operators(builder, op, operands, needed)
    except Unsupported as reason:
        return _as_extern(builder, op, operands, reason)


def _as_mid_operators(
    builder: Builder, op: Op, operands: Sequence[Held], needed: Collection[Value]
) -> dict[Value, Held]:
    apart = Builder()  # The call may turn out to have no C, and must then leave nothing behind.
    apart.origin = op.origin
    apart.producers = dict(builder.producers)
    imported = import_for_cpu(apart, op.attrs["call"], operands)
    results = {value: held for value, held in zip(op.outputs, imported, strict=False) if held}
    for value in op.outputs:
        require(value in results or value not in needed, "tosac cannot compute one of its results")

    outputs = [part.value for held in results.values() for part in _parts_of(held)]
    read = dict.fromkeys([*(value for each in apart.ops for value in each.inputs), *outputs])
    made = {value for each in apart.ops for value in each.outputs}
    inputs = [value for value in read if value not in made and not value.is_constant]
    body = for_the_cpu(apart.graph(inputs, outputs))
    parts = iter(_append_in_float32(builder, body))
    return {value: _with_parts(held, parts) for value, held in results.items()}


def _append_in_float32(builder: Builder, body: Graph) -> list[Expr]:
    new = Rebuilder(body)
    new.ops = builder.ops
    new.producers = builder.producers
    new.origin = builder.origin
    for op in body.ops:
        require(op.output.type.size, "it works on an empty tensor")
        if not op.output.dtype.is_float or op.output.dtype is DType.FP32:
            new.keep(op)
            continue
        attrs = dict(op.attrs)
        if "dtype" in attrs:
            attrs["dtype"] = DType.FP32
        new.replace(op, new.emit(op.kind, *map(_as_float32, new.operands(op)), **attrs))
    return [Expr(builder, new[value].value) for value in body.outputs]


def _as_extern(builder: Builder, op: Op, operands: Sequence[Held], why: Unsupported) -> dict[Value, Held]:
    name = op.attrs["call"].name
    if any(value.dtype is DType.OPAQUE for value in op.outputs):
        where = op.origin.source and f" ({op.origin.source})"
        raise Unsupported(f"C has no type for the result of {name}{where}: {why.reason}") from None
    inputs = tuple(part.value for held in operands for part in _parts_of(held))
    outputs = tuple(Value(type_on_the_cpu(value.type)) for value in op.outputs)
    builder.append(Op(Kind.HOST, inputs, outputs, {"extern": Extern(name, why.reason, op.origin)}, op.origin))
    return {value: Expr(builder, result) for value, result in zip(op.outputs, outputs, strict=True)}


def _as_float32(x: Expr) -> Expr:
    if x.is_constant and x.dtype.is_float:
        return x.builder.constant(x.data, DType.FP32)
    return x


def _parts_of(held: Held) -> list[Expr]:
    if isinstance(held, Complex):
        return list(held.parts)
    if isinstance(held, Rows):
        return [held.padded, held.count]
    return [held]


def _with_parts(held: Held, parts: Iterator[Expr]) -> Held:
    if isinstance(held, Complex):
        return Complex(next(parts), next(parts))
    if isinstance(held, Rows):
        return Rows(next(parts), next(parts), held.dtype)
    return next(parts)
