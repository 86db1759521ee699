"""The script that calls NXP's converter: neutron_child.py PART SOURCE RESULT. It imports nothing of tosac's."""

import sys
from pathlib import Path
from typing import Any

_ENTRY_POINTS = {"neutron_compiler": "compileModel", "neutron_converter": "convertModel"}  # the newer name first


def _from_sdk(name: str) -> Any:
    """As `from eiq_neutron_sdk import name`, which finds an attribute or a submodule, but None if there is neither."""
    return getattr(__import__("eiq_neutron_sdk", fromlist=[name]), name, None)


def main(part: str, source: str, result: str) -> None:
    name = next(filter(_from_sdk, _ENTRY_POINTS), None)
    if name is None:
        sys.exit(f"this eiq_neutron_sdk has neither {' nor '.join(_ENTRY_POINTS)}")
    converter, library = _from_sdk(name), _from_sdk("neutron_library_utils")
    if not library.isNeutronTarget(part):  # the converter itself would crash
        sys.exit(f"this SDK has no target {part}, only {', '.join(each.name for each in library.getNeutronTargets())}")
    context = converter.CompilationContext()
    context.targetOpts = converter.getNeutronTarget(part)
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = "HoistSliceAboveTranspose,MergeTranspose"
    converted = getattr(converter, _ENTRY_POINTS[name])(list(Path(source).read_bytes()), context)
    Path(result).write_bytes(bytes(converted))


if __name__ == "__main__":
    main(*sys.argv[1:])
