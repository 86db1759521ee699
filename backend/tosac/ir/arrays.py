"""What is shared by everything that takes a tensor or a NumPy array from the user."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tosac_schemas.errors import TosacError


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.generic)


def to_tensor(array: Any, float_type: torch.dtype) -> torch.Tensor:
    """A contiguous, detached copy on the CPU. float64 is only NumPy's default, so there it becomes `float_type`."""
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided:  # only CPU operators read a sparse tensor
            return array.detach().cpu().clone()
        return array.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
    if array.dtype.kind not in "biufc":
        raise TosacError(f"A NumPy array of {array.dtype} cannot be a model's input. Convert it to float32.")
    tensor = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return tensor.to(float_type) if tensor.dtype == torch.float64 and float_type.is_floating_point else tensor


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def layout_advice(found: Sequence[int], wanted: Sequence[int]) -> str:
    """What to do if the shapes differ by where the channels are, or else nothing."""
    if len(wanted) == 4 and len(found) >= 3 and tuple(found[-3:]) != tuple(wanted[1:]):
        first, second, third = found[-3:]
        if (third, first, second) == tuple(wanted[1:]):
            return "The data looks like NHWC and the model takes NCHW: use torch.movedim(x, -1, -3)."
        if (second, third, first) == tuple(wanted[1:]):
            return "The data looks like NCHW and the model takes NHWC: use torch.movedim(x, -3, -1)."
    return ""


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """Complex numbers as graphs and ports hold them: with a last axis for their two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()


def as_result(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From what a graph or a port holds to the model's own type."""
    is_pairs = dtype.is_complex and not tensor.is_complex()
    return (torch.complex(*tensor.float().unbind(-1)) if is_pairs else tensor).to(dtype)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """For a hash. A dense, contiguous tensor is not copied."""
    dense = as_pairs(tensor.detach().to_dense()).contiguous()
    return dense.reshape(-1).view(torch.uint8).numpy().data
