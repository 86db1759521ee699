"""Mistakes in a model that are worth finding before any work is spent on it."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram

from tosac.frontend.capture.interface import user_inputs
from tosac.frontend.capture.limits import check_model_bytes, check_sample, check_tensors
from tosac_schemas.errors import TosacError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DROP_RATES = ("p", "dropout", "dropout_p")


def check_module(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if module.training and _depends_on_mode(type(module)):  # type: ignore[arg-type]
            layer = f"its layer {name} ({type(module).__name__})" if name else type(module).__name__
            raise TosacError(
                f"The model is in training mode, which changes what {layer} does. Call model.eval() first."
            )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise TosacError(f"{name} has no values yet. Load the model's weights, or run a lazy model once.")
    check_model_bytes("The model", sum(each.numel() * each.dtype.itemsize for each in model.parameters()))


def check_program(program: ExportedProgram) -> None:
    for name, value in user_inputs(program):
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        if any(isinstance(size, torch.SymInt) for size in sizes):
            raise TosacError(
                f"The input {name} has a dynamic shape, {list(sizes)}, and an NPU needs fixed ones. "
                "Export the model again without dynamic_shapes."
            )
    check_sample([value for _, value in user_inputs(program)])
    check_tensors(program)
    for node in program.graph.nodes:
        if node.op == "call_function" and _is_training(node):
            layer = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0] or node.name
            raise TosacError(
                f"{layer} ({node.target}) was exported in training mode. Call model.eval() before exporting, "
                "and pass training=self.training to functional dropout."
            )
    _check_weights({**program.state_dict, **program.constants}, set(program.graph_signature.parameters))


@functools.cache
def _depends_on_mode(kind: type) -> bool:
    """Whether a class reads `training`. Others compute the same in both modes, and exported graphs refuse eval()."""
    bases = (base for base in kind.__mro__ if base not in (nn.Module, torch.fx.GraphModule))
    methods = (inspect.unwrap(value) for base in bases for value in vars(base).values() if inspect.isfunction(value))
    return any("training" in method.__code__.co_names for method in methods if inspect.isfunction(method))


@functools.cache
def _mode_arguments(target: Any) -> list[str]:
    """The argument names of an operator that has a training mode, or else none."""
    names = [argument.name for argument in target._schema.arguments] if hasattr(target, "_schema") else []
    return names if {"train", "training", "dropout_p"}.intersection(names) else []


def _is_training(node: torch.fx.Node) -> bool:
    if not (names := _mode_arguments(node.target)):
        return False
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    if not given.get("train", given.get("training", "dropout_p" in given)):
        return False
    if "momentum" in names:  # a norm without running statistics uses the batch's in both modes
        return given.get("running_mean") is not None
    return all(given.get(rate) != 0 for rate in _DROP_RATES)


def _check_weights(weights: Mapping[str, Any], parameters: set[str]) -> None:
    for name, weight in weights.items():
        if not isinstance(weight, torch.Tensor) or weight.dtype not in _FLOATS:
            continue
        # The sum is one pass without a temporary. It may overflow, so it can only clear a tensor.
        if isinstance(weight, FakeTensor) or weight.is_meta or weight.detach().sum().isfinite():
            continue
        may_be_mask = name not in parameters and not name.endswith(("running_mean", "running_var"))
        if weight.isnan().any():
            raise TosacError(f"{name} holds NaN. Load a checkpoint from before the training diverged.")
        if not may_be_mask and weight.isinf().any():
            raise TosacError(f"{name} holds infinity. Load a checkpoint from before the training diverged.")
