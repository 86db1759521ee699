"""Graphs of the TOSA dialect as MLIR text.

The text is in MLIR's generic form, because TOSA's own syntax changes from one release to the next.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, Op, Origin, Value
from tosac_serializer import tosa_format as fmt

_ELEMENTS = dict(zip(fmt.DTYPES, ("i1", "i4", "i8", "i16", "i32", "i48", "f32", "f16", "bf16"), strict=True))
_ENUMS = {"mode": "resize_mode", "nan_mode": "nan_mode", "rounding_mode": "rounding_mode"}
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')

Typed = tuple[str, str]  # an SSA name and its type


def write_mlir(graph: Graph) -> str:
    """A module with one function, `main`. Each operator's location names its module and source line."""
    known = {value: (f"%arg{i}", _tensor(value)) for i, value in enumerate(graph.inputs)}
    lines: list[str] = []

    def emit(
        name: str, operands: list[Typed], attrs: dict[str, str], types: list[str], suffix: str = ""
    ) -> list[Typed]:
        results = [f"%v{len(lines)}" + (f"_{i}" if i else "") for i in range(len(types))]
        properties = f" <{{{', '.join(f'{key} = {text}' for key, text in attrs.items())}}}>" if attrs else ""
        signature = f"{_listed(type for _, type in operands)} -> {_listed(types)}"
        assignment = f"{', '.join(results)} = " if results else ""
        lines.append(f'    {assignment}"{name}"{_listed(ssa for ssa, _ in operands)}{properties} : {signature}{suffix}')
        return list(zip(results, types, strict=True))

    def use(value: Value) -> Typed:
        if value not in known:
            (known[value],) = emit("tosa.const", [], {"values": _dense(value)}, [_tensor(value)])
        return known[value]

    for op in graph.ops:
        if op.kind not in fmt.OPCODES:
            raise TosacError(f"{op.kind} is not a TOSA 1.0 operator, so MLIR's TOSA dialect cannot hold it")
        operands = [use(value) for value in op.inputs]
        for i, name in enumerate(fmt.SHAPE_OPERANDS.get(op.kind, ()), 1):
            shape = list(op.attrs[name])
            values = f"dense<{shape or ''}> : tensor<{len(shape)}xindex>"
            operands[i:i] = emit("tosa.const_shape", [], {"values": values}, [f"!tosa.shape<{len(shape)}>"])
        attrs = {name: _attribute(op, name, op.attrs[name]) for name in fmt.ATTRIBUTES.get(op.kind, ())}
        types = [_tensor(value) for value in op.outputs]
        results = emit(f"tosa.{op.kind.lower()}", operands, attrs, types, _location(op.origin))
        known.update(zip(op.outputs, results, strict=True))
    emit("func.return", [use(value) for value in graph.outputs], {}, [])

    signature = f"{_listed(map(_tensor, graph.inputs))} -> {_listed(map(_tensor, graph.outputs))}"
    arguments = _listed(": ".join(known[value]) + _location(Origin(module=value.name)) for value in graph.inputs)
    head = f'  "func.func"() <{{function_type = {signature}, sym_name = "main"}}> ({{\n  ^bb0{arguments}:'
    return "\n".join(['"builtin.module"() ({', head, *lines, "  }) : () -> ()", "}) : () -> ()", ""])


def _listed(items: Iterable[str]) -> str:
    return f"({', '.join(items)})"


def _tensor(value: Value) -> str:
    if value.dtype not in _ELEMENTS:
        raise TosacError(f"TOSA 1.0 has no type {value.dtype}, which {value} needs")
    return f"tensor<{'x'.join([*map(str, value.shape), _ELEMENTS[value.dtype]])}>"


def _dense(value: Value) -> str:
    # MLIR's raw layout is its own affair for widths that are not those of C.
    if value.dtype in (DType.BOOL, DType.INT4, DType.INT48) or (value.dtype.is_integer and value.type.size == 1):
        array = fmt.checked_int4(value.data) if value.dtype is DType.INT4 else np.asarray(value.data)
        return f"dense<{str(array.tolist()).lower()}> : {_tensor(value)}"
    return f'dense<"0x{fmt.pack(value.data, value.dtype).hex()}"> : {_tensor(value)}'


def _attribute(op: Op, name: str, value: Any) -> str:
    if name in _ENUMS:
        return f"#tosa.{_ENUMS[name]}<{'NEAREST_NEIGHBOR' if value == 'NEAREST' else value}>"
    if name in fmt.LISTS:
        return f"array<{'i32' if name == 'perms' else 'i64'}: {', '.join(map(str, value))}>"
    if name in fmt.BOUNDS:
        dtype = op.output.dtype
        # Only a bit pattern can spell infinity.
        literal = f"0x{fmt.pack_bound(value, dtype)[::-1].hex()}" if dtype.is_float else int(value)
        return f"{literal} : {_ELEMENTS[dtype]}"
    if name == "acc_type":
        return _ELEMENTS[value]
    return f"{value} : i32" if name == "axis" else str(value).lower()


def _location(origin: Origin) -> str:
    name = origin.module or "".join(origin.nodes[:1])
    place = f"{_quoted(origin.file)}:{origin.line}:0" if origin.file else ""
    text = _quoted(name) + (place and f"({place})") if name else place
    return text and f" loc({text})"


def _quoted(text: str) -> str:
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%02X" % match[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'
