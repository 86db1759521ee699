"""What stops the functional model."""

from tosac_schemas.errors import TosacError


class StreamError(TosacError):
    """A command stream is damaged, or asks for something that has no defined result."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The command stream cannot run: {self.reason}."


def expect(holds: object, reason: str) -> None:
    if not holds:
        raise StreamError(reason)


def not_modelled(what: str) -> StreamError:
    return StreamError(f"it uses {what}, which the functional model does not know")


def expect_known(holds: object, what: str) -> None:
    if not holds:
        raise not_modelled(what)
