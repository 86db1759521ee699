"""A module's method other than `forward`, as a module that export takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


class EntryPoint(NamedTuple):
    owner: nn.Module
    function: Callable[..., Any] | None  # unless it is the module's own call

    @classmethod
    def of(cls, source: object) -> "EntryPoint | None":
        if isinstance(source, nn.Module):
            return cls(source, None)
        if inspect.ismethod(source) and isinstance(source.__self__, nn.Module):
            return cls(source.__self__, None if source == source.__self__.forward else source.__func__)
        return None

    def as_module(self) -> nn.Module:
        """It has the owner's very attributes, so its layers and buffers keep their names, and a write reaches both."""
        function, kind = self.function, type(self.owner)
        if function is None:
            return self.owner

        own = {name: value for name, value in vars(self.owner).items() if name == "forward"}

        @functools.wraps(function)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # It may call the real `forward`, and must not find a wrapper of this one that tracing has put in its place.
            attributes = vars(module)
            wrapper = attributes.pop("forward", None)
            attributes.update(own)
            try:
                return function(_seen_as(kind, module), *args, **kwargs)
            finally:
                attributes.update({"forward": wrapper} if wrapper else {})

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """Without the owner's hooks, which are for its `forward`, but through any wrapper that tracing adds."""
            is_wrapped = vars(module).get("forward") is not own.get("forward")
            return module.forward(*args, **kwargs) if is_wrapped else forward(module, *args, **kwargs)

        methods = {"forward": forward, "__call__": call, "__module__": kind.__module__}
        return _seen_as(type(kind.__name__, (kind,), methods), self.owner)


def _seen_as(kind: type[Module], module: nn.Module) -> Module:
    view = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(module))
    return view
