"""The texts in a .pt2 file's program that PyTorch would evaluate, import, call or paste into Python source."""

import ast
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch.utils._sympy.functions
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union

from tosac_schemas.errors import TosacError

_NAME = re.compile(r"\w*")
_PATH = re.compile(r"[^\"'\\\x00-\x1f]*")  # A module's name may be any text, and is pasted between quotes.
_NUMBER_OR_SYMBOL = re.compile(r"[\w.+-]+")
_OPERATOR = re.compile(r"torch\.ops\.\w+\.\w+\.\w+")
_ON_SIZES = "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_ lshift rshift"
_REGIONS = "cond while_loop scan map_impl associative_scan wrap_with_set_grad_enabled wrap_with_autocast out_dtype"
_REGIONS += " auto_functionalized auto_functionalized_v2 invoke_subgraph hints_wrapper flex_attention"
_FUNCTIONS = re.compile(
    rf"_operator\.({_ON_SIZES.replace(' ', '|')})|math\.(ceil|floor|trunc)|torch\._?sym_[a-z]+"
    rf"|torch\.ops\.higher_order\.({_REGIONS.replace(' ', '|')})|torch\._functorch\.predispatch\.\w+"
)
_WITH_SIDE_EFFECTS = ("aten.from_file", "aten.save", "debugprims.", "export.", "inductor.")
_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.Tuple, ast.UnaryOp, ast.USub)
_SYMPY_NAMES = """
    Symbol Integer Rational Float Add Mul Pow Abs floor ceiling Piecewise ExprCondPair And Or Not true false oo int_oo
    Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan
"""
_A_FUNCTION = torch.utils._sympy.functions.FloorDiv  # PyTorch's other functions of sizes have the same metaclass.
_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name", "fqn")


class HoldsCode(Exception):
    """Its text says what the file holds."""


def check_description(program: schema.ExportedProgram) -> None:
    for part in _parts(program):
        if isinstance(part, schema.CustomObjArgument):
            raise HoldsCode(f"a pickled object of the class {part.class_fqn}")
        if isinstance(part, schema.SymExpr):
            _check_expression(part.expr_str)
        elif isinstance(part, schema.Node) and not _FUNCTIONS.fullmatch(part.target):
            _check_operator(part.target)
        elif isinstance(part, schema.Argument) and part.type == "as_operator":
            _check_operator(part.value)
        elif isinstance(part, schema.ModuleCallSignature):
            _check_signature(part)
        for field, value in _fields(part).items():
            if field in ("name", "as_name", "user_input_name"):
                _check_text(value or "", _NAME)
            elif field in _PATHS or (field == "as_string" and isinstance(part, schema.ConstantValue)):
                _check_text(value, _PATH)


def _fields(part: Any) -> dict[str, Any]:
    if isinstance(part, _Union):
        return {str.__str__(part.type): part.value}  # Its own type of tag raises when compared with another name.
    return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}


def _parts(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        yield value
        value = _fields(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _parts(each)


def _check_text(text: Any, pattern: re.Pattern[str]) -> None:
    if not isinstance(text, str) or not pattern.fullmatch(text):
        raise HoldsCode(f"the name {text!r}, which would become part of Python source")


def _check_operator(target: str) -> None:
    if _OPERATOR.fullmatch(target) and not target.removeprefix("torch.ops.").startswith(_WITH_SIDE_EFFECTS):
        found = serialize.GraphModuleDeserializer().deserialize_operator(target)
        if isinstance(found, torch._ops.OpOverload):
            return
        if isinstance(found, str):
            raise TosacError(f"The model calls {target}, which is not registered. Import its library first.")
    raise HoldsCode(f"a call of {target}, which is no operator on tensors")


def _check_expression(text: str) -> None:
    """SymPy gives it to `eval`. PyTorch writes only calls of SymPy's classes, as in `Symbol('u0', integer=True)`."""
    refusal = HoldsCode(f"the expression {text!r} in place of a size")
    if not isinstance(text, str):
        raise refusal
    nodes = list(ast.walk(ast.parse(text, mode="eval")))
    # These take their text for a name or a number. Any other class would evaluate it.
    makers = (each for each in nodes if isinstance(each, ast.Call) and ast.unparse(each.func) in ("Symbol", "Float"))
    literals = [argument for call in makers for argument in call.args[:1]]
    for node in nodes:
        if not isinstance(node, _SYNTAX) or (isinstance(node, ast.Name) and not _is_mathematical(node.id)):
            raise refusal
        if not isinstance(node, ast.Constant) or isinstance(node.value, int | float):
            continue
        if node not in literals or not _NUMBER_OR_SYMBOL.fullmatch(str(node.value)):
            raise refusal


def _is_mathematical(name: str) -> bool:
    return name in _SYMPY_NAMES.split() or isinstance(vars(torch.utils._sympy.functions).get(name), type(_A_FUNCTION))


def _check_signature(signature: schema.ModuleCallSignature) -> None:
    for name in signature.forward_arg_names or ():
        _check_text(name, _NAME)
    for text in (signature.in_spec, signature.out_spec):
        _check_structure(json.loads(text)[1])
    # The names of keyword inputs are pasted as parameters.
    for keywords in json.loads(signature.in_spec)[1]["children_spec"][1:2]:
        for name in json.loads(keywords["context"]) or ():
            _check_text(name, _NAME)


def _check_structure(structure: dict[str, Any]) -> None:
    """A dict's default factory, and a key that is a member of an enum, are found by importing their modules."""
    context = structure["context"]
    if isinstance(context, dict):
        _check_module(context.get("default_factory_module", "builtins"))
    elif isinstance(context, str) and context.lstrip().startswith(("[", "{")):
        json.loads(context, object_hook=_check_enum)
    for child in structure["children_spec"]:
        _check_structure(child)


def _check_enum(entry: dict[str, Any]) -> None:
    if "__enum__" in entry:
        _check_module(entry["fqn"].partition(":")[0])


def _check_module(name: str) -> None:
    if name not in sys.modules:
        raise HoldsCode(f"a key or a default from the module {name}, which is not imported")
