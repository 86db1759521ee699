"""Importing one ATen call: by folding it, by its rule or by its decomposition."""

import functools
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from tosac.frontend import rules  # noqa: F401 (they register)
from tosac.frontend.program import operator_of, out_of_place
from tosac.frontend.registry import CPU_RULES, DECOMPOSITIONS, RULES, pytorch_decomposition, registered
from tosac.frontend.tracing import trace
from tosac.ir.builder import Builder
from tosac.ir.expr import Expr
from tosac.ir.primitives import Kind
from tosac_schemas.errors import TosacError, Unsupported, require
from tosac_schemas.graph import DType, TensorType

# What a node stands for: a constant tensor, an `Expr`, a Python value or a list of those.
Meaning = Any
Nesting = tuple[OpOverload, ...]  # the operators whose decompositions a call is in

_DTYPES = {
    getattr(torch, dtype.value): dtype for dtype in DType if dtype not in (DType.INT4, DType.INT48, DType.OPAQUE)
}
_DTYPES[torch.int64] = DType.INT32
_NO_EFFECT = {"memory_format", "layout", "device", "pin_memory", "non_blocking", "dim_order", "implicit", "sparse_grad"}
_READS_ONLY_THE_TYPE = re.compile(r"(zeros|ones|empty|full)_like|new_(zeros|ones|empty|full)|zero$|sym_(size|numel)")
_RANDOM_ONLY_IN_TRAINING = re.compile(r"dropout|attention|lstm|gru|rnn_|rrelu")
_DEEPEST_DECOMPOSITION = 12
_signature = functools.cache(inspect.signature)
_WRITE_ONE = "rewrite it with other operators, or give it one with tosac.register_decomposition"


def type_of(example: Any) -> TensorType:
    plain = isinstance(example, torch.Tensor) and example.layout == torch.strided and example.dtype in _DTYPES
    if plain and all(isinstance(size, int) for size in example.shape):
        return TensorType(tuple(example.shape), _DTYPES[example.dtype])
    return TensorType((), DType.OPAQUE)


def arguments_of(node: Node, substitute: Callable[[Node], Any]) -> Any:
    return map_arg((node.args, node.kwargs), substitute)


def leaves_of(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = next(theirs for theirs, ours in reversed(_DTYPES.items()) if ours is dtype)
    return found


def as_expr(builder: Builder, tensor: torch.Tensor) -> Expr:
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise Unsupported(f"a {tensor.dtype} {tensor.layout} constant has no NPU type")
    dtype = _DTYPES.get(tensor.dtype, DType.FP32 if tensor.is_floating_point() else DType.INT32)
    return builder.constant((tensor.float() if dtype.is_float else tensor).resolve_neg().numpy(), dtype)


class CpuBuilder(Builder):
    """What is imported into it will run on the CPU, which has rules of its own."""


class OpaqueInput(Unsupported):
    """The knock-on effect of a value that only the host can hold."""


class TooWide(Unsupported):
    """The result may not fit a port, so its readers stay on the host too."""


def import_call(builder: Builder, node: Node, meanings: dict[Node, Meaning], within: Nesting = ()) -> Meaning:
    args, kwargs = arguments_of(node, meanings.__getitem__)
    op = operator_of(node)
    example: Any = node.meta.get("val")
    if op is operator.getitem:
        return args[0][args[1]]
    variables = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Expr)]
    if any(x.dtype is DType.OPAQUE for x in variables):
        raise OpaqueInput("an input has a data-dependent size or a dtype that no NPU has, such as float64")
    if not isinstance(op, OpOverload):
        require(not variables, "it is not an ATen operator")
        return op(*args, **kwargs)
    op = out_of_place(op) or op
    if torch.Tag.nondeterministic_seeded in op.tags and not _RANDOM_ONLY_IN_TRAINING.search(op._opname):
        raise Unsupported("it draws random numbers", "draw them outside the model and pass them in")
    if variables and _READS_ONLY_THE_TYPE.match(op._opname):
        zeros = torch.zeros(args[0].shape, dtype=node.all_input_nodes[0].meta["val"].dtype)
        args, variables = (zeros, *args[1:]), []
    if not variables:
        return _fold(op, args, kwargs, example)
    if _outgrows_32_bits(op, args, example):
        reason = "it multiplies int64 by a large constant, and the device has 32 bits"
        raise TooWide(reason, "compute hashes outside the model")
    results = pytree.tree_leaves(example)
    if opaque := [each for each in results if each is not None and type_of(each).dtype is DType.OPAQUE]:
        raise _no_type(opaque[0])
    if results and all(each is not None and not each.numel() for each in results):
        return pytree.tree_map(lambda each: torch.zeros(each.shape, dtype=each.dtype), example)
    if any(not x.type.size for x in variables) and "cat" not in op._opname:
        raise Unsupported("an input is empty, and an NPU has no empty tensors")
    try:
        found = _compute(builder, node, op, (args, kwargs), within)
    except Unsupported:
        if not _is_a_function_of_one_tensor(op, args, kwargs, example):
            raise
        found = args[0].op(Kind.FUNCTION, name=str(op), call=lambda x: op(x, *args[1:], **kwargs))
    if not isinstance(example, list | tuple):
        return _conform(found[0] if isinstance(found, list | tuple) else found, example, op)
    found = [*found, *[None] * (len(example) - len(found))]
    wanted = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
    if missing := [index for index, each in enumerate(found) if each is None and index in wanted]:
        raise Unsupported(f"its result number {missing[0]} cannot be computed on the NPU", "leave that result unused")
    return [_conform(each, like, op) for each, like in zip(found, example, strict=True)]


