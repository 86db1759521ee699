"""Buffers that `forward` assigns to, as in `self.hidden = cell(x, self.hidden)`.

torch.export drops such an assignment in a submodule. In the root it becomes a write that changes the old value too,
which the model may still return or move to another buffer.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def write_in_place(model: nn.Module, names: Sequence[str]) -> None:
    """Makes `forward` end by copying each of those buffers' new value into it. The caller must undo that."""
    forward = model.forward
    places = [(model.get_submodule(owner), name) for owner, _, name in (each.rpartition(".") for each in names)]

    @functools.wraps(forward)
    def writing(*args: Any, **kwargs: Any) -> Any:
        buffers = [getattr(*place) for place in places]
        results = tree_map_only(Tensor, Tensor.clone, forward(*args, **kwargs))
        values = [getattr(*place).clone() for place in places]
        for (owner, name), buffer, value in zip(places, buffers, values, strict=True):
            buffer.copy_(value)
            setattr(owner, name, value)  # Export repeats the root's last assignment, which must then be this one.
        return results

    vars(model)["forward"] = writing
