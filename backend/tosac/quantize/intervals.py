"""Ranges without data, for programs that bring their own quantize and dequantize nodes.

Such a program fixes a grid at each of those nodes. A tensor between them, such as the one inside a layer norm, gets
bounds that follow from the grids before it. An operator that is not enclosed by grids was meant to stay in float.
"""

import itertools
import math

import numpy as np

from tosac.ir.evaluate import scalar_function
from tosac.ir.primitives import HOST, PRIMITIVES, Role
from tosac.quantize.grids import Range, range_of
from tosac.quantize.observe import only_copies
from tosac_schemas.errors import Unsupported
from tosac_schemas.graph import Graph, Op, Value

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


def bounds(graph: Graph) -> dict[Value, Range]:
    found = {v: Range(float(v.data.min()), float(v.data.max())) for v in _float_constants(graph)}
    for op in graph.ops:
        if op.kind != HOST and op.output.dtype.is_float:
            result = _bound(op, [found.get(value) for value in op.inputs if value.dtype.is_float])
            if result and math.isfinite(result.span):
                found[op.output] = result
    return found


def _float_constants(graph: Graph) -> list[Value]:
    ops = [op for op in graph.ops if op.kind not in (HOST, "conv", "linear")]
    return [v for v in (*graph.outputs, *(v for op in ops for v in op.inputs)) if v.is_constant and v.dtype.is_float]


def _bound(op: Op, operands: list[Range | None]) -> Range | None:
    match op.kind:
        case "requantize":
            return range_of(op.attrs["quant"], op.attrs["storage"])
        case "dequantize":
            return range_of(op.attrs["quant"], op.inputs[0].dtype)
        case "softmax":
            return Range(0, 1)
        case "normalize":
            return Range(-math.sqrt(op.output.shape[-1]), math.sqrt(op.output.shape[-1]))
        case "attend":
            return operands[1]
        case "clamp" if operands[0] is None:
            return Range(op.attrs["low"], op.attrs["high"])
    known = [each for each in operands if each]
    if len(known) < len(operands) or not known:
        return None
    if function := scalar_function(op):
        variable = next(each for each, value in zip(known, op.inputs, strict=False) if not value.is_constant)
        results = function(np.linspace(*variable, 1025))
        return Range(float(results.min()), float(results.max()))
    if op.kind in _ARITHMETIC:
        corners = [float(_ARITHMETIC[op.kind](a, b)) for a, b in itertools.product(*known)]
        return Range(min(corners), max(corners))
    if PRIMITIVES[op.kind].role in (Role.COPIES, Role.BLENDS) or op.kind == "mean":
        ends = [op.attrs.get("value", 0), *itertools.chain(*known)]
        return Range(min(ends), max(ends))
    return None


def unquantized_nodes(graph: Graph) -> dict[str, Unsupported]:
    readers, known = graph.readers(), bounds(graph)
    after_grid: set[Value] = set()
    for op in graph.ops:
        sources = [value for value in op.inputs if value.dtype.is_float and not value.is_constant]
        if op.kind == "requantize" or (op.kind != HOST and after_grid.issuperset(sources)):
            after_grid.add(op.output)

    before_grid: set[Value] = set()  # every path from it ends in a grid, or in integers
    gets_grid: set[Value] = set()  # and passes only copies on the way
    rejections = {}
    for op in reversed([op for op in graph.ops if op.kind not in (HOST, "requantize", "dequantize")]):
        later = [each for each in readers[op.output] if each is None or each.kind != "requantize"]
        if not op.output.dtype.is_float or all(each and each.outputs[0] in before_grid for each in later):
            before_grid.add(op.output)
        if all(each and only_copies(each) and each.output in gets_grid for each in later):
            gets_grid.add(op.output)
        if not op.output.dtype.is_float:
            fits = op.output in after_grid
        elif only_copies(op):
            fits = op.output in gets_grid or op.output in known or op.output in after_grid
        else:
            fits = (
                op.output in after_grid and op.output in before_grid and (op.output in gets_grid or op.output in known)
            )
        if not fits:
            advice = "pass calibration data, or annotate it in the quantizer"
            rejections[op.origin.nodes[0]] = Unsupported(
                "it is not quantized, and the target computes in integers", advice
            )
    return rejections
