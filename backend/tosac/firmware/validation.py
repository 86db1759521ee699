"""The device's side of `tosac validate`, and what the manifest must record for the computer's side."""

import base64
import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tosac.compiler.build import Build, MethodBuild
from tosac.firmware.rendering import render
from tosac.firmware.symbols import MethodSymbols, ModelSymbols
from tosac_schemas.graph import Value
from tosac_schemas.manifest import Firmware, FirmwareConstant, FirmwareInput, FirmwareMethod

PROTOCOL = 1
_FOLDER = "validate"
_IDENTITY_DIGITS = 16


class ValidationSources(NamedTuple):
    texts: dict[str, str]
    firmware: Firmware


class _Constant(NamedTuple):
    name: str
    address: str  # in C
    nbytes: int
    crc32: int

    @classmethod
    def of(cls, name: str, address: str, data: bytes) -> "_Constant":
        return cls(name, address, len(data), zlib.crc32(data))


def validation_sources(
    model: ModelSymbols, methods: Mapping[str, MethodSymbols], build: Build, texts: Mapping[str, str]
) -> ValidationSources:
    """`methods` are by their own names, and `texts` are the model's other sources."""
    symbols = list(methods.values())
    constants = list(_constants(model, symbols))
    identity = _identity(texts, constants)
    context = {"methods": symbols, "constants": constants, "identity": identity, "target": build.target.name}
    own = {
        f"{_FOLDER}/{model.name}_{each}": render(each, model.name, **context) for each in ("validate.h", "validate.c")
    }

    firmware = Firmware(
        name=model.name,
        protocol=PROTOCOL,
        identity=identity,
        constants=tuple(FirmwareConstant(name=each.name, size=each.nbytes, crc32=each.crc32) for each in constants),
        methods={name: _described(method, build.methods[name]) for name, method in methods.items()},
    )
    return ValidationSources(own, firmware)


def _described(method: MethodSymbols, build: MethodBuild) -> FirmwareMethod:
    device = method.device
    buffers = {state.name for state in build.lowered.analysis.model.states}
    inputs = []
    for each in device.inputs:
        assert each.slot is not None
        initial = None
        if each.port.state and each.port.state not in buffers:
            initial = base64.b64encode(zlib.compress(each.initial_bytes)).decode()
        inputs.append(FirmwareInput(port=each.port, slot=each.slot, initial=initial))
    return FirmwareMethod(
        inputs=tuple(inputs),
        outputs=tuple(each.port for each in device.outputs),
        counted=tuple(device.joined.counted) if device.joined else (),
        inexact=tuple(device.joined.inexact) if device.joined else (),
        users_operators=tuple(method.functions.externs),
    )


def _constants(model: ModelSymbols, methods: Sequence[MethodSymbols]) -> Iterator[_Constant]:
    if model.block:
        yield _Constant.of(f"{model.name}_weights", f"{model.name}_weights", model.block)
    for name, table in model.tables.items():
        yield from _of_table(name, name, table)
    for method in methods:
        for label, data in method.own_blobs.items():
            if data:
                yield _Constant.of(f"{method.name}_{label}", f"{method.name}_{label}", data)
        for number, (name, table) in enumerate(method.own_tables.items()):
            yield from _of_table(f"{name} of {method.name}_invoke.c", f"{method.name}_cpu_constants[{number}]", table)


def _of_table(name: str, address: str, table: Value) -> Iterator[_Constant]:
    """Nothing if it holds a NaN, whose bits the C compiler chooses."""
    stored = table.data.astype(np.float32 if table.dtype.is_float else table.dtype.numpy)
    if not (table.dtype.is_float and np.isnan(stored).any()):
        yield _Constant.of(name, address, stored.tobytes())


def _identity(texts: Mapping[str, str], constants: Sequence[_Constant]) -> str:
    """The texts have the name, the ports, the kernels and the constants, or else the digest of their binary file."""
    digest = hashlib.sha256(repr((PROTOCOL, constants)).encode())
    for file in sorted(texts):
        digest.update(texts[file].encode())
    return digest.hexdigest()[:_IDENTITY_DIGITS]
