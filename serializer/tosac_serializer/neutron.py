"""The Neutron converter's output as the payload that ExecuTorch's NeutronBackend reads on the device."""

from collections.abc import Sequence
from typing import NamedTuple

from tosac_schemas.errors import TosacError

_ALIGNMENT = 16
_VERSIONS = {1: 0, 3: 1}  # by the number of outputs that the NPU has beyond the model's


class NeutronPort(NamedTuple):
    position: int  # among the delegate's inputs, or among its outputs
    channels_last: bool


def write_payload(
    sections: tuple[bytes, bytes, bytes],
    inputs: Sequence[NeutronPort],
    outputs: Sequence[NeutronPort],
    argument_count: int,
    extra_outputs: int,
) -> bytes:
    """`sections` are the microcode, weights and kernels. The ports are in the NPU's order."""
    ports = [*inputs, *outputs]
    header = [len(inputs), len(outputs), argument_count]
    header += [*(port.channels_last for port in ports), *(port.position for port in ports), _VERSIONS[extra_outputs]]
    if max(header) > 255:
        raise TosacError(f"A Neutron delegate has at most 255 inputs and 255 outputs, not {max(header)}.")
    return b"".join(part + bytes(-len(part) % _ALIGNMENT) for part in (bytes(header), *sections))
