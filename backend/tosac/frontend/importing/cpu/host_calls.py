"""Importing an ATen call for the CPU, by the kind of tensors that it handles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from tosac.frontend.importing.calls import CpuBuilder
from tosac.frontend.importing.cpu import rows, rules  # noqa: F401 (the rules register)
from tosac.frontend.importing.plain import TypedExpr, import_plain
from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.held import Complex, Held, Rows
from tosac.ir.host import CallOperand, HostCall
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import DType


def import_for_cpu(outer: Builder, call: HostCall, operands: Sequence[Held]) -> Sequence[Held | None]:
    """Builds it from mid operators, or raises `Unsupported`. None stands for a result that it cannot give."""
    builder, op = CpuBuilder(), call.function
    builder.ops, builder.producers, builder.origin = outer.ops, outer.producers, outer.origin
    builder.long = DType.INT64 if call.integers.computes_wide else DType.INT32
    builder.checks_indices = call.integers.checks_indices
    if not isinstance(op, OpOverload):
        raise Unsupported("it computes with a size that depends on the data")

    def own(x: Expr, dtype: torch.dtype | None = None) -> Expr:
        x = Expr(builder, x.value)
        return x.cast(builder.long) if dtype == torch.int64 else x

    def argument(operand: CallOperand) -> Any:
        match operands[operand.index]:
            case Complex() as number:
                return number.map(own)
            case Rows(padded, count, dtype):
                return Rows(own(padded, dtype), own(count), dtype)
            case Expr() as x:
                return TypedExpr(own(x, operand.dtype), operand.dtype) if operand.dtype else own(x)

    args, kwargs = call.arguments(argument)
    if rows.takes(op, args, kwargs):
        results = rows.import_rows(builder, op, args, kwargs)
    else:
        found = import_plain(builder, op, *args, **kwargs)
        results = [each.expr if isinstance(each, TypedExpr) else each for each in found]
    return [_in_type(held, DType.INT64 if call.integers.returns_wide else DType.INT32) for held in results]


def _in_type(held: Held | None, long: DType) -> Held | None:
    """A result may fit 32 bits though the steps before it did not."""
    if isinstance(held, Rows) and held.padded.dtype is DType.INT64:
        return Rows(held.padded.cast(long), held.count, held.dtype)
    if isinstance(held, Expr) and held.dtype is DType.INT64:
        return held.cast(long)
    return held
