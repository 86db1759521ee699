"""The ways to run one partition on the host."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array
from tosac_schemas.manifest import Partition, Port
from tosac_serializer.ethos_u import VelaRaw, read_payload, read_vela_tflite

Runner = Callable[[Sequence[Array]], list[Array]]
RUNTIMES = ("default", "reference", "npu")


def make_runner(partition: Partition, files: Mapping[str, bytes], target: str, runtime: str) -> Runner:
    """The "reference" runtime is always an outside one. The default may be tosac's own simulator."""
    if runtime == "npu":
        fast_scratch_bytes = partition.estimate.fast_scratch_bytes if partition.estimate else 0
        (raw,) = stored_streams({"ethos_u": files[partition.files["ethos_u"]]}, fast_scratch_bytes)
        return _stream_runner(raw, partition.outputs)
    if "tosa" in partition.files:
        return _tosa_runner(files[partition.files["tosa"]], runtime)
    if "tflite" in partition.files:
        return _tflite_runner(files[partition.files["tflite"]], target, runtime)
    raise TosacError(f"A partition of this {target} bundle has no file that can run on the host.")


def stored_streams(files_by_kind: Mapping[str, bytes], fast_scratch_bytes: int) -> list[VelaRaw]:
    """The payload's stream, and that of the `.vela.tflite` if it differs in any way."""
    raw = replace(read_payload(files_by_kind["ethos_u"]), fast_scratch_bytes=fast_scratch_bytes)
    if "vela_tflite" not in files_by_kind:
        return [raw]
    return list(dict.fromkeys([raw, read_vela_tflite(files_by_kind["vela_tflite"], raw)]))


def _stream_runner(raw: VelaRaw, outputs: Sequence[Port]) -> Runner:
    from tosac.runtime.npu import FunctionalModel, StreamError

    stored = [(math.prod(port.shape), port.element_size) for port in raw.outputs]
    if stored != [(math.prod(port.shape), port.dtype.numpy.itemsize) for port in outputs]:
        raise StreamError("it does not have the outputs that the manifest names")
    model = FunctionalModel(raw)
    return lambda arrays: [
        result.astype(port.dtype.numpy).reshape(port.shape) for result, port in zip(model(arrays), outputs, strict=True)
    ]


def _tflite_runner(data: bytes, target: str, runtime: str) -> Runner:
    from tosac.runtime.litert import Interpreter

    if target != "tflite":
        return Interpreter(data, "micro")
    return Interpreter(data, "litert-reference" if runtime == "reference" else "litert")


def _tosa_runner(data: bytes, runtime: str) -> Runner:
    from tosac.runtime.reference import run_reference
    from tosac.runtime.simulator import Simulator
    from tosac_serializer.tosa import read_tosa

    run = functools.partial(run_reference, data) if runtime == "reference" else Simulator(read_tosa(data))
    return lambda arrays: run([array.view(np.int8) if array.dtype == np.uint8 else array for array in arrays])
