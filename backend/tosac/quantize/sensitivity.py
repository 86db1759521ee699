"""How far each output channel's weights can be rounded.

An entropy code stores small integers in few bits. For a given noise in the model's outputs, the weights take the least
room if each adds the same share of it, and that sets each channel's step.
"""

import numpy as np
import torch
from torch import Tensor

from tosac.ir.evaluate import apply
from tosac.ir.primitives import traits
from tosac.quantize.harm import gradients
from tosac.quantize.traces import Traces
from tosac_schemas.graph import Array, Op, Value

_PASSES = 16
_DOUBT = 0.1  # A channel that slept through these samples may wake on others.


class Sensitivity:
    def __init__(self, traces: Traces) -> None:
        chosen = {}
        for method in traces.graphs:
            numbers = traces.numbers_of(method)
            chosen[method] = numbers[:: max(len(numbers) // _PASSES, 1)]
        means: dict[Value, Tensor] = {}
        traced = traces.of({number for numbers in chosen.values() for number in numbers})
        for seed, (method, exact) in enumerate(traced, 1):
            graph = traces.graphs[method]
            for _, op, gradient in gradients(graph, exact, graph.outputs, seed):
                if op and traits(op).has_weights and op.inputs[0] in exact:
                    share = _by_channel(op, exact[op.inputs[0]], gradient) / len(chosen[method])
                    means[op.inputs[1]] = share + means.get(op.inputs[1], 0)
        # The outputs' noise, as a share of their signal, for an error of one in one weight.
        self.by_weight = {weight: (mean + _DOUBT * mean.median()).numpy() for weight, mean in means.items()}

    def steps(self, noise_db: float) -> dict[Value, Array]:
        """Those at which rounding all the weights is expected to leave that signal to noise."""
        each = 10 ** (-noise_db / 10) / max(sum(weight.type.size for weight in self.by_weight), 1)
        found = {weight: np.sqrt(12 * each / np.maximum(harm, 1e-30)) for weight, harm in self.by_weight.items()}
        return {w: np.minimum(steps, abs(w.data).reshape(len(steps), -1).max(1)) for w, steps in found.items()}


def _by_channel(op: Op, x: Tensor, gradient: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        weight, bias = (torch.tensor(value.data) for value in op.inputs[1:])
        rows = x.reshape(-1, x.shape[-1])
        centred = x - rows.mean(0) * (len(rows) >= _PASSES)  # The bias makes up for the mean.
        (result,) = apply(op, [centred.clone(), weight.requires_grad_(), bias])
        (found,) = torch.autograd.grad(result, weight, gradient.clone())
    return found.nan_to_num(0, 0, 0).double().square().flatten(1).mean(1)
