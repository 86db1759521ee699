"""What a bundle records of its making: the tools' versions, and a checksum of each file."""

import hashlib
import importlib.metadata
from collections.abc import Mapping

from tosac_schemas.errors import TosacError
from tosac_schemas.manifest import Checksum, Manifest


def tool_versions(manifest: Manifest) -> dict[str, str]:
    packages = {"tosac": "tosac", "torch": "torch"}
    if manifest.has_command_streams:
        packages["vela"] = "ethos-u-vela"
    return {tool: importlib.metadata.version(package) for tool, package in packages.items()}


def checksum_of(data: bytes) -> Checksum:
    return Checksum(size=len(data), sha256=hashlib.sha256(data).hexdigest())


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
