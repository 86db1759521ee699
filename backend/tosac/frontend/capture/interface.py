"""What an exported program is called with."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from tosac.ir.model import Sample
from tosac.ir.signature import InputSignature, InputTensor
from tosac.ir.structure import describe


def user_inputs(program: ExportedProgram) -> list[tuple[str, Any]]:
    """Each flattened input's name, with its fake tensor or the value that export baked in."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    arguments = (spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT)
    return [(a.name, a.value if isinstance(a, ConstantArgument) else nodes[a.name].meta["val"]) for a in arguments]


def signature_of(program: ExportedProgram, nested: bool = True) -> InputSignature:
    """Unless `nested`, as if it took a flat tuple of its tensors."""
    values = user_inputs(program)
    tensors = {name: value for name, value in values if isinstance(value, torch.Tensor)}
    listed = tuple(InputTensor(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items())
    if not nested:
        return InputSignature(listed, describe((tuple(tensors.values()), {})), tuple(tensors))
    args, kwargs = pytree.tree_unflatten([value for _, value in values], program.call_spec.in_spec)
    call = program.module_call_graph[0].signature
    names = (call and call.forward_arg_names) or [f"arg{index}" for index in range(len(args))]
    return InputSignature(listed, describe((args, kwargs)), tuple(names[: len(args)]))


def example_of(program: ExportedProgram, signature: InputSignature) -> Sample | None:
    """The example inputs, if they are real and can be run."""
    examples = tuple(x.detach() for x in pytree.tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor))
    fit = [(x.shape, x.dtype) for x in examples] == [(tensor.shape, tensor.dtype) for tensor in signature.tensors]
    are_plain = all(x.is_cpu and x.layout == torch.strided and not isinstance(x, FakeTensor) for x in examples)
    return examples if fit and are_plain and not any(x.isnan().any() for x in examples) else None
