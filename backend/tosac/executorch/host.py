"""Running a lowered ExecuTorch program on the host."""

from typing import Any

import numpy as np
import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram

from tosac.executorch.backends import Job, dim_order
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import Executor
from tosac.targets.base import runners
from tosac_schemas.errors import TosacError


class _DelegateOnHost(torch.nn.Module):
    """Hands tensors over in the order that the device stores them."""

    def __init__(self, bundle: Bundle, runtime: str, inputs: list[Any], outputs: list[Any]) -> None:
        super().__init__()
        self.executor = Executor(bundle, runners(bundle, runtime))
        self.input_orders, self.output_orders = list(map(dim_order, inputs)), list(map(dim_order, outputs))

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        stored = [x.detach().permute(order) for x, order in zip(tensors, self.input_orders, strict=True)]
        results = zip(self.executor.run(stored), self.output_orders, strict=True)
        return [y.permute(np.argsort(order).tolist()) for y, order in results]


def on_host(
    lowered: EdgeProgramManager | ExportedProgram, method: str = "forward", *, runtime: str = "default"
) -> torch.nn.Module:
    """A module that runs tosac's delegates in their compiled, integer form, and all else in PyTorch.

    `lowered` is what `to_edge_transform_and_lower` or `to_backend` returned. `runtime` is as in `Compiled.on`.
    """
    if isinstance(lowered, EdgeProgramManager):
        if method not in lowered.methods:
            raise TosacError(f"There is no method {method!r}. Use one of: {', '.join(sorted(lowered.methods))}.")
        lowered = lowered.exported_program(method)
    if not isinstance(lowered, ExportedProgram):
        raise TosacError(f"on_host takes a lowered Edge program, not a {type(lowered).__name__}.")
    module = lowered.module(check_guards=False)
    for call in module.graph.find_nodes(op="call_function", target=executorch_call_delegate):
        held, *arguments = call.args
        job = Job.of(getattr(module, held.target).compile_specs)
        if job and job.bundle:
            examples = [argument.meta["val"] for argument in arguments]
            module.add_module(call.name, _DelegateOnHost(job.bundle, runtime, examples, call.meta["val"]))
            with module.graph.inserting_before(call):
                call.replace_all_uses_with(module.graph.call_module(call.name, tuple(arguments)))
            module.graph.erase_node(call)
    module.recompile()
    return module
