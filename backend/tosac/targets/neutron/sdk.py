"""The call to NXP's converter, which a child process makes."""

import sys
from typing import Any

_ENTRY_POINTS = {"neutron_compiler": "compileModel", "neutron_converter": "convertModel"}  # the newer name first


def _from_sdk(name: str) -> Any:
    """As `from eiq_neutron_sdk import name`, which finds an attribute or a submodule, but None if there is neither."""
    return getattr(__import__("eiq_neutron_sdk", fromlist=[name]), name, None)


def convert_with_sdk(model: bytes, part: str, fetches_constants: bool) -> bytes:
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
    if fetches_constants:
        context.compilationOpts.fetchConstantsToSRAM = True
    return bytes(getattr(converter, _ENTRY_POINTS[name])(list(model), context))
