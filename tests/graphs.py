"""Tiny mid graphs, for the tests of single passes."""

import numpy as np
import torch

from tosac.ir.builder import Builder
from tosac.ir.check import check
from tosac.ir.evaluate import Evaluator
from tosac.ir.expr import Expr
from tosac.ir.layer import Layer
from tosac_schemas.graph import DType, TensorType, Value


def graph_of(function, *shapes):
    builder, inputs = Builder(), [Value(TensorType(shape, DType.FP32)) for shape in shapes]
    results = function(*(Expr(builder, value) for value in inputs))
    return builder.graph(inputs, [y.value for y in (results if isinstance(results, list) else [results])])


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def conv(x, outputs=4, taps=1, seed=0, **geometry):
    return Layer(numbers(outputs, taps, taps, x.shape[3], seed=seed), numbers(outputs), **geometry).apply(x)


def kinds(graph):
    return " ".join(op.kind for op in graph.ops)


def after(run, graph):
    """The kinds of the operators that a pass leaves, once its graph is known to compute the same."""
    changed = run(graph)
    check(changed)
    inputs = [torch.from_numpy(numbers(*value.shape, seed=index)) for index, value in enumerate(graph.inputs)]
    torch.testing.assert_close(Evaluator(changed)(inputs), Evaluator(graph)(inputs), rtol=1e-4, atol=1e-4)
    return kinds(changed)
