"""`tosac.load`."""

from pathlib import Path

from tosac.api.compiled import Compiled
from tosac.api.compiled_methods import CompiledMethods
from tosac.api.surroundings import guarded
from tosac.runtime.bundle import Bundle


@guarded()
def load(path: str | Path) -> Compiled | CompiledMethods:
    """Reads a bundle that `save` or `tosac compile` wrote."""
    bundle = Bundle.load(path)
    return CompiledMethods(bundle) if bundle.manifest.methods else Compiled(bundle)
