"""The quantize and dequantize nodes of PT2E programs. Those on weights fold as any constant does."""

from typing import Any

import torch

from tosac.frontend.registry import rule
from tosac.ir.expr import Expr
from tosac.ir.kinds import Kind
from tosac.ir.primitives import traits
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import DType, Quant

_STORAGE = {torch.int8: DType.INT8, torch.int16: DType.INT16}


def _grid(scale: Any, zero_point: Any, dtype: torch.dtype) -> tuple[Quant, DType]:
    if any(isinstance(each, Expr) and not each.is_constant for each in (scale, zero_point)):
        raise Unsupported("its scale is chosen at run time", "use static quantization")
    scale, zero_point = (each.data.item() if isinstance(each, Expr) else each for each in (scale, zero_point))
    if dtype not in _STORAGE or (dtype == torch.int16 and zero_point):
        raise Unsupported(f"{dtype} activations with zero point {zero_point}", "use int8, or int16 with zero point 0")
    return Quant(float(scale), int(zero_point)), _STORAGE[dtype]


def _is_on_grid(x: Expr, quant: Quant, storage: DType) -> bool:
    """Quantizers repeat a grid after every reshape. Left in, the repeats would keep the reshapes from merging."""
    source = x.builder.producers.get(x.value)
    while (
        source
        and (traits(source).moves_data or source.kind == Kind.MAX_POOL)
        and len(source.inputs) == 1
        and not source.attrs.get("value")
    ):
        source = x.builder.producers.get(source.inputs[0])
    if source is None or source.kind not in (Kind.REQUANTIZE, Kind.DEQUANTIZE):
        return False
    return (source.attrs["quant"], source.attrs.get("storage", source.inputs[0].dtype)) == (quant, storage)


@rule("quantized_decomposed::quantize_per_tensor")
def _quantize(x: Expr, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype) -> Expr:
    quant, storage = _grid(scale, zero_point, dtype)
    assert isinstance(quant.scale, float)
    low, high = (each.data.item() if isinstance(each, Expr) else each for each in (low, high))
    if (low, high) != storage.limits:
        x = x.clamp((low - quant.zero_point) * quant.scale, (high - quant.zero_point) * quant.scale)
    if not _is_on_grid(x, quant, storage):
        x = x.op(Kind.REQUANTIZE, quant=quant, storage=storage)
    return x.op(Kind.QUANTIZE, quant=quant, dtype=storage)


@rule("quantized_decomposed::dequantize_per_tensor")
def _dequantize(x: Expr, scale: Any, zero_point: Any, _: Any, __: Any, dtype: torch.dtype, **___: Any) -> Expr:
    quant, _ = _grid(scale, zero_point, dtype)
    source = x.builder.producers.get(x.value)
    if source and source.kind == Kind.QUANTIZE and source.attrs["quant"] == quant:
        return Expr(x.builder, source.inputs[0])
    return x.op(Kind.DEQUANTIZE, quant=quant, dtype=DType.FP32)
