"""One compiled partition as the bytes that a backend's runtime reads.

A delegate may have arguments that the compiled partition does not read, such as one that only lends its shape to
`zeros_like`. The runtimes match arguments by position, so each payload must account for those too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from tosac.frontend.calls import type_of
from tosac.runtime.bundle import Bundle
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Graph, Value
from tosac_schemas.manifest import Partition
from tosac_serializer.ethos_u import VelaPort, read_payload, write_payload
from tosac_serializer.tosa import read_tosa, write_tosa

# From examples of the delegate's arguments, and the number of the argument that each input port reads.
Packer = Callable[[Bundle, Partition, Sequence[Tensor], Sequence[int]], bytes]
_SCRATCH_REGION = 1


def _file(bundle: Bundle, partition: Partition, kind: str) -> bytes:
    if kind not in partition.files:
        raise TosacError(f"A .pte for {bundle.manifest.target} needs the output of the NPU's own compiler.")
    return bundle.files[partition.files[kind]]


def for_ethos_u(bundle: Bundle, partition: Partition, arguments: Sequence[Tensor], reads: Sequence[int]) -> bytes:
    """The runtime copies every argument, so one that is not read gets a place after the end of the scratch area."""
    raw = read_payload(_file(bundle, partition, "ethos_u"))
    if (len(raw.inputs), len(raw.outputs)) != (len(reads), len(partition.outputs)):
        raise TosacError("Vela dropped a port of a partition, so the runtime would mix up the others.")
    ports, spare = dict(zip(reads, raw.inputs, strict=True)), 0
    for index, argument in enumerate(arguments):
        if index not in ports:
            ports[index] = VelaPort((argument.numel(),), argument.element_size(), raw.scratch_bytes, _SCRATCH_REGION)
            spare = max(spare, argument.numel() * argument.element_size())
    inputs = tuple(ports[index] for index in range(len(arguments)))
    return write_payload(replace(raw, inputs=inputs, scratch_bytes=raw.scratch_bytes + spare))


def for_tosa(bundle: Bundle, partition: Partition, arguments: Sequence[Tensor], reads: Sequence[int]) -> bytes:
    data = _file(bundle, partition, "tosa")
    if list(reads) == list(range(len(arguments))):
        return data
    graph = read_tosa(data)
    ports = dict(zip(reads, graph.inputs, strict=True))
    inputs = (ports.get(index) or Value(type_of(each), f"unused{index}") for index, each in enumerate(arguments))
    return write_tosa(Graph(tuple(inputs), graph.ops, graph.outputs))


def for_neutron(bundle: Bundle, partition: Partition, arguments: Sequence[Tensor], reads: Sequence[int]) -> bytes:
    raise TosacError("Neutron payloads are not written yet.")
