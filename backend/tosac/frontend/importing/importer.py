"""One sweep over an FX graph that builds the `Model`: each node in mid operators, and as a CPU call."""

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from tosac.frontend.capture.control_flow import BRANCH
from tosac.frontend.capture.interface import example_of, signature_of
from tosac.frontend.capture.program import operator_of, origin_of, out_of_place, stored_tensors
from tosac.frontend.importing import rules  # noqa: F401 (they register)
from tosac.frontend.importing.calls import (
    Meaning,
    OpaqueInput,
    as_expr,
    import_call,
    leaves_of,
    part_type_of,
    type_of,
    variables_of,
)
from tosac.ir import model
from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.held import Complex
from tosac.ir.host import CallOperand, HostCall, name_of
from tosac.ir.model import Buffer, Model, Rejections
from tosac.ir.primitives import Kind
from tosac.ir.shuffle import Shuffle
from tosac.ir.structure import describe
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import Array, DType, Graph, Op, Shape, TensorType, Value

MOST_NODES = 200_000
_HAS_SCALES = re.compile("dequantize_per|fake_quantize_per|aten.quantize_per")
_FAKE = ("aten.fake_quantize", "aten.quantize_per")


def import_program(
    program: ExportedProgram, rejections: Rejections | None = None, nested: bool = True, varying: Sequence[str] = ()
) -> Model:
    """`program` must be `flattened`. The nodes in `rejections` are not tried. `nested` is as in `signature_of`.

    The buffers in `varying` are states even if the program only reads them.
    """
    if (count := len(program.graph.nodes)) > MOST_NODES:
        raise TosacError(f"The model has {count} nodes, and the limit is {MOST_NODES}. Compile it in parts.")
    return _Importer(program, rejections or {}).run(nested, varying)


class _Recorder(Builder):
    """It merges no views, because the node that made the earlier one may yet go to the CPU."""

    takes_indices = True  # A call on floats alone, such as grid_sample, keeps its own indices in range.

    def view(self, x: Expr, shuffle: Shuffle, shape: Shape) -> Expr:
        return self.emit(Kind.VIEW, x, shuffle=shuffle, shape=shape)

    def emit(self, kind: str, *inputs: Expr, like: TensorType | None = None, **attrs: Any) -> Expr:
        if kind == Kind.IN_RANGE and not self.takes_indices:
            return inputs[0]
        return super().emit(kind, *inputs, like=like, **attrs)


