"""Python's many kinds of object that can be written to, each read and written as a dict."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

Contents = Mapping[Any, Any]


class Holder(Protocol):
    def read(self) -> Contents: ...

    def write(self, contents: Contents) -> None: ...


class Items:
    """A dict, a list, a deque, a set or a bytearray."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def read(self) -> Contents:
        if isinstance(self.container, dict):
            return dict(self.container.items())
        return dict(enumerate(self.container))

    def write(self, contents: Contents) -> None:
        self.container.clear()
        if isinstance(self.container, dict):
            for key, value in contents.items():
                self.container[key] = value
        elif isinstance(self.container, set):
            self.container.update(contents.values())
        else:
            self.container.extend(contents.values())

    @property
    def is_a_sequence(self) -> bool:
        return isinstance(self.container, list | deque)


class Global:
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace = namespace
        self._name = name

    def read(self) -> Contents:
        if self._name not in self._namespace:
            return {}
        return {self._name: self._namespace[self._name]}

    def write(self, contents: Contents) -> None:
        if contents:
            self._namespace.update(contents)
        else:
            self._namespace.pop(self._name, None)


class Slots:
    """Attributes that lie in no dict: an object's `__slots__`, or the contents of a closure's cell."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self._owner = owner
        self._names = list(names)

    def read(self) -> Contents:
        contents = {}
        for name in self._names:
            try:
                contents[name] = object.__getattribute__(self._owner, name)
            except (AttributeError, ValueError):  # It has no value yet.
                continue
        return contents

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self._owner, name)
        for name, value in contents.items():
            object.__setattr__(self._owner, name, value)


class ClassAttributes:
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def read(self) -> Contents:
        return {name: value for name, value in vars(self._kind).items() if not name.startswith("__")}

    def write(self, contents: Contents) -> None:
        present = self.read()
        for name in present.keys() - contents.keys():
            delattr(self._kind, name)
        for name, value in contents.items():
            if name not in present or present[name] is not value:
                setattr(self._kind, name, value)


def put(holder: Holder, contents: Contents) -> None:
    """Writes only if something differs, so that what the model never touches is not touched here either."""
    present = holder.read()
    has_the_keys = list(present) == list(contents)
    if not has_the_keys or any(present[key] is not value for key, value in contents.items()):
        holder.write(contents)


def part_of(value: Any, keys: Iterable[Any]) -> Any:
    for key in keys:
        value = value[key] if isinstance(value, dict | list | deque | tuple) else getattr(value, key)
    return value


def with_part(value: Any, keys: tuple[Any, ...], part: Any) -> Any:
    """`value` with `part` in that place. It is the same object, unless it is a tuple."""
    if not keys:
        return part
    key = keys[0]
    child = with_part(part_of(value, [key]), keys[1:], part)
    if isinstance(value, tuple):
        items = [*value[:key], child, *value[key + 1 :]]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict | list | deque):
        value[key] = child
    else:
        object.__setattr__(value, key, child)
    return value
