"""Layers for a CMSIS solution, which list the bundle's own sources.

They name no component of the driver. That belongs to the board's layer, which starts it, and a second listing of a
component is an error.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from tosac.firmware.packages.contents import Contents

# The link-time optimizer would not find a binary file of weights.
_FLAGS = ("-ffp-contract=off", "-fno-fast-math", "-fno-lto")
_FLAGS_BY_COMPILER = {"GCC": _FLAGS, "CLANG": _FLAGS, "AC6": ("-ffp-mode=full", *_FLAGS)}


def cmsis_layers(contents: Contents) -> dict[str, bytes]:
    name = contents.name
    example = f"{name}_example.c"
    layers = {
        name: _model_layer(contents),
        f"{name}_example": {
            "description": f"An app_main that runs the self-test of {name} and one inference",
            "groups": [{"group": f"{contents.package_name} example", "files": [{"file": example}]}],
        },
    }
    if contents.validation:
        layers[f"{name}_validate"] = {
            "description": f"The device's side of tosac validate, for {name}",
            "add-path": ["../validate"],
            "groups": [{"group": f"{contents.package_name} validation", "files": _listed(sorted(contents.validation))}],
        }
    files = {f"cmsis/{stem}.clayer.yml": contents.as_yaml({"layer": layer}) for stem, layer in layers.items()}
    files[f"cmsis/{example}"] = contents.render("cmsis_example.c")
    if contents.npu:
        files[f"cmsis/{name}_regions.h"] = contents.render("regions.h")
    return files


def _model_layer(contents: Contents) -> dict[str, Any]:
    files = _listed(contents.sources)
    if contents.npu:
        files.append({"file": f"{contents.name}_regions.h", "category": "preIncludeGlobal"})
    group = {
        "group": contents.package_name,
        "optimize": "balanced",  # -O2, which the estimates assume
        "misc": [{"for-compiler": compiler, "C": list(flags)} for compiler, flags in _FLAGS_BY_COMPILER.items()],
        "files": files,
    }
    folders = {PurePosixPath("..", source).parent for source in contents.sources}
    return {
        "description": f"{contents.name}, compiled by tosac for {contents.target}",
        "add-path": sorted(map(str, folders)),
        "misc": [{"for-compiler": "GCC", "Library": ["-lm"]}],
        "groups": [group],
    }


def _listed(paths: Sequence[str]) -> list[dict[str, str]]:
    return [{"file": f"../{path}"} for path in paths]
