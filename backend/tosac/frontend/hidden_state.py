"""Finding state that a module keeps in plain attributes. torch.export would freeze it at its first value.

Many modules write to an attribute without harm, as a cache or a record. So a copy is run, and an attribute counts as
state only if putting its new value into a fresh copy changes the result.
"""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tosac.frontend.copies import call, copy_of
from tosac.frontend.rebinding import write_in_place
from tosac_schemas.errors import TosacError

_PYTORCHS_OWN = frozenset(vars(nn.Module()))
_DEEPEST = 6
_FIRST_SEED = 1
_LATER_COUNTS = (1, 2, 3, 100_003)  # A counter may matter only at some of its values.


def expose_hidden_state(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], depth: int = 0) -> None:
    """Makes a buffer of each such attribute that is a tensor of fixed shape. The caller must undo that.

    The user's own modules lie `depth` names below `module`.
    """

    probe = _Probe(module, args, kwargs)

    def hidden() -> dict[str, Any]:
        with contextlib.suppress(Exception):  # Export will say what is wrong with a model that does not run.
            return probe.state()
        return {}

    names = hidden()
    while movable := [name for name, later in names.items() if _is_alike(_attributes(module).get(name), later)]:
        for owner, _, attribute in (name.rpartition(".") for name in movable):
            holder = module.get_submodule(owner)
            holder.register_buffer(attribute, vars(holder).pop(attribute).detach().clone())
        names = hidden()
    if buffers := [name for name in names if name in _buffers(module)]:
        raise TosacError(
            f"The model keeps state between calls in {', '.join(buffers)}, whose shape or dtype changes. Give each "
            "such buffer a fixed shape and dtype from the start, or pass it in and return it."
        )
    if names:
        listed = ", ".join(name.split(".", depth)[-1] for name in names)
        raise TosacError(
            f"The model keeps state between calls in the plain attribute{'s' * (len(names) > 1)} {listed}, "
            "which would stay at the first value for ever. Keep it in a tensor of a fixed shape from "
            "register_buffer, or pass it in and return it."
        )
    if probe.rebound:
        write_in_place(module, probe.rebound)


class _Probe:
    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._module, self._inputs = module, (args, kwargs)
        self.rebound: list[str] = []  # the buffers that `state` saw replaced by tensors like them

    def state(self) -> dict[str, Any]:
        """The attributes that matter, and the buffers that do and change their type, each with a later value."""
        if (used := copy_of(self._module)) is None:
            return {}
        held = _buffers(used)
        self._call(used, seed=_FIRST_SEED)
        replaced = {name: value for name, value in _buffers(used).items() if value is not held.get(name)}
        self.rebound = [name for name, value in replaced.items() if _is_alike(held.get(name), value)]
        for name, buffer in self._module.named_buffers():  # What a plain object shares with a buffer is not hidden.
            held[name].data = buffer.data.clone()
        before, after = _attributes(self._module), _attributes(used)
        written = {name: value for name, value in after.items() if name not in before or not _same(before[name], value)}
        written |= {name: value for name, value in replaced.items() if name not in self.rebound}
        if not written:
            return {}
        counters = {name: value for name, value in written.items() if type(value) is type(before.get(name)) is int}
        unchanged = self._result_with({})
        for count in _LATER_COUNTS if counters else (1,):
            values = written | {name: before[name] + count * (value - before[name]) for name, value in counters.items()}
            if not _same(self._result_with(values), unchanged):
                alone = {name: self._result_with({name: value}) for name, value in values.items()}
                culprits = [name for name, result in alone.items() if result and not _same(result, unchanged)]
                return {name: values[name] for name in culprits or values}
        return {}

    def _result_with(self, values: Mapping[str, Any]) -> list[Tensor] | None:
        """Of a fresh copy. None if it fails."""
        fresh, holder = copy_of(self._module), nn.Module()
        vars(holder)["values"] = values  # The call may write to the values too, so it gets copies of them.
        copies = copy_of(holder)
        assert fresh is not None and copies is not None
        for name, value in vars(copies)["values"].items():
            owner, _, attribute = name.rpartition(".")
            part = fresh.get_submodule(owner)
            (part._buffers if attribute in part._buffers else vars(part))[attribute] = value
        with contextlib.suppress(Exception):
            return self._call(fresh, seed=_FIRST_SEED + 1)
        return None

    def _call(self, module: nn.Module, seed: int) -> list[Tensor]:
        """With noise on the example, which is often all zeros and would then leave a state at zero too."""
        generator = torch.Generator().manual_seed(seed)

        def noisy(x: Tensor) -> Tensor:
            return x + torch.rand(x.shape, generator=generator).to(x.dtype) if x.is_floating_point() else x.clone()

        args, kwargs = tree_map_only(Tensor, noisy, self._inputs)
        if seed == _FIRST_SEED:  # Only later calls are compared, and most models need none.
            return call(module, args, kwargs)
        with torch.random.fork_rng(devices=[]):  # so that a model which draws numbers gets the same ones each time
            torch.default_generator.manual_seed(seed)
            return call(module, args, kwargs)


def _is_alike(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _buffers(module: nn.Module) -> dict[str, Any]:
    """With those that are None so far."""
    held = ((path, *item) for path, part in module.named_modules() for item in part._buffers.items())
    return {f"{path}.{name}".lstrip("."): value for path, name, value in held}


def _attributes(module: nn.Module) -> dict[str, Any]:
    held = ((path, *item) for path, part in module.named_modules() for item in vars(part).items())
    return {f"{path}.{name}".lstrip("."): value for path, name, value in held if name not in _PYTORCHS_OWN}


def _same(a: Any, b: Any, depth: int = 0) -> bool:
    """Of a value and its copy. What cannot be compared counts as the same."""
    if a is b or depth > _DEEPEST or isinstance(a, nn.Module | nn.Parameter):
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _is_alike(a, b) and torch.allclose(a.to_dense(), b.to_dense(), rtol=1e-5, atol=1e-7, equal_nan=True)
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return bool(a.tobytes() == b.tobytes())
    if isinstance(a, int | float | str | bytes | set):
        return bool(a == b)
    if isinstance(a, Mapping):
        return _same(list(a.items()), list(b.items()), depth)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(_same(x, y, depth + 1) for x, y in zip(a, b, strict=True))
    return _same(getattr(a, "__dict__", None), getattr(b, "__dict__", None), depth)
