"""Modules from PyTorch's eager and FX quantization."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tosac_schemas.errors import TosacError


def check_for_packed_kernels(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values"):
            raise TosacError(
                f"{name or 'The model'} ({type(module).__module__}.{type(module).__name__}) is a packed quantized "
                "kernel, which only PyTorch's own CPU backends can run. Compile the model as it was before convert() "
                "or quantize_dynamic(): one from quantization-aware training keeps its scales, and a float one needs "
                "calibration= (--calibration)."
            )


def freeze_fake_quantizers(model: nn.Module) -> None:
    """At their present scales, as `convert` does. The caller must undo that."""
    for module in model.modules():
        is_pytorchs_own = str(type(module).forward.__module__).startswith(("torch.ao.", "torchao."))
        if is_pytorchs_own and all(hasattr(module, name) for name in ("fake_quant_enabled", "scale", "quant_min")):
            vars(module)["forward"] = _frozen(module)


def _frozen(module: Any) -> Callable[[Tensor], Tensor]:
    if not module.fake_quant_enabled:
        return torch.ops.aten.alias.default
    limits = {"quant_min": module.quant_min, "quant_max": module.quant_max}
    scale, zero_point = module.scale.detach().float(), module.zero_point.detach().float().round().int()
    if "per_channel" in str(module.qscheme) and scale.numel() > 1:
        grids = {"scale": scale, "zero_point": zero_point, "axis": module.ch_axis}
        return functools.partial(torch.fake_quantize_per_channel_affine, **grids, **limits)
    return functools.partial(
        torch.fake_quantize_per_tensor_affine, scale=float(scale), zero_point=int(zero_point), **limits
    )
