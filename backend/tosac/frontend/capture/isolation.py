"""Run PyTorch's tracer and the user's code without leaving a mark on the process or on the user's module."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from tosac.frontend.capture.silence import silenced
from tosac.frontend.capture.snapshots import Snapshot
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
    """Undo what `forward` writes, wherever that is. Export has stand-ins for the parameters, so they are not saved.

    Export writes to the real buffer if the model reaches it through a plain object, such as a key-value cache.
    """
    snapshot = Snapshot(model, with_parameters=False)
    try:
        yield
    finally:
        snapshot.restore()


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
