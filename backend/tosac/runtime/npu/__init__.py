"""A functional model of the Ethos-U55, U65 and U85: it runs a command stream, one whole operation after another."""

from tosac.runtime.npu.errors import StreamError
from tosac.runtime.npu.model import FunctionalModel

__all__ = ["FunctionalModel", "StreamError"]
