"""The process's random generators, which a model or a CPU operator may draw from."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = tuple[Any, Any, Any]


def random_state() -> RandomState:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def set_random_state(state: RandomState) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


def is_the_only_thread() -> bool:
    """Daemons do not count: notebooks and progress bars always have some."""
    return all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Unless another thread may have drawn numbers meanwhile, since it would then get the same ones again."""
    state = random_state() if is_the_only_thread() else None
    try:
        yield
    finally:
        if state and is_the_only_thread():
            set_random_state(state)
