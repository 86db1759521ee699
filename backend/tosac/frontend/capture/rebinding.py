"""Writes that export would lose, turned into writes to buffers.

torch.export drops `self.hidden = cell(x, self.hidden)` in a submodule. In the root it becomes a write that changes the
old value too, which the model may still return or move to another buffer. It also drops an assignment to `.data`, and
takes a tensor in a container or a plain object for a constant.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tosac.frontend.capture.holders import part_of, with_part
from tosac.frontend.capture.snapshots import VariablePlace

GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_LINKS = "_tosac_links"


class BufferLink:
    """A buffer that stands for the tensor at `keys` within an attribute of the same module."""

    def __init__(self, buffer: str, attribute: str, keys: tuple[Any, ...]) -> None:
        self.buffer = buffer
        self.attribute = attribute
        self.keys = keys

    def read(self, owner: nn.Module) -> Any:
        return part_of(getattr(owner, self.attribute), self.keys)

    def point_at_buffer(self, owner: nn.Module) -> None:
        attributes = vars(owner)
        attributes[self.attribute] = with_part(attributes[self.attribute], self.keys, getattr(owner, self.buffer))


def links_of(module: nn.Module) -> tuple[BufferLink, ...]:
    links: tuple[BufferLink, ...] = vars(module).get(_LINKS, ())
    return links


def add_link(module: nn.Module, link: BufferLink) -> None:
    vars(module)[_LINKS] = (*links_of(module), link)
    link.point_at_buffer(module)


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


class _Redirection(TorchFunctionMode):
    """After `a.data = b`, each use of `a` is one of `b`."""

    def __init__(self) -> None:
        super().__init__()
        self._targets: dict[int, tuple[Tensor, Tensor]] = {}  # with the tensor itself, to keep its id from reuse

    def redirect(self, tensor: Tensor, target: Tensor) -> None:
        self._targets[id(tensor)] = (tensor, target)

    def current(self, tensor: Tensor) -> Tensor:
        return self._targets.get(id(tensor), (tensor, tensor))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == SET_DATA:
            return self.redirect(args[0], self.current(args[1]))
        args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs or {}))
        if func == GET_DATA:
            return args[0].view_as(args[0])
        return func(*args, **kwargs)


def write_in_place(model: nn.Module, buffers: Sequence[str], scratch: Sequence[VariablePlace], uses_data: bool) -> None:
    """Makes `forward` end by copying the new values into those buffers and all linked ones. The caller must undo that.

    The model also writes to the tensors at `scratch`, but no later call depends on that, so it is given copies.
    """
    forward = model.forward
    assigned = [owner_of(model, name) for name in buffers]
    links = [(owner, link) for owner in model.modules() for link in links_of(owner)]

    @functools.wraps(forward)
    def writing(*args: Any, **kwargs: Any) -> Any:
        redirection = _Redirection()
        for variable, keys in scratch:
            tensor = part_of(getattr(*owner_of(model, variable.name)), keys)
            redirection.redirect(tensor, tensor.clone())
        for owner, link in links:
            link.point_at_buffer(owner)
        entering = [getattr(owner, name) for owner, name in assigned]
        with redirection if uses_data or scratch else contextlib.nullcontext():
            results = tree_map_only(Tensor, Tensor.clone, forward(*args, **kwargs))
        # All are read before any is written, since one may have moved to the place of another.
        leaving = [redirection.current(getattr(owner, name)).clone() for owner, name in assigned]
        moved = []
        for owner, link in links:
            value = redirection.current(link.read(owner))
            if value is not getattr(owner, link.buffer):
                moved.append((getattr(owner, link.buffer), value.clone()))
        for buffer, value in moved:
            buffer.copy_(value)
        for (owner, name), buffer, value in zip(assigned, entering, leaving, strict=True):
            buffer.copy_(value)
            setattr(owner, name, value)  # Export repeats the root's last assignment, which must then be this one.
        return results

    vars(model)["forward"] = writing
