"""All that a module can remember, at one moment: what its attributes, its classes and its code can reach."""

import argparse
import functools
import inspect
import sys
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tosac.frontend.capture.holders import ClassAttributes, Contents, Global, Holder, Items, Slots, put

_DEEPEST = 8
_FOREIGN_PACKAGES = frozenset({"torch", "numpy", "tosac", *sys.stdlib_module_names})
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_TABLES = ("_buffers", "_parameters", "_modules")
_PLAIN_OBJECTS = (nn.Module, types.SimpleNamespace, argparse.Namespace)


class Variable(NamedTuple):
    name: str  # An attribute's is its path from the root, as in a state_dict.
    kind: str = "attribute"  # or "global", "class attribute" and so on, which no copy of the module has for itself


class VariablePlace(NamedTuple):
    variable: Variable
    keys: tuple[Any, ...] = ()  # the way from its value through containers and objects

    def at(self, key: Any) -> "VariablePlace":
        return VariablePlace(self.variable, (*self.keys, key))


class SavedTensor:
    def __init__(self, tensor: Tensor, earlier: "SavedTensor | None") -> None:
        self.tensor = tensor
        self.data = tensor.data  # An assignment to `tensor.data` leaves this one as it was.
        self.writes = 0 if tensor.is_inference() else tensor._version
        if earlier is not None and are_identical(earlier.values, self.data):
            self.values: Tensor = earlier.values
        else:
            self.values = _without_repeats(self.data).clone().expand_as(self.data)

    @property
    def storage(self) -> int:
        return self.data.untyped_storage().data_ptr()

    def restore(self) -> None:
        if not self.tensor.is_set_to(self.data) and self.tensor.numel() + self.data.numel():
            self.tensor.data = self.data
        if not are_identical(self.values, self.data):
            _without_repeats(self.data).copy_(_without_repeats(self.values))


class SavedArray:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array = array
        self.values = array.copy()

    def restore(self) -> None:
        if self.array.tobytes() != self.values.tobytes():
            self.array[...] = self.values


class SavedHolder(NamedTuple):
    holder: Holder
    contents: Contents
    place: VariablePlace | None  # None if each of its entries is a variable
    variables: dict[Any, Variable]  # by key, in that case


