"""What the results of `verify` and of `validate_on_device` have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Verdict(ABC):
    @property
    @abstractmethod
    def passed(self) -> bool: ...

    @abstractmethod
    def _lines(self) -> Iterator[str]: ...

    def __bool__(self) -> bool:
        """So that `assert compiled.verify(data)` means what it says."""
        return self.passed

    def to_json(self) -> dict[str, Any]:
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        return {"passed": self.passed, **fields}

    def __repr__(self) -> str:
        return "\n".join(self._lines())
