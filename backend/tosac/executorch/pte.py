"""A .pte file from a compiled bundle, so that it has the bundle's own scales and command streams."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import Tensor, nn

from tosac.executorch.backends import backend_for
from tosac.executorch.payloads import Delegate
from tosac.frontend.capture.isolation import quiet_tracing
from tosac.ir.host import HostCall
from tosac.ir.signature import InputSignature
from tosac.runtime.bundle import Bundle
from tosac.runtime.executor import run_steps
from tosac.runtime.ports import grid_in_pytorch_order
from tosac_schemas.errors import TosacError, in_method
from tosac_schemas.manifest import Partition, Port, Step

_quantized = torch.ops.quantized_decomposed


def build_pte(bundles: Mapping[str, Bundle], ports: str) -> bytes:
    """`bundles` are by method. A model's only entry point becomes `forward`.

    With "int8" ports, a method takes and returns the manifest's ports as they are stored, and only checks indices.
    With "float" it takes and returns what the model does, and converts on the CPU. Any state is then kept inside.
    """
    users = Counter(state.name for bundle in bundles.values() for state in bundle.manifest.program.states)
    shared = [name for name, count in users.items() if count > 1]
    if ports == "float" and shared:
        raise TosacError(
            f'With pte_ports="float", the methods could not share {shared[0]}: ExecuTorch\'s runtime gives each method '
            'its own buffers. Use pte_ports="int8" and pass the state yourself, or use the format c.'
        )
    modules = {}
    for name, bundle in bundles.items():
        with in_method(name):
            modules[name or "forward"] = _as_module(bundle, ports)
    with quiet_tracing():
        try:
            programs = {name: torch.export.export(*pair) for name, pair in modules.items()}
            edge = to_edge(programs, compile_config=EdgeCompileConfig(_check_ir_validity=False))
            config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["state"])])
            return bytes(edge.to_executorch(config).buffer)
        except Exception as error:
            if all(step.call is None for bundle in bundles.values() for step in bundle.manifest.program.steps):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise TosacError(f"ExecuTorch cannot run the model's CPU operators: {reason}") from error


def _as_module(bundle: Bundle, ports: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """With example inputs."""
    manifest = bundle.manifest
    if ports == "float":
        signature = InputSignature.from_json(manifest.program.signature)
        return _WithFloatPorts(bundle), tuple(torch.zeros(each.shape, dtype=each.dtype) for each in signature.tensors)
    if len(manifest.program.steps) == len(manifest.partitions) == 1:
        (partition,) = manifest.partitions
        return _Whole(_lowered(bundle, partition), partition.inputs), tuple(_zeros(partition.inputs))
    raise TosacError('Part of the model runs on the CPU, so its .pte needs pte_ports="float" (--pte-ports float).')


def _dtype(port: Port) -> Any:
    return getattr(torch, port.dtype.value)


def _zeros(ports: tuple[Port, ...]) -> list[Tensor]:
    return [torch.zeros(port.shape, dtype=_dtype(port)) for port in ports]


class _Types(nn.Module):
    """ExecuTorch learns the types of a delegate's results by tracing the module that it was made from."""

    def __init__(self, outputs: tuple[Port, ...]) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, *_: Tensor) -> list[Tensor]:
        return _zeros(self.outputs)


def _lowered(bundle: Bundle, partition: Partition) -> nn.Module:
    backend, arguments = backend_for(bundle.manifest.target), _zeros(partition.inputs)
    for port in (*partition.inputs, *partition.outputs):
        if _dtype(port) not in backend.port_dtypes:
            raise TosacError(f"{port.name} is {port.dtype}, and ExecuTorch's {backend.runtime_id} has no such port.")
    payload = backend.pack(Delegate(bundle, partition, arguments, _zeros(partition.outputs), range(len(arguments))))
    with quiet_tracing():
        types = torch.export.export(_Types(partition.outputs), tuple(arguments))
    specs = [CompileSpec("target", bundle.manifest.target.encode())]
    module: nn.Module = LoweredBackendModule(types, backend.__name__, payload, specs)
    return module


class _Whole(nn.Module):
    def __init__(self, delegate: nn.Module, ports: tuple[Port, ...]) -> None:
        super().__init__()
        self.delegate = delegate
        self.ports = ports

    def forward(self, *inputs: Tensor) -> Any:
        return self.delegate(*map(_checked, inputs, self.ports))


def _checked(x: Tensor, port: Port) -> Tensor:
    """A .pte has no assertions, so a lookup in a table of one row fails instead if a value is out of range."""
    if port.valid_range is None:
        return x
    wide = x.long()
    valid = wide.clamp(*port.valid_range)
    zeros = nn.functional.embedding(wide - valid, torch.zeros(1, 1, dtype=torch.int64))
    return (valid + zeros.squeeze(-1)).to(x.dtype)


def _encode(x: Tensor, port: Port) -> Tensor:
    x = torch.view_as_real(x) if x.is_complex() else x
    if port.scales:  # ExecuTorch's own operator for this wants zero points within the type
        scale, zero_point = map(torch.from_numpy, grid_in_pytorch_order(port))
        x = ((x.float() / scale).round() + zero_point).clamp(*port.dtype.limits).to(_dtype(port))
    elif port.scale is None:
        x = _checked(x, port).to(_dtype(port))
    else:
        x = _quantized.quantize_per_tensor(x.float(), port.scale, port.zero_point, *port.dtype.limits, _dtype(port))
    return x if list(port.dim_order) == sorted(port.dim_order) else x.permute(port.dim_order).contiguous()


def _decode(x: Tensor, port: Port) -> Tensor:
    if list(port.dim_order) != sorted(port.dim_order):
        x = x.permute(np.argsort(port.dim_order).tolist()).contiguous()
    if port.scales:
        scale, zero_point = map(torch.from_numpy, grid_in_pytorch_order(port))
        return (x.float() - zero_point) * scale
    if port.scale is None:
        return x
    return _quantized.dequantize_per_tensor(x, port.scale, port.zero_point, *port.dtype.limits, x.dtype)  # type: ignore[no-any-return]


class _WithFloatPorts(nn.Module):
    """The bundle's steps, in a form that can be exported."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.manifest, self.constants = bundle.manifest, bundle.constants()
        self.delegates = nn.ModuleList(_lowered(bundle, partition) for partition in bundle.manifest.partitions)
        for state in bundle.manifest.program.states:
            self.register_buffer(f"state{state.input}", self.constants[state.initial].clone())

    def _run(self, step: Step, operands: Sequence[Tensor]) -> list[Tensor]:
        if step.partition is None:
            return HostCall.from_json(step.call or {}, self.constants)(operands, settles_ties=False)
        partition, delegate = self.manifest.partitions[step.partition], self.delegates[step.partition]
        return list(map(_decode, delegate(*map(_encode, operands, partition.inputs)), partition.outputs))

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        program = self.manifest.program
        states = {state.input: self.get_buffer(f"state{state.input}") for state in program.states}
        actions = (functools.partial(self._run, step) for step in program.steps)
        outputs = run_steps(program, actions, dict(enumerate(inputs)) | states)
        for state in program.states:
            states[state.input].copy_(outputs[state.output])
        return outputs[: len(outputs) - len(states)]
