"""What every entry point needs of the program around it, and what it says when memory runs out."""

import contextlib
from collections.abc import Iterator

import torch

from tosac.runtime.child import end_idle_children
from tosac_schemas.errors import OutOfMemory, is_out_of_memory


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """The caller's autocast would put bfloat16 into calibration and into the CPU's operators."""
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    except KeyboardInterrupt:
        end_idle_children()
        raise
    except Exception as error:
        if isinstance(error, OutOfMemory) or not is_out_of_memory(error):
            raise
        raise OutOfMemory from error
