"""The nesting of a model's inputs or outputs as JSON, so that a bundle restores it without the model's classes.

{"kind": "tensor", "slot": 0}       slots count up in PyTorch's flattening order
{"kind": "value", "value": null}    or a bool, number or string; "float" holds "inf" and "nan", which JSON lacks
{"kind": "tuple", "items": [...]}   or "list"; "dict", "record" and "namedtuple" add "keys", the last also "name"
"""

import dataclasses
import itertools
import math
from collections import namedtuple
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tosac_schemas.errors import TosacError

Structure = dict[str, Any]


class Record(dict[Any, Any]):
    """Stands in for a dataclass or a Hugging Face output: `out["logits"]`, `out.logits` and `out[0]` all work."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no field {name!r}; the fields are {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record(zip(keys, values, strict=True)),
    serialized_type_name="tosac.Record",
    flatten_with_keys_fn=lambda record: ([(pytree.MappingKey(k), v) for k, v in record.items()], list(record)),
)


def describe(tree: Any) -> Structure:
    return _describe(tree, itertools.count())


def _describe(tree: Any, slots: Iterator[int]) -> Structure:
    if isinstance(tree, torch.Tensor):
        return {"kind": "tensor", "slot": next(slots)}
    if isinstance(tree, float) and not math.isfinite(tree):
        return {"kind": "float", "value": str(tree)}
    if tree is None or isinstance(tree, bool | int | float | str):
        return {"kind": "value", "value": tree}
    if isinstance(tree, tuple | list):
        items = [_describe(item, slots) for item in tree]
        if keys := getattr(tree, "__match_args__", None):  # torch.return_types have this, but no _fields
            return {"kind": "namedtuple", "name": type(tree).__name__, "keys": list(keys), "items": items}
        return {"kind": "tuple" if isinstance(tree, tuple) else "list", "items": items}
    fields = fields_of(tree)
    if fields is None or not all(isinstance(key, str | int) for key in fields):
        raise TosacError(
            f"The model takes or returns a {type(tree).__name__} that a bundle cannot describe. "
            "Use tensors and scalars, in tuples, lists, dataclasses or dicts with string or integer keys."
        )
    items = [_describe(item, slots) for item in fields.values()]
    return {"kind": "dict" if type(tree) is dict else "record", "keys": list(fields), "items": items}


def fields_of(tree: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, a dataclass or a class registered with PyTorch."""
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    node = pytree.SUPPORTED_NODES.get(type(tree))
    if node is None or node.flatten_with_keys_fn is None or isinstance(tree, tuple | list):
        return None
    return {str(key).strip(".[]'"): child for key, child in node.flatten_with_keys_fn(tree)[0]}


def output_names(structure: Structure, path: str = "") -> Iterator[str]:
    """A name for each tensor that the model returns: its keys where it has them, and "output" if not."""
    if structure["kind"] == "tensor":
        yield path or "output"
    for index, item in enumerate(structure.get("items", ())):
        key = structure["keys"][index] if "keys" in structure else index if path else f"output{index}"
        yield from output_names(item, f"{path}_{key}" if path else str(key))


def assemble(structure: Structure, tensors: Sequence[Any]) -> Any:
    """The tree that `structure` describes, with `tensors` in its slots."""
    try:
        return _assemble(structure, tensors)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise TosacError("The description of the model's inputs or outputs is damaged. Compile it again.") from error


def _assemble(node: Structure, tensors: Sequence[Any]) -> Any:
    match node:
        case {"kind": "tensor", "slot": int(slot)} if slot >= 0:
            return tensors[slot]
        case {"kind": "value", "value": value}:
            return value
        case {"kind": "float", "value": text}:
            return float(text)
    items = [_assemble(item, tensors) for item in node["items"]]
    if node["kind"] == "namedtuple":
        return namedtuple(node["name"], node["keys"], rename=True)(*items)
    if node["kind"] in ("dict", "record"):
        return (dict if node["kind"] == "dict" else Record)(zip(node["keys"], items, strict=True))
    return {"tuple": tuple, "list": list}[node["kind"]](items)


def unique(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        spellings = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        taken[next(spelling for spelling in spellings if spelling not in taken)] = None
    return list(taken)
