"""Going through an ONNX graph: its values, its quantization and its control flow."""

from __future__ import annotations

import inspect
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from tosac.frontend.capture.files.grids import StoredGrid
from tosac.frontend.capture.files.onnx import OPERATORS, arithmetic, layers, recurrent, shapes  # noqa: F401 (they register)
from tosac.frontend.capture.files.onnx.resize import resize
from tosac.frontend.capture.files.onnx.types import dtype_of
from tosac.frontend.capture.files.source import check_size, reading
from tosac.frontend.capture.files.tape import NARROW_INTEGERS, Known, Tape, Taped, Varying, known
from tosac_schemas.errors import Unsupported, require

OWN_DOMAINS = ("", "ai.onnx")
_MOST_TURNS = 4096
_IN_INTEGERS = "use the float file, or quantize it statically in the QDQ form"


class OnGrid(NamedTuple):
    """The result of a QuantizeLinear, as the reals that it stands for. Nearly always a DequantizeLinear follows."""

    reals: Taped
    grid: StoredGrid


OnnxValue = Taped | OnGrid
Scope = ChainMap[str, OnnxValue]
Operands = Sequence[Taped | None]


def constant_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Known:
    check_size("a constant", tensor.dims, 4)
    if isinstance(tensor, onnx.TensorProto):
        array = numpy_helper.to_array(tensor)
        require(array.dtype.kind not in "OSU", "tosac has no tensors of text")
        return Known.of(array)
    values, places = numpy_helper.to_array(tensor.values), numpy_helper.to_array(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
    return Known.of(dense)


def _name_of_levels(grid: StoredGrid) -> str:
    return next((name for name, levels in NARROW_INTEGERS.items() if levels == grid.levels), "")


def _narrow_type(value: OnnxValue | None) -> str:
    """The file's type for a tensor that is held in a wider one."""
    if isinstance(value, OnGrid):
        return _name_of_levels(value.grid)
    return value.narrow_type if isinstance(value, Known) else ""


def _attribute(attribute: onnx.AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return constant_of(value)
        return (
            value.decode() if isinstance(value, bytes) else [*map(plain, value)] if isinstance(value, list) else value
        )

    return plain(onnx.helper.get_attribute_value(attribute))


def _stacked(axis: int, *xs: Tensor) -> Tensor:
    return torch.stack(xs, axis)


def _picked(x: Tensor, axis: int, index: int) -> Tensor:
    return x.select(axis, index)


def _cast_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


class OnnxWalk:
    def __init__(self, tape: Tape, opset: int) -> None:
        self._tape, self._opset = tape, opset

    def graph(self, graph: onnx.GraphProto, inputs: Mapping[str, OnnxValue], outer: Scope | None = None) -> list[Taped]:
        scope: Scope = outer.new_child() if outer else ChainMap()
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
            with reading(self._tape, name, "initializer"):
                scope[name] = constant_of(tensor)
        scope.update(inputs)
        for node in graph.node:
            with reading(self._tape, node.name or next(iter(node.output), ""), node.op_type):
                results = self._node(node, scope)
                require(len(results) >= len(_without_absent(node.output)), "tosac computes only its first results")
                scope.update(zip(node.output, results, strict=False))
        outputs = []
        for output in graph.output:
            with reading(self._tape, output.name, "output"):
                outputs.append(self._held(scope[output.name]))
        return outputs

    def _held(self, value: OnnxValue) -> Taped:
        return self._tape.one(value.grid.quantize, value.reals) if isinstance(value, OnGrid) else value

    def _node(self, node: onnx.NodeProto, scope: Scope) -> Sequence[OnnxValue]:
        kind, attributes = node.op_type, {each.name: _attribute(each) for each in node.attribute}
        is_quantization = kind in ("QuantizeLinear", "DequantizeLinear")
        if node.domain not in OWN_DOMAINS and not (is_quantization and node.domain == "com.microsoft"):
            advice = _IN_INTEGERS if kind.startswith("Q") else "export the model without the runtime's own fusions"
            raise Unsupported(f"it is an operator of {node.domain}, not of ONNX itself", advice)
        if missing := [name for name in node.input if name and name not in scope]:
            raise Unsupported(f"nothing before it makes its input {missing[0]}")
        values = [scope[name] if name else None for name in _without_absent(node.input)]
        if is_quantization:
            return [self._quantization(kind, values, attributes)]
        if kind == "CastLike":
            require(not _narrow_type(values[1]), f"tosac has no tensors of the type {_narrow_type(values[1])}")
        operands = [None if value is None else self._held(value) for value in values]
        if kind in ("If", "Loop", "Scan"):
            results: Sequence[Taped] = getattr(self, f"_{kind.lower()}")(operands, attributes, scope)
            return results
        if special := self._special(kind, operands, attributes):
            return [special]
        if kind not in OPERATORS:
            works_in_integers = any(word in kind for word in ("Integer", "QLinear", "Quantize"))
            raise Unsupported("tosac does not know this operator", _IN_INTEGERS * works_in_integers)
        context = {"opset": self._opset, "outputs": len(_without_absent(node.output))}
        wanted = inspect.signature(OPERATORS[kind]).parameters
        context = {name: given for name, given in context.items() if name in wanted}
        results = self._tape.call(OPERATORS[kind], *operands, **attributes, **context)
        if values and kind != "Cast" and isinstance(results[0], Known):  # A zero point keeps its type when reshaped.
            results[0].narrow_type = _narrow_type(values[0])
        return results

    def _special(self, kind: str, operands: Operands, attributes: Mapping[str, Any]) -> Taped | None:
        """Those that go by an operand's type, or by whether it is a constant."""
        match kind, operands:
            case "Constant", []:
                ((form, value),) = attributes.items()
                return (
                    value if isinstance(value, Known) else Known.of(np.array(value, "f4" if "float" in form else "i8"))
                )
            case "Shape", [Known() | Varying() as x]:
                return Known.of(np.array(x.example.shape[attributes.get("start", 0) : attributes.get("end")], np.int64))
            case "Size", [Known() | Varying() as x]:
                return Known.of(np.int64(x.example.numel()))
            case "Identity", [x]:
                return x
            case "CastLike", [x, Known() | Varying() as like]:
                return self._tape.one(_cast_like, x, like.example.dtype)
            case "Pow", [Varying() as x, Known() as exponent] if (
                exponent.example.numel() == 1 and exponent.example.ndim <= x.example.ndim
            ):
                return self._tape.one(arithmetic.fixed_power, x, exponent)
            case "Clip", [x, *bounds] if any(isinstance(each, Varying) for each in bounds):
                return self._tape.one(arithmetic.clip_between_tensors, x, *bounds)
            case "Resize" | "Upsample", _:
                return resize(self._tape, operands, attributes, self._opset)
        return None

    def _quantization(self, kind: str, values: Sequence[OnnxValue | None], attributes: Mapping[str, Any]) -> OnnxValue:
        x, scale, zero_point = (*values, None)[:3]
        assert x is not None and scale is not None
        require(not attributes.get("block_size"), "it has a scale for each block", "quantize by tensor or by channel")
        scales, offset = known(self._held(scale), "scale"), zero_point and self._held(zero_point)
        zero_points = known(offset, "zero point") if offset else np.zeros(scales.shape, int)
        require(zero_points.dtype.kind in "iu", "it quantizes to floats")
        if kind == "QuantizeLinear":
            number = attributes.get("output_dtype") or onnx.TensorProto.UINT8
            narrow = _narrow_type(offset) if offset else onnx.TensorProto.DataType.Name(number).lower()
            if narrow in NARROW_INTEGERS:
                dtype = torch.int8
            elif offset:
                dtype = offset.example.dtype
            else:
                dtype = dtype_of(number)
            grid = StoredGrid(scales, zero_points, dtype, attributes.get("axis", 1), NARROW_INTEGERS.get(narrow))
            reals = self._held(x)
            if isinstance(reals, Known):
                return Known(grid.to_integers(reals.example), narrow_type=_name_of_levels(grid))
            return OnGrid(self._tape.one(grid.snap, reals), grid)
        dtype = x.grid.dtype if isinstance(x, OnGrid) else x.example.dtype
        require(not dtype.is_floating_point, "it dequantizes floats")
        grid = StoredGrid(scales, zero_points, dtype, attributes.get("axis", 1))
        if isinstance(x, Known):
            reals = Known.dequantized(x.example, grid)
        else:
            reals = (
                x.reals
                if isinstance(x, OnGrid) and x.grid.is_like(grid)
                else self._tape.one(grid.dequantize, self._held(x))
            )
        wanted = self._held(scale).example.dtype
        return reals if wanted is torch.float32 else self._tape.one(_cast_like, reals, wanted)

    def _body(self, graph: onnx.GraphProto, inputs: Sequence[Taped], scope: Scope) -> list[Taped]:
        return self.graph(graph, dict(zip((each.name for each in graph.input), inputs, strict=True)), scope)

    def _if(self, operands: Sequence[Taped], attributes: Mapping[str, Any], scope: Scope) -> list[Taped]:
        return self._body(attributes["then_branch" if known(operands[0], "condition") else "else_branch"], (), scope)

    def _loop(self, operands: Sequence[Taped], attributes: Mapping[str, Any], scope: Scope) -> list[Taped]:
        count, condition, *carried = (*operands, None)[: max(len(operands), 2)]
        condition, collected = condition or Known.of(True), list[list[Taped]]()
        for turn in range(int(known(count, "number of turns").item())) if count else itertools.count():
            if not known(condition, "condition"):
                break
            require(turn < _MOST_TURNS, f"it takes over {_MOST_TURNS} turns")
            condition, *results = self._body(
                attributes["body"], [Known.of(turn), condition, *filter(None, carried)], scope
            )
            carried[:], collected = results[: len(carried)], [*collected, results[len(carried) :]]
        stacks = (self._tape.one(_stacked, 0, *each) for each in zip(*collected, strict=True))
        return [*filter(None, carried), *stacks]

    def _scan(self, operands: Sequence[Taped], attributes: Mapping[str, Any], scope: Scope) -> list[Taped]:
        require(self._opset > 8, "it is the Scan of opset 8")
        count = len(operands) - attributes["num_scan_inputs"]

        def each(name: str) -> Any:
            return itertools.chain(attributes.get(f"scan_{name}", ()), itertools.repeat(0))

        carried, collected = list(operands[:count]), list[list[Taped]]()
        scanned = list(zip(operands[count:], each("input_axes"), each("input_directions"), strict=False))
        for turn in range(scanned[0][0].example.shape[scanned[0][1]]):
            items = (self._tape.one(_picked, x, axis, ~turn if backward else turn) for x, axis, backward in scanned)
            results = self._body(attributes["body"], [*carried, *items], scope)
            carried, collected = results[:count], [*collected, results[count:]]
        columns = zip(zip(*collected, strict=True), each("output_axes"), each("output_directions"), strict=False)
        return [*carried, *(self._tape.one(_stacked, axis, *ys[:: -1 if back else 1]) for ys, axis, back in columns)]


def _without_absent(names: Sequence[str]) -> list[str]:
    """Optional ones at the end may be spelled as empty names."""
    return list(itertools.dropwhile(lambda name: not name, reversed(list(names))))[::-1]
