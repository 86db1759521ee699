"""Runs `.tosa` files on the TOSA reference model. It logs from native code, so it lives in a child process."""

import importlib
from collections.abc import Sequence

import numpy as np

from tosac.runtime.child import ChildFailed, borrowed
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType, Graph
from tosac_serializer.tosa import read_tosa


def run_reference(data: bytes, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of the graph in `data`. Raises `TosacError` if it is invalid or its result is unpredictable."""
    graph = read_tosa(data)
    # Python's buffer protocol cannot carry bfloat16, but the model only counts bytes.
    inputs = [x.view(np.uint16) if x.dtype == DType.BF16.numpy else x for x in checked_inputs(graph, arrays)]
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype in (DType.INT4, DType.INT48):
            raise TosacError(f"the reference model cannot pass {value.name}, of type {value.type}, in or out")
    try:
        with borrowed("reference") as child:
            (outputs, status), log = child.call(f"{__name__}:_run_here", data, inputs)
    except ChildFailed as failure:
        raise TosacError(f"the TOSA reference model {failure.crash or 'refused the graph'}: {failure}") from None
    if status != "TOSA_VALID":
        complaints = (line for line in log[:4096].splitlines() if line.strip() and "version" not in line.lower())
        raise TosacError("\n  ".join([f"the TOSA reference model reported {status}", *complaints]))
    return [
        np.ascontiguousarray(output).view(value.dtype.numpy).reshape(value.shape)
        for value, output in zip(graph.outputs, outputs, strict=True)
    ]


def checked_inputs(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """`arrays`, once each is known to have the shape and type of its input."""
    if len(arrays) != len(graph.inputs):
        raise TosacError(f"the graph takes {len(graph.inputs)} inputs, not {len(arrays)}")
    checked = [np.asarray(array) for array in arrays]
    for index, (value, array) in enumerate(zip(graph.inputs, checked, strict=True)):
        if value.dtype is DType.INT8 and array.dtype in (np.uint8, np.bool_):  # which such a port may stand for
            array = checked[index] = array.view(np.int8)
        if array.shape != value.shape or array.dtype != value.dtype.numpy:
            raise TosacError(f"input {value.name or index} must be {value.type}, not {array.dtype}{list(array.shape)}")
    return checked


def _run_here(data: bytes, inputs: list[Array]) -> tuple[list[Array], str]:
    try:
        model = importlib.import_module("tosa_tools.tosa_reference_model")
    except ModuleNotFoundError:  # before tosa-tools 2026.11
        model = importlib.import_module("tosa_reference_model")
    outputs, status = model.run(data, inputs)
    return outputs, status.name
