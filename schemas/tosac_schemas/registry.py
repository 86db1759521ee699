"""The one mechanism behind every extension point."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar, cast

from tosac_schemas.errors import TosacError

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")
RegisteredFunction = TypeVar("RegisteredFunction", bound=Callable[..., object])


class RegistryError(TosacError, ValueError):
    """A key that is registered twice, or not at all."""


class Registry(Mapping[Key, Entry]):
    """A mapping that refuses duplicates and explains a miss."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._entries: dict[Key, Entry] = {}
        self._lock = threading.Lock()

    def add(self, keys: Iterable[Key], entry: Entry) -> None:
        """Register `entry` under all of `keys`, or under none if one is taken."""
        added = dict.fromkeys(keys, entry)
        with self._lock:
            for key in added:
                if key in self._entries:
                    raise RegistryError(f"a {self._what} is already registered for {key}")
            self._entries.update(added)

    def entry(self, *keys: Key) -> Callable[[RegisteredFunction], RegisteredFunction]:
        """`add`, as a decorator."""

        def register(function: RegisteredFunction) -> RegisteredFunction:
            self.add(keys, cast(Entry, function))
            return function

        return register

    def require(self, key: Key, related: Callable[[Key], bool] = lambda _: True) -> Entry:
        """The entry for `key`. A miss lists the `related` keys that exist."""
        if key not in self._entries:
            known = ", ".join(sorted(str(other) for other in self._entries if related(other))) or "none"
            raise RegistryError(f"no {self._what} is registered for {key}; registered: {known}")
        return self._entries[key]

    def __getitem__(self, key: Key) -> Entry:
        return self._entries[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(tuple(self._entries))

    def __len__(self) -> int:
        return len(self._entries)
