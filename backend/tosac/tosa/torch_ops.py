"""The fake operators as `torch.ops.tosac.CONV2D` and so on. Importing this module defines them.

They validate and infer under the current specification, and on real tensors they run on the simulator.
`torch.int64` stands for int48. ExecuTorch owns the namespace `tosa`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from tosac.runtime.simulator import Simulator
from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import Array, DType, Graph, Op, TensorType, Value
from tosac_schemas.specification import TosaSpecification
from tosac_schemas.tosa import make_op, observe_registrations
from tosac_schemas.tosa.schema import Schema

_LIBRARY = torch.library.Library("tosac", "FRAGMENT")
_TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, "int64" if dtype is DType.INT48 else dtype)
    for dtype in DType
    if dtype not in (DType.INT64, DType.OPAQUE)
}
_FROM_TORCH = {torch_dtype: dtype for dtype, torch_dtype in _TO_TORCH.items()}

# Fake and meta tensors have no data, so a check that reads some sees a legal value instead: 0, except for these.
_STAND_INS = {("RESCALE", "shift"): 2}


def _dtype(kind: str, dtype: torch.dtype) -> DType:
    if dtype not in _FROM_TORCH:
        raise TosaValueError(f"TOSA has no type {dtype}", kind)
    return _FROM_TORCH[dtype]


def _operand(kind: str, name: str, tensor: torch.Tensor) -> Value:
    if not all(isinstance(size, int) for size in tensor.shape):
        raise TosaValueError(f"{name} has the dynamic shape {list(tensor.shape)}; only fixed sizes are supported", kind)
    type = TensorType(tuple(tensor.shape), _dtype(kind, tensor.dtype))

    def data() -> Array:
        if tensor.is_meta or isinstance(tensor, FakeTensor):
            return np.full(type.shape, _STAND_INS.get((kind, name), 0), type.dtype.numpy)
        bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))  # NumPy has no bfloat16
        return bits.numpy().view(type.dtype.numpy)

    return Value(type, name, data)


def _make_op(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Op:
    kind = schema.name
    given = dict(zip([*(each.name for each in schema.operands), *schema.attributes], args, strict=False)) | kwargs
    inputs = []
    for operand in schema.operands:
        tensors = given.pop(operand.name)
        inputs += [_operand(kind, operand.name, tensor) for tensor in (tensors if operand.is_list else [tensors])]
    attrs = {name: _dtype(kind, value) if isinstance(value, torch.dtype) else value for name, value in given.items()}
    return make_op(TosaSpecification.current(), kind, inputs, attrs)


def _results(tensors: list[torch.Tensor]) -> torch.Tensor | tuple[torch.Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _infer(schema: Schema, /, *args: Any, **kwargs: Any) -> Any:
    outputs = _make_op(schema, args, kwargs).outputs
    return _results([torch.empty(value.shape, dtype=_TO_TORCH[value.dtype], device="meta") for value in outputs])


def _run(schema: Schema, /, *args: Any, **kwargs: Any) -> Any:
    op = _make_op(schema, args, kwargs)
    bits = [torch.from_numpy(array.view(f"i{array.itemsize}")) for array in Simulator(Graph((), (op,), op.outputs))([])]
    return _results([tensor.view(_TO_TORCH[value.dtype]) for tensor, value in zip(bits, op.outputs, strict=True)])


def _define(schema: Schema) -> None:
    _LIBRARY.define(schema.text)
    _LIBRARY.impl(schema.name, partial(_infer, schema), "Meta")
    _LIBRARY.impl(schema.name, partial(_run, schema), "CPU")


observe_registrations(_define)