def _outgrows_32_bits(op: OpOverload, args: Any, example: Any) -> bool:
    if op._opname != "mul" or example.dtype != torch.int64:
        return False
    return any(torch.as_tensor(each).abs().gt(1 << 15).any() for each in args if not isinstance(each, Expr))


def _is_a_function_of_one_tensor(op: OpOverload, args: Any, kwargs: Any, example: Any) -> bool:
    """An integer target can tabulate such a function without knowing what it is."""
    others = leaves_of((args[1:], kwargs))
    if torch.Tag.pointwise not in op.tags or any(isinstance(each, Expr | torch.Tensor) for each in others):
        return False
    return isinstance(args[0], Expr) and args[0].dtype.is_float and type_of(example) == args[0].type


def _no_type(example: Any) -> Unsupported:
    if isinstance(example, torch.Tensor) and example.dtype not in _DTYPES:
        return Unsupported(f"its result is {example.dtype}, which no NPU has", "compute in float32")
    return Unsupported("the size or value of its result depends on the data", "use a mask of fixed size instead")


def _fold(op: OpOverload, args: Any, kwargs: Any, example: Any) -> Meaning:
    try:
        # A constant's strides need not be those that the program saw.
        result = (torch.reshape if op is torch.ops.aten.view.default else op)(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        raise Unsupported(f"PyTorch cannot compute it ahead of time: {str(error).partition(chr(10))[0]}") from error
    if not isinstance(result, torch.Tensor):
        return result
    if "empty" in op._opname:  # whatever memory held would make the output differ from run to run
        return torch.zeros_like(result)
    return result.to(example.dtype) if isinstance(example, torch.Tensor) else result


def _conform(found: Meaning, example: Any, op: OpOverload) -> Meaning:
    """Gives a result the dtype that PyTorch gives it, and turns a constant back into a tensor."""
    if not isinstance(found, Expr) or example is None:
        return found
    assert found.shape == example.shape, f"{op} was imported as {found.type}, not {list(example.shape)}"
    found = found.cast(_DTYPES[example.dtype])
    return torch.from_numpy(found.data).to(example.dtype) if found.is_constant else found


def _compute(builder: Builder, node: Node, op: OpOverload, arguments: Any, within: Nesting) -> Meaning:
    users = None if op in within else registered(DECOMPOSITIONS, op)
    for_the_cpu = registered(CPU_RULES, op) if isinstance(builder, CpuBuilder) else None
    if not users and (entry := for_the_cpu or registered(RULES, op)):
        args, kwargs = by_schema(op, *arguments)
        if "like" in _signature(entry).parameters:
            kwargs["like"] = type_of(pytree.tree_leaves(node.meta["val"])[0])
        if "op" in _signature(entry).parameters:
            kwargs["op"] = op
        if _accepts(entry, len(args), tuple(kwargs)):
            args, kwargs = pytree.tree_map_only(torch.Tensor, functools.partial(as_expr, builder), (args, kwargs))
            return entry(*args, **kwargs)
    require(op not in within, f"{op} has no lowering, and its decomposition uses it again", _WRITE_ONE)
    function = users or pytorch_decomposition(op)
    if function is None or len(within) > _DEEPEST_DECOMPOSITION:
        raise Unsupported(f"{op} has no lowering and no decomposition", _WRITE_ONE)
    leaves = pytree.tree_leaves(arguments)
    traced = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Expr | torch.Tensor)]
    examples = pytree.tree_leaves(arguments_of(node, lambda source: source.meta["val"]))
    try:
        module = trace(function, arguments, traced, [examples[index] for index in traced])
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        if users:
            raise TosacError(f"The decomposition registered for {op} failed: {summary}") from error
        raise Unsupported(f"PyTorch's decomposition of {op} does not trace: {summary}", _WRITE_ONE) from error
    results = _inline(builder, module, [leaves[index] for index in traced], (*within, op))
    for result, example in zip(results, pytree.tree_leaves(node.meta["val"]), strict=False):
        if result is not None and example is not None and tuple(result.shape) != example.shape:
            raise Unsupported(f"its decomposition gives the shape {list(result.shape)}, not {list(example.shape)}")
    return results


def _inline(builder: Builder, module: GraphModule, inputs: list[Meaning], within: Nesting) -> list[Meaning]:
    module.graph.eliminate_dead_code()
    meanings = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            meanings[node] = getattr(module, node.target)
        elif node.op == "call_function":
            meanings[node] = import_call(builder, node, meanings, within)
    return leaves_of(map_arg(module.graph.output_node().args, meanings.__getitem__))


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, bool, Any]]:
    return [(each.name, each.kwarg_only, each.default_value) for each in op._schema.arguments]


def by_schema(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument in its place, and the keyword-only ones that matter."""
    positional, named = list(args), {}
    for name, keyword_only, default in _parameters(op)[len(args) :]:
        value = kwargs.get(name, default)
        if not keyword_only:
            positional.append(value)
        elif name not in _NO_EFFECT and (isinstance(value, Expr | torch.Tensor) or value != default):
            named[name] = value
    return positional, named


@functools.cache
def _accepts(entry: Callable[..., Any], count: int, names: tuple[str, ...]) -> bool:
    try:
        _signature(entry).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
