"""`tosac.load`."""

import os
from pathlib import Path

from tosac.api.compiled import Compiled
from tosac.api.compiled_methods import CompiledMethods
from tosac.api.surroundings import guarded
from tosac.runtime.bundle import Bundle
from tosac_schemas.errors import TosacError


@guarded()
def load(path: str | Path) -> Compiled | CompiledMethods:
    """Reads a bundle that `save` or `tosac compile` wrote."""
    if not isinstance(path, str | os.PathLike):
        raise TosacError(f"load takes the path of a bundle's folder, not a {type(path).__name__}.")
    bundle = Bundle.load(path)
    return CompiledMethods(bundle) if bundle.manifest.methods else Compiled(bundle)