class Snapshot:
    """`leaves` has each value that is no container, with tensors and arrays in their saved forms.

    An object that is reached in several ways belongs to the first variable, and buffers come first.
    """

    def __init__(self, module: nn.Module, earlier: "Snapshot | None" = None, with_parameters: bool = True) -> None:
        self.leaves: dict[VariablePlace, Any] = {}
        self.holders: list[SavedHolder] = []
        self.owned: dict[VariablePlace, SavedTensor | SavedArray] = {}
        self.numbers: set[int] = set()  # the integers that are written in the model's code
        self._saved: dict[int, Any] = {}
        self._earlier = earlier._saved if earlier else {}
        self._with_parameters = with_parameters
        self._seen: dict[Any, Any] = {id(part): part for part in module.modules()}
        self._pending: deque[tuple[VariablePlace, Any]] = deque()
        self._used_names = {"forward"}
        self._unused_methods: defaultdict[str, list[tuple[VariablePlace, Any]]] = defaultdict(list)
        for table in _TABLES[:2]:
            for path, part in module.named_modules():
                self._add_attributes(path, vars(part)[table])
        for path, part in module.named_modules():
            self._add_attributes(path, vars(part))
            self.holders.append(SavedHolder(Items(part._modules), dict(part._modules), None, {}))
            self._add_class(type(part))
        while self._pending:
            self._visit(*self._pending.popleft())

    def restore(self, only: Collection[Variable] | None = None) -> None:
        for holder, contents, place, variables in self.holders:
            if only is None or (place is not None and place.variable in only):
                put(holder, contents)
            elif chosen := {key: contents[key] for key, variable in variables.items() if variable in only}:
                put(holder, {**holder.read(), **chosen})
        for place, saved in self.owned.items():
            if only is None or place.variable in only:
                saved.restore()

    def _is_new(self, value: Any, detail: str = "") -> bool:
        key = (id(value), detail) if detail else id(value)
        if key in self._seen:
            return False
        self._seen[key] = value  # While it lives, no other object has its id.
        return True

    def _add_attributes(self, path: str, table: dict[str, Any]) -> None:
        variables = {name: Variable(f"{path}.{name}".lstrip(".")) for name in table if name not in _TABLES}
        self._is_new(table)
        self._add_variables(Items(table), variables)

    def _add_variables(self, holder: Holder, variables: dict[Any, Variable]) -> None:
        contents = holder.read()
        present = {key: variable for key, variable in variables.items() if key in contents}
        self.holders.append(SavedHolder(holder, contents, None, present))
        self._pending.extend((VariablePlace(variable), contents[key]) for key, variable in present.items())

    def _add_container(self, place: VariablePlace, holder: Holder) -> None:
        contents = holder.read()
        self.holders.append(SavedHolder(holder, contents, place, {}))
        self._pending.extend((place.at(key), value) for key, value in contents.items())

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_foreign(base) or not self._is_new(base):
                continue
            variables = {}
            for name, value in vars(base).items():
                variable = Variable(f"{base.__name__}.{name}", "class attribute")
                if isinstance(value, types.FunctionType | staticmethod | classmethod | property):
                    self._add_method(name, VariablePlace(variable), value)
                else:
                    variables[name] = variable
            self._add_variables(ClassAttributes(base), variables)

    def _add_method(self, name: str, place: VariablePlace, method: Any) -> None:
        """Only code that a call can reach is followed. The globals of the rest are no concern of the model's."""
        if name in self._used_names or (name.startswith("__") and name != "__init__"):
            self._pending.append((place, method))
        else:
            self._unused_methods[name].append((place, method))

    def _visit(self, place: VariablePlace, value: Any) -> None:
        if value is None or isinstance(value, int | float | str):
            self.leaves[place] = value
        elif isinstance(value, Tensor | np.ndarray):
            self.leaves[place] = self._save(place, value)
        elif len(place.keys) > _DEEPEST:
            return
        elif isinstance(value, tuple):
            self._pending.extend((place.at(index), item) for index, item in enumerate(value))
        elif isinstance(value, bytes | complex | np.generic):
            self.leaves[place] = value
        elif self._is_new(value):
            self._visit_object(place, value)

    def _save(self, place: VariablePlace, value: Tensor | np.ndarray[Any, Any]) -> Any:
        if id(value) in self._saved:
            return self._saved[id(value)]
        saved: SavedTensor | SavedArray
        if type(value) is np.ndarray and value.flags.writeable:
            saved = SavedArray(value)
        elif isinstance(value, Tensor) and _is_dense(value) and (self._with_parameters or type(value) is Tensor):
            saved = SavedTensor(value, self._earlier.get(id(value)))
        else:
            return None
        self._saved[id(value)] = saved
        self.owned[place] = saved
        return saved

    def _visit_object(self, place: VariablePlace, value: Any) -> None:
        if isinstance(value, dict | list | deque | set | bytearray):
            self._add_container(place, Items(value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif parts := _parts_of_callable(value):
            self._pending.extend((place.at(name), getattr(value, name)) for name in parts)
        elif isinstance(value, _PLAIN_OBJECTS) or not _is_foreign(type(value)):
            self._add_class(type(value))
            members = (item for base in type(value).__mro__ for item in vars(base).items())
            slots = [name for name, member in members if inspect.ismemberdescriptor(member) and name[:2] != "__"]
            self._add_container(place, Slots(value, slots))
            if type(value).__dictoffset__:
                self._add_container(place, Items(vars(value)))

    def _visit_function(self, function: types.FunctionType) -> None:
        title = function.__name__
        if inner := vars(function).get("__wrapped__"):
            self._pending.append((VariablePlace(Variable(title, "function")), inner))
        is_ours = str(function.__globals__.get("__name__")).partition(".")[0] == "tosac"
        if is_ours or function.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if self._is_new(cell):
                variable = Variable(f"{name} of {title}", "closure variable")
                self._add_variables(Slots(cell, ["cell_contents"]), {"cell_contents": variable})
        own = {name: Variable(f"{title}.{name}", "function attribute") for name in vars(function)}
        self._add_variables(Items(vars(function)), own)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._pending.append((VariablePlace(Variable(f"of {function.__qualname__}", "default argument")), defaults))
        codes = list(_codes_in(function.__code__))
        self.numbers.update(each for code in codes for each in code.co_consts if type(each) is int)
        names = sorted({name for code in codes for name in code.co_names})
        self._used_names.update(names)
        for name in names:
            self._pending.extend(self._unused_methods.pop(name, ()))
        self._add_globals(function.__globals__, names)

    def _add_globals(self, namespace: dict[str, Any], names: list[str]) -> None:
        """With those of the user's own Python modules that the code may reach, as in `settings.count`."""
        imported = [namespace[name] for name in names if isinstance(namespace.get(name), types.ModuleType)]
        for each in (namespace, *(vars(module) for module in imported if _is_the_users(module))):
            for name in names:
                if self._is_new(each, name):
                    self._add_variables(Global(each, name), {name: Variable(name, "global")})


def are_identical(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if _without_repeats(a).shape == _without_repeats(b).shape:
        a = _without_repeats(a)
        b = _without_repeats(b)
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor is far larger than its memory, and cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _is_foreign(kind: type) -> bool:
    """Such objects, as a logger or a queue, may serve other threads. They are neither read nor put back."""
    return str(kind.__module__).partition(".")[0] in _FOREIGN_PACKAGES


def _is_the_users(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and not file.startswith(_LIBRARY_FOLDERS) and module.__name__ not in _FOREIGN_PACKAGES


def _parts_of_callable(value: Any) -> tuple[str, ...]:
    if isinstance(value, types.MethodType):
        return ("__self__", "__func__")
    if isinstance(value, staticmethod | classmethod):
        return ("__func__",)
    if isinstance(value, functools.partial):
        return ("func", "args", "keywords")
    if isinstance(value, property):
        return ("fget", "fset")
    return ()


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)
