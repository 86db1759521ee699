"""What the validators share. They raise without naming the operator, because the library adds that."""

from collections.abc import Mapping
from typing import TypeVar

from tosac_schemas.errors import TosaValueError
from tosac_schemas.graph import DType, Shape, Value
from tosac_schemas.specification import PROFILES, Level, TosaSpecification

Supported = TypeVar("Supported")

ALL_SPECS = TosaSpecification.all_versions_and_profiles()
INT_SPECS = [spec for spec in ALL_SPECS if spec.support_integer()]
FP_SPECS = [spec for spec in ALL_SPECS if spec.support_float()]

# A type table maps a dtype, or a combination of them, to the profile or extension that admits it.
ProfileByType = Mapping[DType, str]
ANY_PROFILE = ""
BOOLS: ProfileByType = {DType.BOOL: ANY_PROFILE}
INTEGERS: ProfileByType = {DType.INT8: "INT", DType.INT16: "INT", DType.INT32: "INT"}
FLOATS: ProfileByType = {DType.FP16: "FP", DType.BF16: "bf16", DType.FP32: "FP"}
ACTIVATIONS: ProfileByType = {DType.INT8: "INT", DType.INT16: "int16", **FLOATS}
MOVABLE: ProfileByType = {**BOOLS, **INTEGERS, **FLOATS}

NAN_MODE = 'str nan_mode="PROPAGATE"'


def specs_with(types: ProfileByType) -> list[TosaSpecification]:
    """The base specifications that admit at least one of `types`."""
    return [spec for spec in ALL_SPECS if any(_has(spec, feature) for feature in types.values())]


def _has(spec: TosaSpecification, feature: str) -> bool:
    return feature in spec.profiles or feature in spec.extensions or feature == ANY_PROFILE


def level() -> Level:
    return TosaSpecification.current().level


def check_type(key: Supported, table: Mapping[Supported, str], what: str = "type") -> None:
    spec, feature = TosaSpecification.current(), table.get(key)
    if feature is None:
        allowed = ", ".join(_show(other) for other, needed in table.items() if _has(spec, needed))
        raise TosaValueError(f"{what} {_show(key)} is not allowed; {spec} takes {allowed or 'none'}")
    if not _has(spec, feature):
        needed = f"the {feature} {'profile' if feature in PROFILES else 'extension'}"
        raise TosaValueError(f"{what} {_show(key)} needs {needed}, which {spec} lacks")


def _show(key: object) -> str:
    return f"({', '.join(map(str, key))})" if isinstance(key, tuple) else str(key)


def check_dtype(name: str, value: Value, dtype: DType) -> None:
    if value.type.dtype is not dtype:
        raise TosaValueError(f"{name} must be {dtype}, not {value.type}")


def check_rank(name: str, value: Value, rank: int) -> None:
    if len(value.type.shape) != rank:
        raise TosaValueError(f"{name} must have rank {rank}, not {value.type}")


def check_axis(value: Value, axis: int) -> None:
    if not 0 <= axis < value.rank:
        raise TosaValueError(f"axis {axis} is outside {value.type}")


def check_range(name: str, values: Shape, least: int, greatest: int) -> None:
    if min(values) < least or max(values) > greatest:
        raise TosaValueError(f"{name} {list(values)} must be from {least} to {greatest}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise TosaValueError(f"{name} must be {' or '.join(choices)}, not {value}")


def check_nan_mode(nan_mode: str = "PROPAGATE") -> None:
    check_choice("nan_mode", nan_mode, ("PROPAGATE", "IGNORE"))


def check_constant(name: str, value: Value, dtype: DType, length: int = 1) -> None:
    if value.type.dtype is not dtype or value.type.shape != (length,):
        raise TosaValueError(f"{name} must be {dtype}[{length}], not {value.type}")
    if not value.is_constant:
        raise TosaValueError(f"{name} must be a constant")


def check_zero_point(name: str, value: Value, dtype: DType) -> None:
    check_constant(name, value, dtype)
    if dtype is not DType.INT8 and value.data.item() != 0:
        raise TosaValueError(f"{name} must be 0 for {dtype}, not {value.data.item()}")


def broadcast(first: Shape, second: Shape) -> Shape:
    if first == second:
        return first
    if len(first) != len(second):
        raise TosaValueError(f"the ranks of {list(first)} and {list(second)} differ")
    if any(a != b and a != 1 and b != 1 for a, b in zip(first, second, strict=True)):
        raise TosaValueError(f"the shapes {list(first)} and {list(second)} do not broadcast")
    return tuple(map(max, first, second))
