"""The ways to run one partition on the host."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array
from tosac_schemas.manifest import Partition

Runner = Callable[[Sequence[Array]], list[Array]]
RUNTIMES = ("default", "reference")


def make_runner(partition: Partition, files: Mapping[str, bytes], target: str, runtime: str) -> Runner:
    """The "reference" runtime is always an outside one. The default may be tosac's own simulator."""
    if "tosa" in partition.files:
        return _tosa_runner(files[partition.files["tosa"]], runtime)
    if "tflite" in partition.files:
        return _tflite_runner(files[partition.files["tflite"]], target, runtime)
    raise TosacError(f"A partition of this {target} bundle has no file that can run on the host.")


def _tflite_runner(data: bytes, target: str, runtime: str) -> Runner:
    from tosac.runtime.litert import Interpreter

    if target != "tflite":
        return Interpreter(data, "micro")
    return Interpreter(data, "litert-reference" if runtime == "reference" else "litert")


def _tosa_runner(data: bytes, runtime: str) -> Runner:
    from tosac.runtime.reference import run_reference
    from tosac.simulator import Simulator
    from tosac_serializer.tosa import read_tosa

    run = functools.partial(run_reference, data) if runtime == "reference" else Simulator(read_tosa(data))
    return lambda arrays: run([array.view(np.int8) if array.dtype == np.uint8 else array for array in arrays])
