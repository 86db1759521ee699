"""litert-torch, then ai-edge-quantizer. Its file is the same for every target."""

from pathlib import Path

import litert_torch
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer import quantizer, recipe
from torch import Tensor

from benchmarks.harness import CompiledPartition, as_list, serve, timed
from benchmarks.models import Case


def to_nhwc(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).contiguous() if tensor.dim() == 4 else tensor


def to_nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2) if tensor.dim() == 4 else tensor


def images_among(tensors: list[Tensor]) -> list[int]:
    return [index for index, tensor in enumerate(tensors) if tensor.dim() == 4]


def run_file(file: Path, sample: Tensor) -> list[Tensor]:
    interpreter = Interpreter(str(file), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    runner = interpreter.get_signature_runner()
    scale, zero_point = runner.get_input_details()["args_0"]["quantization"]
    results = runner(args_0=np.clip(np.rint(to_nhwc(sample).numpy() / scale) + zero_point, -128, 127).astype(np.int8))
    outputs = []
    for name, details in sorted(runner.get_output_details().items()):
        scale, zero_point = details["quantization"]
        outputs.append(to_nchw((torch.from_numpy(results[name]).float() - zero_point) * scale))
    return outputs


def build(case: Case, _target: str, folder: Path) -> CompiledPartition:
    first, samples = case.calibration[0], [to_nhwc(sample) for sample in case.calibration]
    model = litert_torch.to_channel_last_io(case.model, images_among([first]), images_among(as_list(case.model(first))))
    model.eval()
    in_float, in_int8 = folder / "float.tflite", folder / "int8.tflite"

    def convert_and_save() -> None:
        litert_torch.convert(model, (samples[0],)).export(str(in_float))
        tool = quantizer.Quantizer(str(in_float), recipe.static_wi8_ai8())
        data = {"serving_default": [{"args_0": sample.numpy()} for sample in samples]}
        tool.quantize(tool.calibrate(data, num_threads=1)).export_model(str(in_int8))

    # The converter takes only a module, so the export that the other tools are spared is subtracted.
    _, exporting = timed(lambda: torch.export.export(model, (samples[0],)))
    _, seconds = timed(convert_and_save)
    return CompiledPartition(seconds - exporting, [in_int8], 0, lambda sample: run_file(in_int8, sample))


if __name__ == "__main__":
    serve(build, ["litert-torch", "ai-edge-quantizer"])
