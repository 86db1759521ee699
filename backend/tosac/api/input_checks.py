"""Refusing the arguments of a call whose meaning its integers would lose. `data/samples.py` does so for data."""

import math
from collections.abc import Sequence

from torch import Tensor

from tosac.ir.signature import InputSignature
from tosac.quantize.shallow_masks import check_mask_input
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import Manifest


class InputChecks:
    def __init__(self, manifest: Manifest, signature: InputSignature) -> None:
        program = manifest.program
        names = {slot: tensor.name for slot, tensor in enumerate(signature.tensors)}
        quantized = _quantized_slots(manifest)
        self._finite = {
            slot: name for slot, name in names.items() if name in program.finite_inputs and slot in quantized
        }
        self._masks = {slot: name for slot, name in names.items() if name in program.mask_inputs}

    def check(self, inputs: Sequence[Tensor]) -> None:
        for slot, name in self._finite.items():
            if (inputs[slot] == -math.inf).any():
                raise TosacError(
                    f"The input {name} holds minus infinity, which the model does not use as a mask, and which its "
                    "integers cannot express. Clamp the input, or add an epsilon before its logarithm."
                )
        for slot, name in self._masks.items():
            check_mask_input(name, inputs[slot], "this call")


def _quantized_slots(manifest: Manifest) -> set[int]:
    """The others are read by the CPU, whose floats keep an infinity."""
    found: set[int] = set()
    for step in manifest.program.steps:
        if step.partition is not None:
            ports = manifest.partitions[step.partition].inputs
            found.update(slot for slot, port in zip(step.inputs, ports, strict=False) if port.is_quantized)
    return found
