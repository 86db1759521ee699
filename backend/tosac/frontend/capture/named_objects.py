"""Finding what the user names as `package.module:name` or `file.py:name`."""

import importlib
import importlib.util
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tosac_schemas.errors import TosacError


def find_object(location: str, name: str, purpose: str) -> Any:
    """`purpose` says what kind of function is wanted. Errors of the user's own code pass through."""
    file = Path(location).expanduser() if location.endswith(".py") else None
    if file and not file.is_file():
        raise TosacError(f"There is no file {file}. Check the path before the colon.")
    # These stay on the path, as they would under `python file.py`: forward() may import its neighbours later.
    for folder in (Path.cwd(), *([file.resolve().parent] if file else [])):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    module = _import_file(file) if file else importlib.import_module(location)
    if not hasattr(module, name.partition(".")[0]):
        raise TosacError(f"{location} has no {name}. Name a function in it that {purpose}.")
    return operator.attrgetter(name)(module)


def _import_file(file: Path) -> ModuleType:
    # A name of its own, so that a file called types.py or model.py displaces no module that is already loaded.
    spec = importlib.util.spec_from_file_location(f"_tosac_factory_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
