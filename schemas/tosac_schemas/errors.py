"""The errors that tosac raises on purpose. Any other exception is a bug."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class TosacError(Exception):
    """Something the user can put right. The message says what is wrong and what to do."""


class Unsupported(TosacError):
    """An operator that the target cannot take. The partitioner catches this, and only this."""

    expandable = True  # False if simpler operators would run, but give a poor result

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class TosaValueError(Unsupported, ValueError):
    """Arguments that the TOSA specification forbids."""

    def __init__(self, message: str, op: str | None = None) -> None:
        super().__init__(f"{op}: {message}" if op else message)
        self.op = op


class WrongResult(TosacError):
    """A check found that what was built does not compute the model."""


class OutOfMemory(TosacError, MemoryError):
    def __str__(self) -> str:
        return "Out of memory. Use a smaller model, or smaller inputs."


def is_out_of_memory(error: BaseException | None) -> bool:
    """Or was raised because of that. PyTorch's allocator raises a plain RuntimeError."""
    while error is not None:
        words = str(error) if isinstance(error, RuntimeError) else ""
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in words or "bad_alloc" in words:
            return True
        error = error.__cause__
    return False


class TosacWarning(UserWarning):
    """The model compiled, but the result is probably not what the user wants."""


class DataWarning(TosacWarning):
    """Some of the data for a run or a verification was not used. No report holds that."""


def require(holds: object, reason: str, advice: str = "") -> None:
    if not holds:
        raise Unsupported(reason, advice)


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence with a space before it, or nothing."""
    return "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1, cutoff))


def naming_method(name: str, error: TosacError) -> TosacError:
    """Says which of several methods an error is about. A model's only entry point has no name."""
    return TosacError(f"In the method {name}: {error}") if name else error


@contextlib.contextmanager
def in_method(name: str) -> Iterator[None]:
    try:
        yield
    except TosacError as error:
        if not name:
            raise
        raise naming_method(name, error) from error
