"""Run PyTorch's tracer and the user's code without leaving a mark on the process or on the user's module."""

import copy
import io
import logging
import random
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# torch.export is not thread-safe, and neither is swapping any of the global state below.
TRACING_LOCK = threading.RLock()


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hold the lock, keep the random state, and drop torch's warnings, logs and the graphs it prints on failure."""
    with TRACING_LOCK, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        state, level = _random_state(), logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)
            _set_random_state(state)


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
    with TRACING_LOCK:
        private = _random_state()
    iterator = None
    while True:
        with TRACING_LOCK:
            public = _random_state()
            _set_random_state(private)
            try:
                iterator = iter(items) if iterator is None else iterator
                item = next(iterator)
            except StopIteration:
                return
            finally:
                private = _random_state()
                _set_random_state(public)
        yield item


def _identities(container: Any) -> list[int]:
    return [id(item) for item in (container.values() if isinstance(container, dict) else container)]


def _random_state() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_random_state(state: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])
