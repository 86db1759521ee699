"""Run PyTorch's tracer and the user's code without leaving a mark on the process or on the user's module."""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from tosac.frontend.silence import silenced
from tosac.ir.randomness import is_the_only_thread, random_state, random_state_kept, set_random_state

T = TypeVar("T")

# torch.export is not thread-safe, and neither is swapping any of the global state below.
TRACING_LOCK = threading.RLock()


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hold the lock, keep the random state, and drop torch's warnings, logs and the graphs it prints on failure."""
    with TRACING_LOCK, silenced(), random_state_kept(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def attributes_restored(model: torch.nn.Module) -> Iterator[None]:
    """Undo what `forward` assigns to its modules or adds to their lists, dicts and sets, and what it writes to buffers.

    Export writes to the real buffer if the model reaches it through a plain object, such as a key-value cache.
    """
    writable = (each for each in model.buffers() if not torch.nn.parameter.is_lazy(each) and not each.is_inference())
    buffers = [(buffer, buffer._version, buffer.detach().clone()) for buffer in writable]
    attributes = [vars(module) for module in model.modules()]
    containers = [value for held in attributes for value in held.values() if isinstance(value, list | dict | set)]
    saved: list[tuple[Any, Any]] = [(container, copy.copy(container)) for container in [*attributes, *containers]]
    try:
        yield
    finally:
        for buffer, version, values in buffers:
            if buffer._version != version:
                buffer.data.copy_(values)
        for container, contents in saved:
            if _identities(container) != _identities(contents):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)


def with_private_randomness(items: Iterable[T]) -> Iterator[T]:
    """Iterate on a fork of the random state. The fork carries on between items, or each would draw the same numbers."""
    if not is_the_only_thread():  # The others would draw from the fork too, and then draw those numbers again.
        yield from items
        return
    with TRACING_LOCK:
        private = random_state()
    iterator = None
    while True:
        with TRACING_LOCK:
            public = random_state()
            set_random_state(private)
            try:
                iterator = iter(items) if iterator is None else iterator
                item = next(iterator)
            except StopIteration:
                return
            finally:
                private = random_state()
                set_random_state(public)
        yield item


def _identities(container: Any) -> list[int]:
    return [id(item) for item in (container.values() if isinstance(container, dict) else container)]