class _Importer:
    def __init__(self, program: ExportedProgram, rejections: Rejections) -> None:
        self.program, self.rejections = program, dict(rejections)
        self.builder = _Recorder()
        self.nodes: dict[str, model.Node] = {}
        self.meanings: dict[Node, Meaning] = {}
        self.weight_scales: dict[str, Array] = {}

    @torch.no_grad()
    def run(self, nested: bool, varying: Sequence[str]) -> Model:
        signature, stored = self.program.graph_signature, stored_tensors(self.program)
        placeholders = {spec.target: spec.arg.name for spec in signature.input_specs}
        returned = list(zip(signature.output_specs, self.program.graph.output_node().args[0], strict=True))
        written = {spec.target: node for spec, node in returned if spec.kind == OutputKind.BUFFER_MUTATION}
        entering = {node.name: node for node in self.program.graph.find_nodes(op="placeholder") if node.users}
        read = (name for name in varying if name not in written and placeholders[name] in entering)
        written |= {name: entering[placeholders[name]] for name in read}
        states = {placeholders[name]: Buffer(str(name), stored.pop(placeholders[name]).clone()) for name in written}

        inputs: dict[str, Value] = {}
        for node in self.program.graph.nodes:
            if node.op == "call_function":
                self.meanings[node] = self.call(node)
            elif node.name in stored:
                self.meanings[node] = stored[node.name]
            elif node.op == "placeholder" and isinstance(node.meta["val"], torch.Tensor):
                inputs[node.name], self.meanings[node] = self.input(node)
            else:
                self.meanings[node] = node.meta.get("val")

        results = [result for spec, result in returned if spec.kind == OutputKind.USER_OUTPUT]
        examples = [result.meta["val"] if isinstance(result, Node) else result for result in results]
        nodes = [*(result for result in results if isinstance(result, Node)), *written.values()]
        if not all(isinstance(node.meta["val"], torch.Tensor) for node in nodes):
            raise TosacError("The model returns a Python number that depends on the data. Return it as a tensor.")
        state_inputs = [inputs.pop(name) for name in states]
        constant = frozenset(node.name for node, meaning in self.meanings.items() if not _varies(meaning))
        dtypes = (getattr(node.meta.get("val"), "dtype", None) for node in self.meanings)
        taken = signature_of(self.program, nested)
        return Model(
            inputs=(*inputs.values(), *state_inputs),
            outputs=tuple(map(functools.cache(self.output), nodes)),
            nodes=self.nodes,
            states=tuple(states.values()),
            signature=taken,
            output_structure=describe(self.program.call_spec.out_spec.unflatten(examples) if nested else examples),
            output_dtypes=tuple(node.meta["val"].dtype for node in nodes),
            example=example_of(self.program, taken),
            rejections=self.rejections,
            constant_nodes=constant,
            weight_scales=self.weight_scales,
            is_quantized=self.is_quantized(),
            has_floats=any(dtype is not None and dtype.to_real().is_floating_point for dtype in dtypes),
            shares_states=bool(varying),
            narrows_floats=any(_is_double(node) for node in self.meanings if node.name not in constant),
        )

    def is_quantized(self) -> bool:
        """Fake quantization counts if it has both the weights and the activations."""
        faked = {name in self.weight_scales for name, node in self.nodes.items() if node.operator.startswith(_FAKE)}
        return len(faked) == 2 or any(node.operator.startswith("quantized_decomposed.") for node in self.nodes.values())

    def input(self, node: Node) -> tuple[Value, Meaning]:
        """A complex one enters as pairs."""
        type, part = type_of(node.meta["val"]), part_type_of(node.meta["val"])
        if type == part or not part.size:
            return (port := Value(type, node.name)), Expr(self.builder, port)
        port = Value(part.with_shape((*part.shape, 2)), node.name)
        self.builder.origin, self.builder.ops = origin_of(node), []
        number = Complex.of_pairs(Expr(self.builder, port))
        body, self.builder.ops = self.builder.graph((), [each.value for each in number.parts]), []
        picks = [self.helper("aten.select.int", [Expr(self.builder, port), -1, index], part) for index in (0, 1)]
        return port, self.record(node, number, body, self.builder.graph((), picks))

    def call(self, node: Node) -> Meaning:
        self.builder.origin, self.builder.ops = origin_of(node), []
        operands = variables_of([self.meanings[source] for source in node.all_input_nodes])
        self.builder.takes_indices = any(x.dtype.is_integer for x in operands)
        meaning = self.attempt(node)
        body = fallback = Graph((), tuple(self.builder.ops), tuple(x.value for x in variables_of(meaning)))
        if body.outputs and node.name not in self.rejections and node.target is not operator.getitem:
            self.builder.ops = []
            pairs = zip(leaves_of(meaning), self.host_call(node), strict=False)
            results = [value for leaf, whole in pairs for value in self.taken_apart(whole, leaf)]
            fallback = Graph((), tuple(self.builder.ops), tuple(results))
        return self.record(node, meaning, body, fallback)

    def record(self, node: Node, meaning: Meaning, body: Graph, fallback: Graph) -> Meaning:
        """Adds the node to the table. Its results are values of its own, which stand for those of either way."""
        name = node.name if isinstance(meaning, Expr) else ""  # One of several is named by the node that picks it.
        results = tuple(Value(value.type, name) for value in body.outputs)
        modules, origin = tuple((node.meta.get("nn_module_stack") or {}).values()), self.builder.origin
        self.nodes[origin.node] = model.Node(
            origin, str(operator_of(node)), modules, results, body, fallback, node.meta.get(BRANCH), _makes_int64(node)
        )
        fresh = iter(results)

        def renewed(leaf: Any) -> Any:
            if isinstance(leaf, Complex):
                return leaf.map(renewed)
            return Expr(self.builder, next(fresh)) if variables_of(leaf) else leaf

        return map_aggregate(meaning, renewed)

    def taken_apart(self, whole: Value, leaf: Meaning) -> list[Value]:
        """A CPU call's result, as the values that stand for `leaf`."""
        if not isinstance(leaf, Complex):
            return [whole] * len(variables_of(leaf))
        parts = (each for each in zip(("real", "imag"), leaf.parts, strict=True) if not each[1].is_constant)
        return [self.helper(f"aten.{name}.default", [Expr(self.builder, whole)], part.type) for name, part in parts]

    def helper(self, name: str, args: list[Any], result: TensorType) -> Value:
        """A CPU call that the program lacks, on float32 and opaque tensors."""
        operands = [x.value for x in variables_of(args)]

        def argument(x: Any) -> Any:
            if not isinstance(x, Expr):
                return x
            if x.is_constant:
                return torch.tensor(x.data)
            return CallOperand(operands.index(x.value), None if x.dtype is DType.OPAQUE else torch.float32)

        call = HostCall(name, map_aggregate(args, argument), {})
        self.builder.append(Op(Kind.HOST, tuple(operands), (Value(result),), {"call": call}, self.builder.origin))
        return self.builder.ops[-1].output

    def attempt(self, node: Node) -> Meaning:
        name = getattr(node.target, "__name__", "")
        if name.startswith(("_assert", "sym_constrain_range")):
            return None
        if "as_strided" in name and not _owns_its_memory(node.all_input_nodes[0].meta["val"]):
            raise TosacError(
                f"{node.target} reads the memory behind a view, which a compiled model lacks. Call contiguous() first."
            )
        if node.name not in self.rejections or node.target is operator.getitem:
            try:
                meaning = import_call(self.builder, node, self.meanings)
            except OpaqueInput as reason:
                from_host = any(source.op == "call_function" for source in node.all_input_nodes)
                self.rejections[node.name] = None if from_host else reason
            except Unsupported as reason:
                self.rejections[node.name] = reason
            else:
                self.follow_weight_scales(node)
                return meaning
        self.builder.ops = []
        results = [Expr(self.builder, y) for y in self.host_call(node)]
        return pytree.tree_structure(node.meta.get("val")).unflatten(results)

    def follow_weight_scales(self, node: Node) -> None:
        constants = [source for source in node.all_input_nodes if not _varies(self.meanings[source])]
        if _HAS_SCALES.search(str(node.target)) and node.args[0] in constants:
            scales = map_arg(node.args[1], self.meanings.__getitem__)
            self.weight_scales[node.name] = np.asarray(scales, np.float64).ravel()
        elif quantized := [source for source in constants if source.name in self.weight_scales]:
            weight = max(quantized, key=lambda source: leaves_of(source.meta["val"])[0].dim())
            self.weight_scales[node.name] = self.weight_scales[weight.name]

    def host_call(self, node: Node) -> tuple[Value, ...]:
        operands: list[Value] = []

        def argument(source: Node) -> Any:
            def operand(meaning: Meaning) -> Any:
                if isinstance(meaning, Complex):
                    meaning = Expr(self.builder, self.helper("aten.complex.default", [*meaning.parts], type_of(None)))
                    if source.meta["val"].dtype == torch.complex128:
                        widened = self.helper("aten.to.dtype", [meaning, torch.complex128], type_of(None))
                        meaning = Expr(self.builder, widened)
                if not isinstance(meaning, Expr):
                    return meaning
                operands.append(meaning.value)
                return CallOperand(
                    len(operands) - 1, None if meaning.dtype is DType.OPAQUE else source.meta["val"].dtype
                )

            return map_aggregate(self.meanings[source], operand)

        op = operator_of(node)
        op = (out_of_place(op) or op) if isinstance(op, torch._ops.OpOverload) else op
        call = HostCall(name_of(op), *map_arg((node.args, node.kwargs), argument))
        examples = leaves_of(node.meta.get("val"))
        outputs = tuple(Value(type_of(example), node.name) for example in examples)
        self.builder.append(Op(Kind.HOST, tuple(operands), outputs, {"call": call}, self.builder.origin))
        return outputs

    def output(self, node: Node) -> Value:
        """What no port can carry is returned by a CPU operator."""
        meaning, type = self.meanings[node], type_of(node.meta["val"])
        if isinstance(meaning, Complex):
            return self.paired(node, meaning)
        fits_a_port = type.dtype is not DType.OPAQUE and type.size
        if isinstance(meaning, Expr) and (fits_a_port or node.op != "placeholder"):
            return meaning.value
        if fits_a_port and (type.dtype.is_float or meaning.long().abs().max() < 2**31):
            return as_expr(self.builder, meaning).value
        example = node.meta["val"]
        reason = f"the result is {example.dtype}{list(example.shape)}, which no NPU port can carry"
        self.rejections[node.name] = Unsupported(reason, "leave it out of the model's results")
        operands = (meaning.value,) if isinstance(meaning, Expr) else ()
        call = HostCall("aten.clone.default", [CallOperand(0, None) if operands else meaning], {})
        self.builder.origin, copies = origin_of(node), (Value(type_of(None), node.name),)
        body = Graph((), (Op(Kind.HOST, operands, copies, {"call": call}, self.builder.origin),), copies)
        returned: Expr = self.record(node, Expr(self.builder, copies[0]), body, body)
        return returned.value

    def paired(self, node: Node, number: Complex) -> Value:
        self.builder.origin, self.builder.ops = replace(origin_of(node), nodes=(f"{node.name}.pairs",)), []
        pairs = number.as_real()
        body, self.builder.ops = self.builder.graph((), [pairs.value]), []
        stacked = self.helper("aten.stack.default", [[*number.parts], -1], pairs.type)
        returned: Expr = self.record(node, pairs, body, self.builder.graph((), [stacked]))
        return returned.value


def _varies(meaning: Meaning) -> bool:
    return bool(variables_of(meaning))


def _makes_int64(node: Node) -> bool:
    return any(getattr(example, "dtype", None) == torch.int64 for example in leaves_of(node.meta.get("val")))


def _is_double(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float64, torch.complex128)


def _owns_its_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
