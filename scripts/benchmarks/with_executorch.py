"""ExecuTorch's Arm backend, stopped just before it would run Vela."""

import operator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import tosa_reference_model
from executorch.backends.arm.arm_vela import VelaCompileResult
from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor, fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks.harness import CompiledPartition, serve, timed
from benchmarks.models import Case


class OnReferenceModel(fx.Interpreter):
    """Runs a lowered program, with the TOSA reference model in place of the NPU."""

    def run_node(self, node: fx.Node) -> Any:
        if node.target is not executorch_call_delegate:
            return super().run_node(node)
        (delegate, *tensors), _ = self.fetch_args_kwargs_from_env(node)
        orders = [source.meta["val"].dim_order() for source in node.args[1:]]
        arrays = [tensor.permute(order).contiguous().numpy() for tensor, order in zip(tensors, orders, strict=True)]
        results, status = tosa_reference_model.run(delegate.processed_bytes, arrays)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"the reference model reported {status}")
        return [stored_like(like, result) for like, result in zip(node.meta["val"], results, strict=True)]


def stored_like(like: Tensor, array: np.ndarray) -> Tensor:
    order = like.dim_order()
    stored = torch.frombuffer(bytearray(array.tobytes()), dtype=like.dtype).reshape([like.shape[i] for i in order])
    return stored.permute(np.argsort(order).tolist())


def channels_last(sample: Tensor) -> Tensor:
    return sample.to(memory_format=torch.channels_last) if sample.dim() == 4 else sample


def lower(program: ExportedProgram, samples: list[Tensor], target: str) -> ExportedProgram:
    spec = EthosUCompileSpec(target)
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config(is_per_channel=True))
    observing = prepare_pt2e(program.module(check_guards=False), quantizer)
    for sample in samples:
        observing(sample)
    quantized = torch.export.export(convert_pt2e(observing), (samples[0],))
    config = EdgeCompileConfig(_check_ir_validity=False)
    with mock.patch.object(EthosUBackend, "_compile_tosa_flatbuffer", lambda tosa, _: VelaCompileResult(tosa)):
        edge = to_edge_transform_and_lower(quantized, partitioner=[EthosUPartitioner(spec)], compile_config=config)
    return edge.exported_program()


def is_host_op(node: fx.Node) -> bool:
    """Converting to and from int8 at a port is left to the caller by every tool."""
    is_wiring = node.target in (executorch_call_delegate, operator.getitem) or "quantize_per" in str(node.target)
    return node.op == "call_function" and not is_wiring


def build(case: Case, target: str, folder: Path) -> CompiledPartition:
    samples = [channels_last(sample) for sample in case.calibration]
    program = torch.export.export(case.model, (samples[0],))

    def lower_and_save() -> ExportedProgram:
        lowered = lower(program, samples, target)
        for call in lowered.graph.find_nodes(op="call_function", target=executorch_call_delegate):
            delegate = getattr(lowered.graph_module, call.args[0].target)
            (folder / f"{call.name}.tosa").write_bytes(delegate.processed_bytes)
        return lowered

    lowered, seconds = timed(lower_and_save)
    stored = lowered.state_dict | lowered.constants
    constants = [stored[spec.target] for spec in lowered.graph_signature.input_specs if spec.target]

    def run(sample: Tensor) -> Any:
        return OnReferenceModel(lowered.graph_module).run(*constants, channels_last(sample))

    return CompiledPartition(seconds, sorted(folder.glob("*.tosa")), sum(map(is_host_op, lowered.graph.nodes)), run)


if __name__ == "__main__":
    serve(build, ["executorch", "tosa-tools"])
