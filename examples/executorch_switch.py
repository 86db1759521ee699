"""An ExecuTorch export script for an Ethos-U55, switched from Arm's backend to tosac. Needs tosac[executorch].

    python examples/executorch_switch.py [model.pte]

The comments show the lines that it had before. The firmware does not change.
"""

import sys
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from tosac.executorch import Partitioner, on_host  # from executorch.backends.arm.ethosu import EthosUPartitioner
from tosac.pt2e import Quantizer  # from executorch.backends.arm.quantizer import EthosUQuantizer

TARGET = "ethos-u55-128"  # EthosUCompileSpec("ethos-u55-128")


def main(path: Path) -> float:
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.Hardswish()]
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)).eval()
    # Channels-last inputs spare the NPU a transpose.
    samples = [(torch.randn(1, 3, 32, 32).contiguous(memory_format=torch.channels_last),) for _ in range(16)]

    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(), Quantizer(TARGET))
    for sample in samples:
        prepared(*sample)
    program = torch.export.export(convert_pt2e(prepared), samples[0])

    partitioner = Partitioner(TARGET)
    lowered = to_edge_transform_and_lower(program, partitioner=[partitioner])
    print(partitioner.report)

    with torch.no_grad():
        expected, actual = model(*samples[0]), on_host(lowered)(*samples[0])
    error = float((actual - expected).norm() / expected.norm())
    print(f"Run on the host, the integer model is within {error:.1%} of the float one.")

    path.write_bytes(lowered.to_executorch().buffer)
    print(f"Wrote {path}")
    return error


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "model.pte"))
