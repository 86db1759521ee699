"""Compile PyTorch models for small NPUs.

Names load on first use, so that the command line can answer without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tosac.api.compiled import Compiled, load
    from tosac.api.compiling import compile, compile_all
    from tosac.frontend.registry import register_decomposition
    from tosac.partitioner import Partitioner, to_backend
    from tosac.runtime.simulator import register_kernel
    from tosac.targets.settings import VelaOptions
    from tosac_schemas.errors import TosacError, TosacWarning, TosaValueError
    from tosac_schemas.specification import TosaSpecification
    from tosac_schemas.tosa import get_registered_tosa_ops, register_fake_tosa_op

_MODULES = {
    "tosac.api.compiling": ("compile", "compile_all"),
    "tosac.frontend.registry": ("register_decomposition",),
    "tosac.partitioner": ("Partitioner", "to_backend"),
    "tosac.api.compiled": ("Compiled", "load"),
    "tosac.runtime.simulator": ("register_kernel",),
    "tosac.targets.settings": ("VelaOptions",),
    "tosac_schemas.errors": ("TosaValueError", "TosacError", "TosacWarning"),
    "tosac_schemas.specification": ("TosaSpecification",),
    "tosac_schemas.tosa": ("get_registered_tosa_ops", "register_fake_tosa_op"),
}

__all__ = [
    "Compiled",
    "Partitioner",
    "TosaSpecification",
    "TosaValueError",
    "TosacError",
    "TosacWarning",
    "VelaOptions",
    "compile",
    "compile_all",
    "get_registered_tosa_ops",
    "load",
    "register_decomposition",
    "register_fake_tosa_op",
    "register_kernel",
    "to_backend",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    if name in ("executorch", "pt2e"):
        return importlib.import_module(f"tosac.{name}")
    raise AttributeError(f"module 'tosac' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
