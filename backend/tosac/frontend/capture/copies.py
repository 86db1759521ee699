"""Running the user's module itself, on a copy, so that the original stays as it was."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._pytree import tree_leaves

from tosac.frontend.capture.isolation import quiet_tracing


def copy_of(module: nn.Module, share_parameters: bool = False) -> nn.Module | None:
    """None if the module holds something that cannot be copied, such as a lock or an open file."""
    # deepcopy refuses a tensor that was computed from parameters, which weight_norm leaves in an attribute.
    held = (value for part in module.modules() for value in vars(part).values())
    given: dict[int, Any] = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    if share_parameters:
        given |= {id(parameter): parameter for parameter in module.parameters()}
    with contextlib.suppress(Exception), quiet_tracing():
        cells = _copy_closures(module, given)
        result = copy.deepcopy(module, given)
        for cell in cells:
            cell.cell_contents = given[id(cell.cell_contents)]
        return result
    return None


def _copy_closures(module: nn.Module, copies: dict[int, Any]) -> list[CellType]:
    """deepcopy shares functions, so `lambda x: self.step(x)` in a copy would run the original, and move its state.

    Adds a copy of each such function to `copies`, and returns its cells that are still to be pointed at the new parts.
    """
    parts = {id(part) for part in module.modules()}
    cells = []
    for part in module.modules():
        for function in (*vars(part).values(), *part._forward_hooks.values(), *part._forward_pre_hooks.values()):
            if not isinstance(function, FunctionType) or not function.__closure__:
                continue
            closure = list(function.__closure__)
            for index, cell in enumerate(closure):
                if cell != CellType() and id(cell.cell_contents) in parts:
                    closure[index] = CellType(cell.cell_contents)
                    cells.append(closure[index])
            twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(closure))
            twin.__kwdefaults__ = function.__kwdefaults__
            copies[id(function)] = functools.update_wrapper(twin, function)
    return cells


def call(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that it returns. They are copies, because a later call may write to them."""
    # Any mode turns off fused attention, for this thread alone. That shortcut, which export never takes, leaves zeros
    # at a sequence's padded positions.
    with quiet_tracing(), torch.no_grad(), BaseTorchFunctionMode():
        return [leaf.clone() for leaf in tree_leaves(module(*args, **kwargs)) if isinstance(leaf, Tensor)]
