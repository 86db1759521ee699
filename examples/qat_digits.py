"""Quantization-aware training of a small CNN on handwritten digits, compiled to .tosa and .tflite with the same scales.

    python examples/qat_digits.py [FOLDER]

Needs tosac[pt2e,micro] and scikit-learn, which bundles the data.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import tosac
from tosac.pt2e import Quantizer

TARGETS = ["ethos-u55-128", "tflite-micro"]
HELD_OUT = 300


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


@torch.no_grad()
def accuracy(model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> float:
    return float((torch.cat([model(image[None]) for image in images]).argmax(1) == labels).float().mean())


def main(folder: Path) -> dict[str, float]:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images, labels = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
    training, testing = (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])

    features = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(144, 10))
    train(model, *training, epochs=8, rate=1e-2)
    scores = {"float": accuracy(model, *testing)}

    # The batch is dynamic for training. One quantizer for both targets follows the rules of both.
    exported = torch.export.export(model, (images[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    prepared = prepare_qat_pt2e(exported.module(), Quantizer(TARGETS))
    train(prepared, *training, epochs=3, rate=1e-3)
    program = torch.export.export(move_exported_model_to_eval(convert_pt2e(prepared)), (images[:1],))

    for target, compiled in tosac.compile_all(program, targets=TARGETS).items():
        compiled.save(folder / target)
        scores[target] = accuracy(compiled, *testing)
        print(compiled.report)
    for name, score in scores.items():
        print(f"{name}: {score:.1%} of {HELD_OUT} held-out digits")
    return scores


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/digits"))
