"""What a bundle records of its making: the tools' versions, and a checksum of each file."""

import hashlib
import importlib.metadata
import json
from collections.abc import Mapping
from typing import Any

from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import MANIFEST, Checksum, Manifest

_DIGEST = "manifest_sha256"
_TEXTS = (".c", ".h", ".txt", ".mlir")


def tool_versions(manifest: Manifest) -> dict[str, str]:
    packages = {"tosac": "tosac", "torch": "torch"}
    if manifest.has_command_streams:
        packages["vela"] = "ethos-u-vela"
    return {tool: importlib.metadata.version(package) for tool, package in packages.items()}


def checksum_of(data: bytes) -> Checksum:
    return Checksum(size=len(data), sha256=hashlib.sha256(data).hexdigest())


def manifest_bytes(manifest: Manifest) -> bytes:
    """With a digest of its own content, by which a later save knows whether it was edited."""
    digest = _digest_of(json.loads(manifest.to_bytes()))
    return manifest.model_copy(update={_DIGEST: digest}).to_bytes()


def _digest_of(fields: Mapping[str, Any]) -> str:
    content = {key: value for key, value in fields.items() if key != _DIGEST}
    return checksum_of(json.dumps(content, sort_keys=True).encode()).sha256


def is_edited(name: str, data: bytes, manifest: Mapping[str, Any]) -> bool:
    """Whether a file may differ from what was saved. `manifest` is the JSON of any release."""
    if name == MANIFEST:
        return _DIGEST in manifest and manifest[_DIGEST] != _digest_of(manifest)
    match manifest.get("checksums"):
        case dict(checksums) if isinstance(checksums.get(name), dict):
            as_written = (data, data.replace(b"\r\n", b"\n"))  # Git may have changed the line ends.
            return all(checksum_of(each).sha256 != checksums[name].get("sha256") for each in as_written)
    return name.endswith(_TEXTS)  # The first bundles have no checksums, so any text of theirs may have been edited.


def check_files(manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """The first bundles have no checksums, and pass."""
    for name, recorded in manifest.checksums.items():
        if name not in files:
            raise TosacError(f"The manifest has a checksum for {name}, but does not list it. Compile the model again.")
        found = checksum_of(files[name])
        if (found.size, found.sha256) == (recorded.size, recorded.sha256):
            continue
        if checksum_of(files[name].replace(b"\r\n", b"\n")).sha256 == recorded.sha256:
            raise TosacError(
                f"The line ends in {name} have been changed, as Git does on Windows. "
                "Mark the bundle's files as `-text` in .gitattributes and check them out again."
            )
        sizes = f"it has {found.size} bytes, not {recorded.size}"
        how = "its checksum differs" if found.size == recorded.size else sizes
        raise TosacError(
            f"{name} is damaged, edited or from another compile: {how}. Copy the bundle or compile it again."
        )
