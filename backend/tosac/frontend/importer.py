"""One sweep over an FX graph that builds the mid graph. A node that cannot be imported becomes a host operator."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from tosac.frontend.calls import Meaning, OpaqueInput, TooWide, as_expr, import_call, leaves_of, type_of
from tosac.frontend.program import operator_of, origin_of, out_of_place, stored_tensors
from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.host import HostCall, Operand, name_of
from tosac.ir.kinds import Kind
from tosac.ir.structure import Structure, describe
from tosac_schemas.errors import TosacError, Unsupported
from tosac_schemas.graph import Array, DType, Graph, Op, Value

# Why each FX node, by name, stays on the host. None marks a knock-on effect of another node's reason.
Rejections = Mapping[str, Unsupported | None]
_GROWS = re.compile(r"aten\.(add|sub|mul|bitwise_xor|__xor__)\.")


@dataclass(frozen=True)
class State:
    """A buffer that the model writes. It enters after the model's own inputs and leaves after its outputs."""

    name: str
    initial: torch.Tensor


@dataclass(frozen=True)
class Imported:
    graph: Graph
    states: tuple[State, ...]
    output_structure: Structure
    output_dtypes: tuple[torch.dtype, ...]
    rejections: Rejections
    constant_nodes: frozenset[str]  # folded away at compile time
    # For a node that reads weights which the program has already quantized, their scales.
    weight_scales: Mapping[str, Array] = field(default_factory=dict)


def import_program(program: ExportedProgram, rejections: Rejections) -> Imported:
    """`program` must be `functional`. The nodes in `rejections` stay on the host."""
    return _Importer(program, rejections).run()


class _Importer:
    def __init__(self, program: ExportedProgram, rejections: Rejections) -> None:
        self.program, self.rejections = program, dict(rejections)
        self.builder = Builder()
        self.meanings: dict[Node, Meaning] = {}
        self.weight_scales: dict[str, Array] = {}

    @torch.no_grad()
    def run(self) -> Imported:
        signature, stored = self.program.graph_signature, stored_tensors(self.program)
        placeholders = {spec.target: spec.arg.name for spec in signature.input_specs}
        returned = list(zip(signature.output_specs, self.program.graph.output_node().args[0], strict=True))
        written = {spec.target: node for spec, node in returned if spec.kind == OutputKind.BUFFER_MUTATION}
        states = {placeholders[name]: State(str(name), stored.pop(placeholders[name]).clone()) for name in written}

        inputs: dict[str, Value] = {}
        for node in self.program.graph.nodes:
            if node.op == "call_function":
                self.meanings[node] = self.call(node)
            elif node.name in stored:
                self.meanings[node] = stored[node.name]
            elif node.op == "placeholder" and isinstance(node.meta["val"], torch.Tensor):
                inputs[node.name] = Value(type_of(node.meta["val"]), node.name)
                self.meanings[node] = Expr(self.builder, inputs[node.name])
            else:
                self.meanings[node] = node.meta.get("val")

        results = [result for spec, result in returned if spec.kind == OutputKind.USER_OUTPUT]
        examples = [result.meta["val"] if isinstance(result, Node) else result for result in results]
        nodes = [*(result for result in results if isinstance(result, Node)), *written.values()]
        if not all(isinstance(node.meta["val"], torch.Tensor) for node in nodes):
            raise TosacError("The model returns a Python number that depends on the data. Return it as a tensor.")
        state_inputs = [inputs.pop(name) for name in states]
        outputs = [self.output(node) for node in nodes]
        constant = (node.name for node, meaning in self.meanings.items() if not _varies(meaning))
        return Imported(
            self.builder.graph([*inputs.values(), *state_inputs], outputs),
            tuple(states.values()),
            describe(pytree.tree_unflatten(examples, self.program.call_spec.out_spec or _flat(examples))),
            tuple(node.meta["val"].dtype for node in nodes),
            self.rejections,
            frozenset(constant),
            self.weight_scales,
        )

    def call(self, node: Node) -> Meaning:
        self.builder.origin = origin_of(node)
        if getattr(node.target, "__name__", "").startswith(("_assert", "sym_constrain_range")):
            return None
        if "as_strided" in str(node.target) and not _owns_its_memory(node.all_input_nodes[0].meta["val"]):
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
                if isinstance(meaning, Expr) and not meaning.value.name:
                    meaning.value.name = node.name
                self.follow_weight_scales(node)
                return meaning
        return self.on_host(node)

    def follow_weight_scales(self, node: Node) -> None:
        constants = [source for source in node.all_input_nodes if not _varies(self.meanings[source])]
        if "dequantize_per" in str(node.target) and node.args[0] in constants:
            scales = map_arg(node.args[1], self.meanings.__getitem__)
            self.weight_scales[node.name] = np.asarray(scales, np.float64).ravel()
        elif quantized := [source for source in constants if source.name in self.weight_scales]:
            weight = max(quantized, key=lambda source: source.meta["val"].dim())
            self.weight_scales[node.name] = self.weight_scales[weight.name]

    def on_host(self, node: Node) -> Meaning:
        operands: list[Value] = []

        def argument(source: Node) -> Any:
            def operand(meaning: Meaning) -> Any:
                if not isinstance(meaning, Expr):
                    return meaning
                operands.append(meaning.value)
                return Operand(len(operands) - 1, None if meaning.dtype is DType.OPAQUE else source.meta["val"].dtype)

            return map_aggregate(self.meanings[source], operand)

        op = operator_of(node)
        op = (out_of_place(op) or op) if isinstance(op, torch._ops.OpOverload) else op
        call = HostCall(name_of(op), *map_arg((node.args, node.kwargs), argument))
        examples, spec = pytree.tree_flatten(node.meta.get("val"))
        stays_wide = _GROWS.match(str(op)) and any(value.dtype is DType.OPAQUE for value in operands)
        too_wide = isinstance(self.rejections.get(node.name), TooWide) or stays_wide
        outputs = tuple(Value(type_of(None if too_wide else example), node.name) for example in examples)
        self.builder.append(Op(Kind.HOST, tuple(operands), outputs, {"call": call}, self.builder.origin))
        return pytree.tree_unflatten([Expr(self.builder, value) for value in outputs], spec)

    def output(self, node: Node) -> Value:
        """What no port can carry is returned by a host operator."""
        meaning, type = self.meanings[node], type_of(node.meta["val"])
        fits_a_port = type.dtype is not DType.OPAQUE and type.size
        if isinstance(meaning, Expr) and (fits_a_port or meaning.value in self.builder.producers):
            return meaning.value
        if fits_a_port and (type.dtype.is_float or meaning.long().abs().max() < 2**31):
            return as_expr(self.builder, meaning).value
        example = node.meta["val"]
        reason = f"the result is {example.dtype}{list(example.shape)}, which no NPU port can carry"
        self.rejections[node.name] = Unsupported(reason, "leave it out of the model's results")
        operands = (meaning.value,) if isinstance(meaning, Expr) else ()
        call = HostCall("aten.clone.default", [Operand(0, None) if operands else meaning], {})
        value = Value(type_of(None), node.name)
        self.builder.append(Op(Kind.HOST, operands, (value,), {"call": call}, origin_of(node)))
        return value


def _varies(meaning: Meaning) -> bool:
    return any(isinstance(leaf, Expr) for leaf in leaves_of(meaning))


def _owns_its_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()


def _flat(examples: list[Any]) -> pytree.TreeSpec:
    return pytree.tree_structure(tuple(examples))
