"""Running the user's module itself, on a copy, so that the original stays as it was."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._pytree import tree_leaves

from tosac.frontend.isolation import quiet_tracing


def copy_of(module: nn.Module, share_parameters: bool = False) -> nn.Module | None:
    """None if the module holds something that cannot be copied, such as a lock or an open file."""
    # deepcopy refuses a tensor that was computed from parameters, which weight_norm leaves in an attribute.
    held = (value for part in module.modules() for value in vars(part).values())
    given: dict[int, Any] = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    if share_parameters:
        given |= {id(parameter): parameter for parameter in module.parameters()}
    with contextlib.suppress(Exception), quiet_tracing():
        return copy.deepcopy(module, given)
    return None


def call(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that it returns. They are copies, because a later call may write to them."""
    # Any mode turns off fused attention, for this thread alone. That shortcut, which export never takes, leaves zeros
    # at a sequence's padded positions.
    with quiet_tracing(), torch.no_grad(), BaseTorchFunctionMode():
        return [leaf.clone() for leaf in tree_leaves(module(*args, **kwargs)) if isinstance(leaf, Tensor)]
