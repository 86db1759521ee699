"""Reading a .pt2 file without running any code that it holds.

`torch.export.load` unpickles freely, and loads the native libraries of AOT Inductor. So the members that describe the
program are read here, and PyTorch's deserializer gets only tensors and a program that has been checked.
"""

import contextlib
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, constants

from tosac.frontend.capture.pt2_checks import HoldsCode, check_description
from tosac_schemas.errors import TosacError

_MODEL = "model"
_OLD_PROGRAM = "serialized_exported_program.json"


def read_program(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return _read(file)
    except HoldsCode as reason:
        raise TosacError(
            f"{path} holds {reason}, and tosac runs no code from a model's file. Export it with plain tensors and "
            "save it with torch.export.save. Or, if you trust the file, pass torch.export.load(path) as the model."
        ) from None


def _read(file: io.BufferedReader) -> ExportedProgram:
    with zipfile.ZipFile(file) as archive:
        if _OLD_PROGRAM in archive.namelist():
            return _read_old_form(archive)
    file.seek(0)
    reader = PT2ArchiveReader(file)
    version = reader.read_string(constants.ARCHIVE_VERSION_PATH)
    if version != constants.ARCHIVE_VERSION_VALUE:
        raise ValueError(f"its archive has version {version}")
    members = reader.get_file_names()
    program_member = constants.MODELS_FILENAME_FORMAT.format(_MODEL)
    if program_member not in members and any(name.startswith(constants.AOTINDUCTOR_DIR) for name in members):
        raise HoldsCode("only native code from AOT Inductor")
    description = _description(reader.read_bytes(program_member))
    weights = _tensors(reader, constants.WEIGHTS_DIR, constants.WEIGHTS_CONFIG_FILENAME_FORMAT)
    stored = _tensors(reader, constants.CONSTANTS_DIR, constants.CONSTANTS_CONFIG_FILENAME_FORMAT)
    examples = _examples(reader.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL)))
    return serialize.ExportedProgramDeserializer().deserialize(description, weights, stored, examples)


def _read_old_form(archive: zipfile.ZipFile) -> ExportedProgram:
    """As torch 2.7 wrote it."""
    description = _description(archive.read(_OLD_PROGRAM))
    weights = _unpickled(archive.read("serialized_state_dict.pt"), dict, "its weights")
    stored = _unpickled(archive.read("serialized_constants.pt"), dict, "its constants")
    examples = _examples(archive.read("serialized_example_inputs.pt"))
    return serialize.ExportedProgramDeserializer().deserialize(description, weights, stored, examples)


def _description(data: bytes) -> schema.ExportedProgram:
    description: schema.ExportedProgram = serialize._dict_to_dataclass(schema.ExportedProgram, json.loads(data))
    description.guards_code = []  # They are Python source, and with fixed shapes there is nothing for them to check.
    check_description(description)
    return description


def _examples(data: bytes) -> Any:
    """None if they are objects of the user's classes, such as named tuples. The program has their shapes anyway."""
    with contextlib.suppress(HoldsCode):
        return _unpickled(data, tuple, "its example inputs")
    return None


def _tensors(reader: PT2ArchiveReader, folder: str, config_format: str) -> dict[str, torch.Tensor]:
    one_pickle = f"{folder}{_MODEL}.pt"
    if one_pickle in reader.get_file_names():  # as torch 2.8 wrote them
        return dict(_unpickled(reader.read_bytes(one_pickle), dict, one_pickle))
    listed = json.loads(reader.read_string(config_format.format(_MODEL)))
    flat: dict[str, torch.Tensor] = {}  # Tied weights share a member.
    tensors = {}
    for name, payload in serialize._dict_to_dataclass(schema.PayloadConfig, listed).config.items():
        member = folder + payload.path_name
        if payload.use_pickle or payload.tensor_meta is None:
            tensors[name] = _unpickled(reader.read_bytes(member), torch.Tensor, name)
            continue
        meta = payload.tensor_meta
        if member not in flat:
            flat[member] = _flat_tensor(reader.read_bytes(member), serialize.deserialize_scalar_type(meta.dtype))
        sizes = serialize.deserialize_size(meta.sizes)
        if flat[member].numel():
            offset = serialize.deserialize_storage_offset(meta.storage_offset)
            tensor = flat[member].as_strided(sizes, serialize.deserialize_stride(meta.strides), offset)
        elif 0 in sizes:
            tensor = flat[member].reshape(sizes)
        else:
            raise ValueError(f"it has no values for {name}")
        if payload.is_param:
            tensor = torch.nn.Parameter(tensor, meta.requires_grad)
        tensors[name] = tensor
    return tensors


def _flat_tensor(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _unpickled(data: bytes, kind: type, what: str) -> Any:
    """With PyTorch's restricted unpickler, which makes only tensors and plain containers."""
    if not data and kind is dict:
        return {}
    try:
        value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # It has many errors for a pickle that is not of its own making.
        raise HoldsCode(f"pickled Python objects in {what}") from error
    if not isinstance(value, kind):  # The deserializer would unpickle bytes once more, without restriction.
        raise HoldsCode(f"pickled Python objects in {what}")
    return value
