"""A partitioner for ExecuTorch's export flow, and a way to run what it lowers on the host."""

import importlib.util

if importlib.util.find_spec("executorch") is None:
    raise ModuleNotFoundError('tosac.executorch needs ExecuTorch: pip install "tosac[executorch]"', name="executorch")

from tosac.executorch.host import on_host
from tosac.executorch.partitioner import Partitioner

__all__ = ["Partitioner", "on_host"]
