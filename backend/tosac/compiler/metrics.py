"""The built-in metrics. All but `detections` compare the first tensor of the float and the compiled model's results."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The command line reads the names without PyTorch.
    from torch import Tensor

Metric = Callable[[Sequence[Any], Sequence[Any]], Any]
_SEGMENT = 256  # values
_SEGMENT_DB = (-10.0, 35.0)  # The usual limits, so that no one segment decides the mean.
_SILENCE_DB = -60.0  # from the loudest segment


def _mean_of(judge: "Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]") -> Metric:
    """`judge` gives each element's credit, and how much it counts."""

    def metric(expected: Sequence[Any], actual: Sequence[Any]) -> float:
        from torch.utils._pytree import tree_leaves

        judged = [judge(tree_leaves(a)[0], tree_leaves(b)[0]) for a, b in zip(expected, actual, strict=True)]
        total = sum(float(weight.sum()) for _, weight in judged)
        return sum(float(credit.sum()) for credit, _ in judged) / total if total else 1.0

    return metric


def _each(credit: "Tensor") -> "tuple[Tensor, Tensor]":
    return credit, credit.new_ones(credit.shape)


def _same_class(a: "Tensor", b: "Tensor") -> "tuple[Tensor, Tensor]":
    from tosac.quantize.fidelity import class_axis

    if not a.is_floating_point():  # classes already
        return _each(a == b)
    axis = class_axis(a) or (1 if a.ndim > 3 else -1)
    if not a.ndim or a.shape[axis] == 1:
        raise ValueError('top-1 needs a score for each of several classes. For one probability, use "threshold"')
    return _each(a.argmax(axis) == b.argmax(axis))


def _cosine(a: "Tensor", b: "Tensor") -> "tuple[Tensor, Tensor]":
    from torch import cosine_similarity

    from tosac.ir.arrays import as_pairs

    return _each(cosine_similarity(as_pairs(a).double().ravel(), as_pairs(b).double().ravel(), dim=0))


def _segmental_snr(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """The mean decibels of short segments, in which quiet sound counts as much as loud sound."""
    import torch
    from torch.utils._pytree import tree_leaves

    from tosac.ir.arrays import as_pairs

    signals = []
    noises = []
    for pair in zip(expected, actual, strict=True):
        wanted, got = (as_pairs(tree_leaves(result)[0]).double().ravel() for result in pair)
        signals += [segment.square().mean() for segment in wanted.split(_SEGMENT)]
        noises += [segment.square().mean() for segment in (got - wanted).split(_SEGMENT)]
    signal = torch.stack(signals)
    is_heard = signal > signal.max() * 10 ** (_SILENCE_DB / 10)
    if not is_heard.any():
        raise ValueError("segmental-snr needs sound, and the float model's results are all zeros")
    decibels = 10 * (signal / torch.stack(noises)).log10()
    return float(decibels[is_heard].clamp(*_SEGMENT_DB).mean())


def _detections(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    from tosac.quantize.detections import f1_of_detections

    return f1_of_detections(expected, actual)


METRICS: Mapping[str, Metric] = {
    "top-1": _mean_of(_same_class),
    "threshold": _mean_of(lambda a, b: _each((a > 0.5) == (b > 0.5))),
    "iou": _mean_of(lambda a, b: ((a > 0.5) & (b > 0.5), (a > 0.5) | (b > 0.5))),
    "cosine": _mean_of(_cosine),
    "next-token": _mean_of(lambda a, b: _each(a.argmax(-1) == b.argmax(-1))),
    "segmental-snr": _segmental_snr,
    "detections": _detections,
}
