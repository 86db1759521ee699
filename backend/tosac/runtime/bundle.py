"""A bundle in memory, and its way to and from a folder."""

import contextlib
import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tosac.runtime.disk import as_path
from tosac.runtime.folder import locked, read_member, write_folder
from tosac.runtime.seal import check_files, checksum_of, manifest_bytes, tool_versions
from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import MANIFEST, Manifest

if TYPE_CHECKING:
    import torch

_RAW = "bytes."  # NumPy lacks some of PyTorch's dtypes, so such a tensor's key is "bytes.DTYPE.KEY"


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    files: Mapping[str, bytes]

    def with_fields(self, **fields: Any) -> "Bundle":
        return Bundle(self.manifest.model_copy(update=fields), self.files)

    def with_notes(self, *notes: str) -> "Bundle":
        return self.with_fields(notes=(*self.manifest.notes, *notes))

    def with_files(self, files: Mapping[str, bytes]) -> "Bundle":
        every = {**self.files, **files}
        return Bundle(self.with_fields(files=tuple(every)).manifest, every)

    def with_warnings(self, *warnings: str) -> "Bundle":
        return self.with_fields(warnings=(*self.manifest.warnings, *warnings))

    def with_partition_files(self, kind: str, contents: Sequence[bytes]) -> "Bundle":
        """One more for each partition."""
        files = {f"partition{number}.{kind}": data for number, data in enumerate(contents)}
        pairs = zip(self.manifest.partitions, files, strict=True)
        partitions = (each.model_copy(update={"files": {**each.files, kind: name}}) for each, name in pairs)
        return self.with_fields(partitions=tuple(partitions)).with_files(files)

    def files_of(self, partition: int) -> dict[str, bytes]:
        """By kind."""
        return {kind: self.files[name] for kind, name in self.manifest.partitions[partition].files.items()}

    def of_method(self, name: str) -> "Bundle":
        manifest = self.manifest.of_method(name)
        return Bundle(manifest, {file: self.files[file] for file in manifest.files})

    def sealed(self) -> "Bundle":
        checksums = {name: checksum_of(data) for name, data in self.files.items()}
        return self.with_fields(versions=tool_versions(self.manifest), checksums=checksums)

    def save(self, path: str | Path, inputs: Collection[Path] = ()) -> None:
        """`inputs` are the files that it was made from, which it must not replace."""
        write_folder(path, {**self.files, MANIFEST: manifest_bytes(self.manifest)}, inputs)

    @classmethod
    def load(cls, path: str | Path) -> "Bundle":
        folder = as_path(path)
        folder = folder.parent if folder.name == MANIFEST else folder
        with contextlib.suppress(TosacError):  # A lock is a write to the folder, so a sound bundle is read without.
            return cls._read(folder)
        if not folder.is_dir():
            return cls._read(folder)
        with locked(folder):  # a save may have been under way
            return cls._read(folder)

    @classmethod
    def _read(cls, folder: Path) -> "Bundle":
        manifest = Manifest.from_bytes(text := read_member(folder, MANIFEST))
        files = {name: read_member(folder, name) for name in manifest.files}
        check_files(manifest, files)
        if not manifest.checksums and read_member(folder, MANIFEST) != text:
            raise TosacError(f"{folder} changed while it was read. Load it again.")
        return cls(manifest, files)

    def initial_states(self) -> "dict[int, torch.Tensor]":
        """By their slots."""
        constants = self.constants()
        return {state.input: constants[state.initial] for state in self.manifest.program.states}

    def constants(self) -> "dict[str, torch.Tensor]":
        name = self.manifest.program.constants
        return _unpack_tensors(self.files[name], name) if name else {}


def pack_tensors(tensors: "Mapping[str, torch.Tensor]") -> bytes:
    """An .npz file. Equal tensors give equal bytes."""
    import torch

    arrays: dict[str, Any] = {}
    for key, tensor in tensors.items():
        if key in ("file", "allow_pickle"):  # np.savez takes these for its own arguments.
            raise TosacError(f"NumPy cannot save an array named {key!r}. Rename that output, or use --json.")
        tensor = tensor.detach().to_dense().resolve_conj().contiguous()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
            key = f"{_RAW}{str(tensor.dtype).removeprefix('torch.')}.{key}"
            tensor = tensor.unsqueeze(-1).view(torch.uint8)
        arrays[key] = tensor.numpy()
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _unpack_tensors(data: bytes, name: str) -> "dict[str, torch.Tensor]":
    import torch

    tensors = {}
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            for key in archive.files:
                tensor = torch.from_numpy(archive[key])
                if key.startswith(_RAW):
                    _, dtype, key = key.split(".")
                    tensor = tensor.view(vars(torch)[dtype]).squeeze(-1)
                tensors[key] = tensor
    except Exception as error:  # NumPy, zipfile and zlib each have errors of their own for damaged bytes.
        raise TosacError(f"{name} is damaged: {error}. Compile the model again.") from None
    return tensors
