"""The limits on sizes. Each is checked from a shape or a header, before the memory is asked for."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from tosac.frontend.capture.program import origin_of
from tosac.ir.arrays import is_array
from tosac_schemas.errors import TosacError

GIB = 1 << 30
_SAMPLE_GIB = _CONSTANT_GIB = 2  # The formats that tosac writes count bytes in 31 bits.
_WHOLE_FILE_GIB = 8  # the floats that fill such a file in int8
_MOST_VALUES = 2**31 - 1


def check_bytes(subject: object, count: int, limit_gib: int, advice: str) -> None:
    if count >= limit_gib * GIB:
        raise TosacError(f"{subject} takes {count / GIB:,.1f} GiB, and the limit is {limit_gib} GiB. {advice}")


def check_model_bytes(subject: object, count: int) -> None:
    check_bytes(subject, count, _WHOLE_FILE_GIB, "Compile a smaller model, or this one in parts.")


def check_data_bytes(file: object, count: int) -> None:
    """Of a file that is read whole."""
    advice = "Split it into a folder of smaller files, or save it as .npy, which is read a sample at a time."
    check_bytes(f"Once read, {file}", count, _WHOLE_FILE_GIB, advice)


def check_sample(inputs: Any) -> None:
    arrays = (each for each in tree_leaves(inputs) if is_array(each) and not getattr(each, "is_sparse", False))
    count = sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays)
    check_bytes("One sample of the model's inputs", count, _SAMPLE_GIB, "Use a smaller batch, or smaller inputs.")


def check_tensors(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        for tensor in _tensors(node.meta.get("val")) if node.users else ():
            if tensor.numel() > _MOST_VALUES:
                place = f" at {source}" if (source := origin_of(node).source) else ""
                raise TosacError(
                    f"{node.name}{place} has the shape {list(tensor.shape)}, and the limit for one tensor is "
                    f"{_MOST_VALUES:,} values. Compute it in parts, or use smaller inputs."
                )


def check_float_constants(program: ExportedProgram) -> None:
    """For a model that stays in float."""
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs if spec.target}
    for node in program.graph.find_nodes(op="placeholder"):
        for tensor in _tensors(node.meta.get("val")) if node.name in names and node.users else ():
            stored_bytes = tensor.numel() * min(tensor.dtype.itemsize, 4)
            check_bytes(names[node.name], stored_bytes, _CONSTANT_GIB, "Quantize the model, or split that layer.")


def _tensors(value: Any) -> Iterable[torch.Tensor]:
    """Those that are dense and of a fixed size."""
    dense = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return (each for each in dense if type(each.numel()) is int)
