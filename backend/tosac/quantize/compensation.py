"""Rounding a layer's weights one input at a time, so that those still to come make up for the errors so far.

This is GPTQ (Frantar et al., 2022), in the form that needs one Cholesky factor and no inverse (Chee et al., 2023).
It changes no scale and costs no cycle.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tosac.ir.evaluate import Evaluator
from tosac.ir.model import Buffer, Sample, in_order
from tosac.ir.primitives import Kind, traits
from tosac.quantize.weights import nearest
from tosac_schemas.graph import Graph, Op, Value

_MOST_INPUTS = 6144  # of one result; the work grows with the cube
_MOST_NUMBERS = 1 << 24  # kept of each layer's operands
_MOST_ROWS = 1 << 14
_BLOCK = 64
_DOUBT = 0.1


class Compensation:
    """A `Rounding`, fitted to what the float graph's layers read on these samples."""

    def __init__(self, graph: Graph, states: Sequence[Buffer], samples: Sequence[Sample]) -> None:
        layers = [op for op in graph.ops if traits(op).has_weights and 1 < _width(op) <= _MOST_INPUTS]
        readers, uses = defaultdict(list), Counter(op.inputs[1] for op in layers)
        for op in layers:
            readers[op.inputs[0]].append(op)
        self._seen: defaultdict[Value, list[Tensor]] = defaultdict(list)
        self._rounded: dict[Value, tuple[Tensor, Tensor]] = {}
        chance, evaluate = torch.Generator().manual_seed(0), Evaluator(graph)

        def watch(value: Value, tensor: Tensor) -> None:
            for op in readers.get(value, ()):
                rows = min(_MOST_NUMBERS // (_width(op) * op.attrs.get("groups", 1)), _MOST_ROWS)
                count = math.ceil(rows / len(samples) / uses[op.inputs[1]])
                self._seen[op.inputs[1]].append(_operand_rows(op, tensor, count, chance))

        for _ in in_order(lambda inputs: evaluate(inputs, watch), states, samples):
            pass

    def __call__(self, weight: Value, steps: Tensor, greatest: int) -> Tensor:
        if len({rows.shape[::2] for rows in self._seen.get(weight, ())}) != 1:
            return nearest(weight, steps, greatest)
        sizes = steps.abs().amax(1)  # They tell whether the scales are those of the last call.
        if weight not in self._rounded or not torch.allclose(self._rounded[weight][0], sizes, atol=1e-3):
            rows = torch.cat(self._seen[weight], 1).nan_to_num(0, 0, 0)
            self._rounded[weight] = sizes, _compensated(steps, rows, greatest).to(torch.int8)
        return self._rounded[weight][1].float()


def _width(op: Op) -> int:
    return math.prod(op.inputs[1].shape[1:])


def _operand_rows(op: Op, x: Tensor, count: int, chance: torch.Generator) -> Tensor:
    """What some of the results are made from, as [groups, results, inputs], in the order of the weights."""
    if op.kind != Kind.CONV:
        x = x.reshape(-1, x.shape[-1])
        return x[torch.randperm(len(x), generator=chance)[:count]][None]
    windows = F.pad(x, (0, 0, *op.attrs["pad"][2:], *op.attrs["pad"][:2]))
    for axis, taps, stride, gap in zip(
        (1, 2), op.inputs[1].shape[1:3], op.attrs["stride"], op.attrs["dilation"], strict=True
    ):
        windows = windows.unfold(axis, (taps - 1) * gap + 1, stride)[..., ::gap]
    places = torch.randperm(math.prod(windows.shape[:3]), generator=chance)[:count]
    chosen = windows[torch.unravel_index(places, windows.shape[:3])].unflatten(1, (op.attrs["groups"], -1))
    return torch.permute(chosen, (1, 0, 3, 4, 2)).flatten(2)


def _compensated(steps: Tensor, rows: Tensor, greatest: int) -> Tensor:
    groups, count, width = rows.shape
    rows = rows - rows.mean(1, keepdim=True)  # The bias makes up for the mean.
    rows = rows / rows.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    variances = rows.square().sum(1)
    order = variances.argsort(dim=1, stable=True)  # The liveliest inputs are rounded first, from the end.
    rows, variances = rows.take_along_dim(order[:, None], 2), variances.take_along_dim(order, 1)
    # From few rows, most of how inputs seem to move together is chance, and other data would pay for trusting it.
    doubt = 0.002 + _DOUBT * width / count
    covariance = rows.mT @ rows
    covariance.diagonal(dim1=1, dim2=2).add_(doubt * (variances + 0.1 * variances.median(1, True).values) + 1e-6)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():
        return steps.round().clamp(-greatest, greatest)
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    exact = steps.reshape(groups, -1, width).mT.take_along_dim(order[..., None], 1).contiguous()
    errors = torch.zeros_like(exact)
    for end in range(width, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for index in reversed(range(start, end)):
            owed = feedback[:, index, None, index + 1 : end] @ errors[:, index + 1 : end]
            errors[:, index] = exact[:, index] - (wanted[:, index - start] + owed[:, 0]).round().clamp(
                -greatest, greatest
            )
    return (exact - errors).round().take_along_dim(order.argsort(1)[..., None], 1).mT.reshape(steps.shape)
