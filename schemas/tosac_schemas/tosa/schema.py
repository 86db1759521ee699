"""Operator schemas in PyTorch's notation, such as `REVERSE(Tensor input, int axis) -> Tensor`."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tosac_schemas.errors import TosacError, TosaValueError
from tosac_schemas.graph import DType

_SCHEMA = re.compile(r"\s*(\w+)\((.*)\)\s*->\s*(Tensor|\(\s*Tensor(?:\s*,\s*Tensor)*\s*\))\s*", re.DOTALL)
_ARGUMENT = re.compile(r"(\w+)(?:\[(\d*)\])?(\?)?\s+(\w+)(?:\s*=\s*(.+))?")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def _number(value: Any) -> int | float:
    return operator.index(value) if hasattr(value, "__index__") else float(value)


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "int": operator.index,
    "float": float,
    "bool": bool,
    "str": str,
    "Scalar": _number,
    "ScalarType": DType,
}


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    type: str
    is_list: bool
    length: int | None
    optional: bool
    required: bool
    default: Any

    def convert(self, value: Any) -> Any:
        """`value` as a plain, hashable Python value."""
        if value is None and self.optional:
            return None
        return tuple(map(_CONVERTERS[self.type], value)) if self.is_list else _CONVERTERS[self.type](value)


@dataclass(frozen=True, slots=True)
class Schema:
    text: str
    name: str
    operands: tuple[Argument, ...]
    attributes: Mapping[str, Argument]
    results: int

    @classmethod
    def parse(cls, text: str) -> Schema:
        if not (match := _SCHEMA.fullmatch(text)):
            raise TosacError(f"{text!r} is not a schema; write it like 'REVERSE(Tensor input, int axis) -> Tensor'")
        parts = [part.strip() for part in _COMMA_OUTSIDE_BRACKETS.split(match[2])]
        arguments = [_parse_argument(part) for part in parts if part not in ("", "*")]
        operands = tuple(argument for argument in arguments if argument.type == "Tensor")
        if any(each.optional or not each.required or (each.is_list and len(operands) > 1) for each in operands):
            raise TosacError(f"{match[1]}: the operands must be required tensors, or one list of tensors")
        attributes = {argument.name: argument for argument in arguments if argument.type != "Tensor"}
        if len({argument.name for argument in arguments}) != len(arguments):
            raise TosacError(f"{match[1]}: two arguments have the same name")
        if tuple(arguments[: len(operands)]) != operands:
            raise TosacError(f"{match[1]}: the tensors must come before the attributes")
        return cls(text.strip(), match[1], operands, attributes, match[3].count("Tensor"))

    @property
    def takes_list(self) -> bool:
        return len(self.operands) == 1 and self.operands[0].is_list

    def bind(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, defaults included.

        A call that does not fit the schema is the caller's bug, so it does not raise what the partitioner catches.
        """
        if not given.keys() <= self.attributes.keys():
            raise TosacError(f"unknown attributes {sorted(given.keys() - self.attributes.keys())} for {self.text}")
        bound = {}
        for name, argument in self.attributes.items():
            if name not in given:
                if argument.required:
                    raise TosacError(f"the attribute {name} is missing for {self.text}")
                bound[name] = argument.default
                continue
            try:
                value = bound[name] = argument.convert(given[name])
            except (TypeError, ValueError):
                raise TosacError(f"{name}={given[name]!r} does not fit {self.text}") from None
            if argument.length and value is not None and len(value) != argument.length:
                raise TosaValueError(f"{name} needs {argument.length} values, not {list(value)}", self.name)
        return bound


def _parse_argument(text: str) -> Argument:
    match = _ARGUMENT.fullmatch(text)
    if not match or match[1] not in ("Tensor", *_CONVERTERS):
        raise TosacError(f"cannot read the argument {text!r}; known types: Tensor, {', '.join(_CONVERTERS)}")
    type, length, optional, name, literal = match.groups()
    try:
        default = None if literal is None else ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        raise TosacError(f"cannot read the default in {text!r}") from None
    default = tuple(default) if isinstance(default, list) else default
    return Argument(name, type, length is not None, int(length or 0) or None, bool(optional), literal is None, default)
