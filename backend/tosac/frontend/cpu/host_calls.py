"""Importing a host call for the CPU, by the kind of tensors that it handles."""

from collections.abc import Sequence
from typing import Any

from torch._ops import OpOverload

from tosac.frontend.calls import CpuBuilder
from tosac.frontend.cpu import rows, rules  # noqa: F401 (the rules register)
from tosac.frontend.plain import Typed, import_plain
from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.held import Complex, Held, Rows
from tosac.ir.host import HostCall, Operand
from tosac_schemas.errors import Unsupported


def import_for_cpu(outer: Builder, call: HostCall, operands: Sequence[Held]) -> Sequence[Held | None]:
    builder, op = CpuBuilder(), call.function
    builder.ops, builder.producers, builder.origin = outer.ops, outer.producers, outer.origin
    if not isinstance(op, OpOverload):
        raise Unsupported("it computes with a size that depends on the data")

    def own(x: Expr) -> Expr:
        return Expr(builder, x.value)

    def argument(operand: Operand) -> Any:
        match operands[operand.index]:
            case Complex() as number:
                return number.map(own)
            case Rows(padded, count, dtype):
                return Rows(own(padded), own(count), dtype)
            case Expr() as x:
                return Typed(own(x), operand.dtype) if operand.dtype else own(x)

    args, kwargs = call.arguments(argument)
    if rows.takes(op, args, kwargs):
        return rows.import_rows(builder, op, args, kwargs)
    return [each.expr if isinstance(each, Typed) else each for each in import_plain(builder, op, *args, **kwargs)]
