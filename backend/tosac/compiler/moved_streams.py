"""The check of the command streams in a split model's one file, which tosac has moved after Vela wrote them."""

import functools

from tosac.compiler.device import OnDevice
from tosac.compiler.lowering import Part
from tosac.compiler.packaging import Build
from tosac.runtime.simulator import simulate_once
from tosac.runtime.streams import Streams, probes
from tosac_schemas.errors import TosacError
from tosac_serializer.ethos_u import read_npu_operators, write_payload


def check_moved_streams(build: Build) -> None:
    """They are read back from the file. Vela's own streams must have passed their check already."""
    manifest = build.bundle.manifest
    if not (manifest.has_command_streams and isinstance(build.device, OnDevice) and build.device.file):
        return
    file = build.device.file
    parts = [step for step in build.steps if isinstance(step, Part)]
    indices = [op.attrs["partition"] for op in file.graph.ops if "partition" in op.attrs]
    for index, raw in zip(indices, read_npu_operators(file.data), strict=True):
        estimate = manifest.partitions[index].estimate
        assert estimate
        as_stored = estimate.model_copy(update={"fast_scratch_bytes": raw.fast_scratch_bytes})
        streams = Streams({"ethos_u": write_payload(raw)}, as_stored)
        types = [value.type for value in parts[index].laid_out.graph.inputs]
        simulate = functools.partial(simulate_once, parts[index].lowered.graph)
        for probe in probes(types, manifest.partitions[index].inputs, simulate, None):
            if symptom := streams.compare(probe).symptom:
                raise TosacError(
                    f"In the model's {file.suffix} file, the command stream of partition {index} {symptom}. "
                    "This is a bug in tosac; please report it. Meanwhile, leave out the tflite format."
                )
