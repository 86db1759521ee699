"""The registry of fake operators, and the calls that go through it."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tosac_schemas.errors import TosacError, TosaValueError
from tosac_schemas.graph import Op, Origin, TensorType, Value
from tosac_schemas.registry import Registry, RegistryError
from tosac_schemas.specification import Level, TosaSpecification
from tosac_schemas.tosa.schema import Schema

TypeRule = Callable[..., TensorType | tuple[TensorType, ...]]
SomeRule = TypeVar("SomeRule", bound=TypeRule)


@dataclass(frozen=True, slots=True)
class FakeOp:
    schema: Schema
    rule: TypeRule


_OPERATORS: Registry[tuple[str, TosaSpecification], FakeOp] = Registry("fake TOSA operator")
_SCHEMAS: dict[str, Schema] = {}
_observers: list[Callable[[Schema], None]] = []

_LEFT_OUT = {
    **dict.fromkeys(("COND_IF", "WHILE_LOOP"), "control flow is not supported; unroll it or keep it on the CPU"),
    **dict.fromkeys(
        ("VARIABLE", "VARIABLE_READ", "VARIABLE_WRITE"),
        "variables are not supported; pass the state in as an input and out as an output",
    ),
    **dict.fromkeys(("CONST", "CONST_SHAPE"), "constants are values with data, and shapes are static attributes"),
    "CUSTOM": "its meaning is not defined by TOSA, so it cannot be checked",
}


def register_fake_tosa_op(schema: str, specs: Iterable[TosaSpecification | str]) -> Callable[[SomeRule], SomeRule]:
    """Register a function that validates an operator and returns the type, or types, of its result.

    The function gets the operands as `Value`s and the attributes by name, and runs with the specification current.
    The operator exists in each of `specs`, and in any specification that adds profiles or extensions to one of them.
    """
    parsed = Schema.parse(schema)
    keys = [(parsed.name, _as_specification(spec)) for spec in ([specs] if isinstance(specs, str) else specs)]
    if not keys:
        raise RegistryError(f"{parsed.name} must be registered for at least one specification")

    def register(rule: SomeRule) -> SomeRule:
        earlier = _SCHEMAS.get(parsed.name)
        if earlier and earlier != parsed:
            raise RegistryError(f"{parsed.name} is already registered with the schema {earlier.text}")
        _OPERATORS.add(keys, FakeOp(parsed, rule))
        _operators_of.cache_clear()
        if not earlier:
            _SCHEMAS[parsed.name] = parsed
            for observer in _observers:
                observer(parsed)
        return rule

    return register


def _as_specification(spec: object) -> TosaSpecification:
    return spec if isinstance(spec, TosaSpecification) else TosaSpecification.create_from_string(str(spec))


def observe_registrations(observer: Callable[[Schema], None]) -> None:
    """Call `observer` once for each operator, whether it is registered already or later."""
    _observers.append(observer)
    for schema in tuple(_SCHEMAS.values()):
        observer(schema)


@functools.cache
def _operators_of(spec: TosaSpecification) -> dict[str, FakeOp]:
    # The most specific registration comes last, and so wins.
    keys = sorted(_OPERATORS, key=lambda key: len(key[1].profiles) + len(key[1].extensions))
    return {name: _OPERATORS[name, needed] for name, needed in keys if spec.includes(needed)}


def get_registered_tosa_ops(spec: TosaSpecification | None = None) -> dict[str, FakeOp]:
    """The operators of `spec`, or of the current specification, by name."""
    return dict(_operators_of(spec or TosaSpecification.current()))


def infer(
    spec: TosaSpecification, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any]
) -> tuple[TensorType, ...]:
    """The types of an operator's results. Raises `TosaValueError` if `spec` forbids the call."""
    return _call(spec, kind, inputs, attrs)[0]


def make_op(
    spec: TosaSpecification, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any], origin: Origin | None = None
) -> Op:
    """A validated operator, with every attribute filled in and fresh outputs."""
    types, bound = _call(spec, kind, inputs, attrs)
    return Op(kind, tuple(inputs), tuple(map(Value, types)), bound, origin or Origin())


def _call(
    spec: TosaSpecification, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any]
) -> tuple[tuple[TensorType, ...], dict[str, Any]]:
    fake = _operators_of(spec).get(kind)
    if fake is None:
        raise TosaValueError(_why_absent(spec, kind), kind)
    schema = fake.schema
    operands = (inputs,) if schema.takes_list else inputs
    if len(operands) != len(schema.operands):
        raise TosacError(f"{len(inputs)} operands do not fit {schema.text}")
    bound = schema.bind(attrs)
    try:
        for value in inputs:
            _check_size(value.type, spec.level)
        with spec:
            result = fake.rule(*operands, **bound)
        types = (result,) if isinstance(result, TensorType) else tuple(result)
        for type in types:
            _check_size(type, spec.level)
    except TosaValueError as error:
        if error.op:
            raise
        raise TosaValueError(error.reason, kind) from None
    return types, bound


def _why_absent(spec: TosaSpecification, kind: str) -> str:
    if others := [str(other) for name, other in _OPERATORS if name == kind]:
        return f"not in {spec}; it needs {' or '.join(others)}"
    return _LEFT_OUT.get(kind, f"{spec} has no such operator")


def _check_size(type: TensorType, level: Level) -> None:
    shape = type.shape
    if len(shape) > level.max_rank:
        raise TosaValueError(f"{type} has rank {len(shape)}; level {level.name} allows {level.max_rank}")
    if shape and min(shape) < 1:
        raise TosaValueError(f"{type} is empty or dynamic; every dimension must be a fixed size of at least 1")
    size = math.prod(shape)
    near_the_limit = size >> level.max_log2_size - 3
    if near_the_limit and (size >> level.max_log2_size or type.nbytes >> level.max_log2_size + 1):
        raise TosaValueError(f"{type} is too large for level {level.name}")
