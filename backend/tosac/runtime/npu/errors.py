"""What stops the functional model."""

from tosac_schemas.errors import TosacError


class StreamError(TosacError):
    """A command stream is damaged, or asks for something that has no defined result."""


def not_modelled(what: str) -> StreamError:
    return StreamError(f"it uses {what}, which the functional model does not know")
