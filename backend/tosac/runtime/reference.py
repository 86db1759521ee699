"""Runs `.tosa` files on the TOSA reference model."""

import contextlib
import ctypes
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType, Graph
from tosac_serializer.tosa import read_tosa

_redirection = threading.Lock()  # file descriptors belong to the whole process


def run_reference(data: bytes, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of the graph in `data`. Raises `TosacError` if it is invalid or its result is unpredictable."""
    graph = read_tosa(data)
    # Python's buffer protocol cannot carry bfloat16, but the model only counts bytes.
    inputs = [x.view(np.uint16) if x.dtype == DType.BF16.numpy else x for x in checked_inputs(graph, arrays)]
    for value in (*graph.inputs, *graph.outputs):
        if value.dtype in (DType.INT4, DType.INT48):
            raise TosacError(f"the reference model cannot pass {value.name}, of type {value.type}, in or out")
    model = _reference_model()
    with tempfile.TemporaryFile() as log:
        try:
            with _native_output_to(log):
                outputs, status = model.run(data, inputs)
        except (ValueError, RuntimeError) as error:
            raise TosacError(f"the TOSA reference model refused the graph: {error}{_complaints(log)}") from None
        if status != model.GraphStatus.TOSA_VALID:
            raise TosacError(f"the TOSA reference model reported {status.name}{_complaints(log)}")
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
        if array.shape != value.shape or array.dtype != value.dtype.numpy:
            raise TosacError(f"input {value.name or index} must be {value.type}, not {array.dtype}{list(array.shape)}")
    return checked


def _reference_model() -> Any:
    try:
        return importlib.import_module("tosa_tools.tosa_reference_model")
    except ModuleNotFoundError:  # before tosa-tools 2026.11
        return importlib.import_module("tosa_reference_model")


@contextlib.contextmanager
def _native_output_to(log: IO[bytes]) -> Iterator[None]:
    with _redirection:
        _flush()
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in saved:
                os.dup2(log.fileno(), descriptor)
            yield
        finally:
            _flush()
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def _complaints(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read(4096).decode(errors="replace").splitlines()
    return "".join(f"\n  {line}" for line in lines if line.strip() and "version" not in line.lower())
