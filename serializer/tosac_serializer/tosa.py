"""Graphs of the TOSA dialect to and from `.tosa` files."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, TypeVar

from tosac_schemas.errors import TosacError, TosaValueError
from tosac_schemas.graph import DType, Graph, Op, Shape, TensorType, Value
from tosac_schemas.specification import LEVELS, TosaSpecification
from tosac_schemas.tosa import make_op
from tosac_serializer import tosa_format as fmt
from tosac_serializer.flatbuffer import Reader, Table, Writer

EnumMember = TypeVar("EnumMember")

_IDENTIFIER = "TOSA"
_MAIN = "main"
_MAX_RANK = LEVELS["none"].max_rank
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(fmt.DTYPES, 1)}


class _Names:
    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name


def tensor_names(graph: Graph) -> dict[Value, str]:
    """The name of each value in the file. Equal unnamed constants of shape [1] are one tensor there."""
    values = dict.fromkeys([*graph.inputs, *graph.outputs, *graph.producers(), *graph.constants()])
    names, found = _Names(), {}
    for value in values:
        if value.name:
            printable = value.name.isprintable()
            found[value] = names.unique(value.name if printable else value.name.encode("unicode_escape").decode())
    shared: dict[tuple[DType, bytes], str] = {}
    for value in values:
        if value.name:
            continue
        if value.is_constant and value.type.shape == (1,):
            key = (value.type.dtype, value.data.tobytes())
            found[value] = shared.get(key) or shared.setdefault(key, names.unique("const"))
        else:
            found[value] = names.unique("const" if value.is_constant else "tensor")
    return found


def write_tosa(graph: Graph) -> bytes:
    """A TOSA 1.0.0 file. The same graph gives the same bytes."""
    return _GraphWriter(graph).write()


class _GraphWriter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._names, self._out = graph, tensor_names(graph), Writer()
        self._shape_names = _Names(list(self._names.values()))
        self._ints = functools.cache(self._out.ints)
        self._attribute_table = functools.cache(self._write_attribute_table)
        self._no_attributes, self._no_inputs = self._out.table(""), self._out.objects([])
        self._operators: list[int] = []
        self._tensors: list[int] = []
        self._shapes: list[int] = []
        self._written: dict[str | Shape, int] = {}  # where the name of each tensor and shape is

    def write(self) -> bytes:
        out = self._out
        inputs = out.objects([self._tensor(value) for value in self._graph.inputs])
        for op in self._graph.ops:
            operands = [self._tensor(value) for value in op.inputs]
            operands[1:1] = [self._shape(tuple(op.attrs[name])) for name in fmt.SHAPE_OPERANDS.get(op.kind, ())]
            results = [self._tensor(value) for value in op.outputs]
            self._operator(op.kind, self._attributes(op), out.objects(operands), results)
        outputs = out.objects([self._tensor(value) for value in self._graph.outputs])
        operators, tensors, shapes = map(out.objects, (self._operators, self._tensors, self._shapes))
        name = out.string(_MAIN)
        block = out.table("oooooo", name, operators, tensors, inputs, outputs, shapes)
        region = out.table("oo", name, out.objects([block]))
        version = out.table("ssss", 1, 0, 0, False)
        return out.finish(out.table("oo", version, out.objects([region])), _IDENTIFIER)

    def _operator(self, kind: str, attributes: int, inputs: int, outputs: list[int]) -> None:
        if (code := fmt.OPCODES.get(kind)) is None:
            raise TosacError(f"{kind} is not a TOSA 1.0 operator, so a .tosa file cannot hold it")
        self._operators.append(self._out.table("ssooo", code, code, attributes, inputs, self._out.objects(outputs)))

    def _tensor(self, value: Value) -> int:
        name = self._names[value]
        return self._written.get(name) or self._write_tensor(value, name)

    def _write_tensor(self, value: Value, name: str) -> int:
        out, type = self._out, value.type
        if type.dtype not in _DTYPE_CODES:
            raise TosacError(f"TOSA 1.0 has no type {type.dtype}, which {name} needs")
        position = self._written[name] = out.string(name)
        fields = (position, self._ints(type.shape), _DTYPE_CODES[type.dtype])
        if value.is_constant:
            self._tensors.append(out.table("ooso", *fields, out.vector(fmt.pack(value.data, type.dtype))))
            self._operator("CONST", self._no_attributes, self._no_inputs, [position])
        else:
            self._tensors.append(out.table("oos", *fields))
        return position

    def _shape(self, shape: Shape) -> int:
        out = self._out
        if shape not in self._written:
            name = self._written[shape] = out.string(self._shape_names.unique("shape"))
            self._shapes.append(out.table("oso", name, len(shape), out.vector(struct.pack(f"<{len(shape)}q", *shape))))
            self._operator("CONST_SHAPE", self._no_attributes, self._no_inputs, [name])
        return self._written[shape]

    def _attributes(self, op: Op) -> int:
        names = fmt.ATTRIBUTES.get(op.kind, ())
        values = [op.attrs[name] for name in names]
        return self._attribute_table(names, tuple(values), op.outputs[0].dtype) if names else self._no_attributes

    def _write_attribute_table(self, names: tuple[str, ...], values: tuple[Any, ...], dtype: DType) -> int:
        layout, fields = "", []
        for name, value in zip(names, values, strict=True):
            if name in fmt.ENUMS:
                value = fmt.ENUMS[name].index(value) + 1
            elif name in fmt.LISTS:
                value = self._ints(value)
            elif name in fmt.BOUNDS:
                value = self._out.vector(fmt.pack_bound(value, dtype).ljust(8, b"\0"))
            layout += "o" if name in fmt.LISTS or name in fmt.BOUNDS else "s"
            fields.append(value)
        return self._out.table(layout, *fields)


def read_tosa(data: bytes, spec: TosaSpecification | None = None) -> Graph:
    """The graph in a file, validated against `spec`, or else against all of TOSA 1.0. Any fault is a `TosacError`."""
    spec = spec or TosaSpecification.widest()
    block = _main_block(data)
    tensors = {tensor.string(0): tensor for tensor in block.tables(2)}
    types = {name: _read_type(tensor) for name, tensor in tensors.items()}
    stored_shapes = {shape.string(0): shape for shape in block.tables(5)}
    operators = [(_member(fmt.OPERATORS, table.scalar(0), "operator"), table) for table in block.tables(1)]
    values: dict[str, Value] = {}
    shapes: dict[str, Shape] = {}

    def define(name: str, is_constant: bool = False) -> Value:
        if name in values:
            raise TosacError(f"the tensor {name!r} is defined twice")
        type = _look_up(types, name)
        values[name] = Value(type, name, fmt.unpack(tensors[name].data(3), type) if is_constant else None)
        return values[name]

    inputs = tuple(map(define, block.strings(3)))
    for kind, table in operators:
        for name in table.strings(4) if kind in ("CONST", "CONST_SHAPE") else ():
            if kind == "CONST":
                define(name, is_constant=True)
            else:
                shapes[name] = _read_shape(_look_up(stored_shapes, name))

    ops = []
    for kind, table in operators:
        if kind in ("CONST", "CONST_SHAPE"):
            continue
        names, shape_attrs = table.strings(3), fmt.SHAPE_OPERANDS.get(kind, ())
        attrs: dict[str, Any] = {
            attr: _look_up(shapes, name) for attr, name in zip(shape_attrs, names[1:], strict=False)
        }
        operands = [_look_up(values, name) for name in names[:1] + names[1 + len(shape_attrs) :]]
        outputs = tuple(map(define, table.strings(4)))
        if outputs:
            attrs |= _read_attributes(kind, table, outputs[0].dtype)
        op = make_op(spec, kind, operands, attrs)
        inferred, declared = ([str(value.type) for value in each] for each in (op.outputs, outputs))
        if inferred != declared:
            raise TosaValueError(f"gives {', '.join(inferred)}, but the file says {', '.join(declared)}", kind)
        ops.append(Op(kind, op.inputs, outputs, op.attrs))
    return Graph(inputs, tuple(ops), tuple(_look_up(values, name) for name in block.strings(4)))


def _main_block(data: bytes) -> Table:
    root = Reader(data).root(_IDENTIFIER)
    version = root.table(0)
    if version.scalar(0) != 1:
        raise TosacError(f"the file is TOSA {version.scalar(0)}.{version.scalar(1)}; only 1.0 can be read")
    blocks = [block for region in root.tables(1)[:1] for block in region.tables(1)]
    if not blocks:
        raise TosacError("the file holds no graph")
    return blocks[0]


def _look_up(known: dict[str, EnumMember], name: str) -> EnumMember:
    if name not in known:
        raise TosacError(f"the file uses {name!r} without defining it first")
    return known[name]


def _member(members: Sequence[EnumMember], code: int, what: str) -> EnumMember:
    if not 1 <= code <= len(members):
        raise TosacError(f"the file has {what} number {code}, which is not supported")
    return members[code - 1]


def _read_type(tensor: Table) -> TensorType:
    shape = tensor.ints(1)
    if len(shape) > _MAX_RANK or min(shape, default=1) < 1 or tensor.scalar(5, size=1):
        raise TosacError(f"the tensor {tensor.string(0)!r} needs a fixed, non-empty shape of rank {_MAX_RANK} at most")
    return TensorType(shape, _member(fmt.DTYPES, tensor.scalar(2), "type"))


def _read_shape(shape: Table) -> Shape:
    length = shape.scalar(1)
    if not 0 <= length <= 2 * _MAX_RANK:
        raise TosacError(f"the shape {shape.string(0)!r} has {length} entries")
    return tuple(fmt.unpack(shape.data(2), TensorType((length,), DType.INT64)).tolist())


def _read_attributes(kind: str, operator: Table, out_dtype: DType) -> dict[str, Any]:
    attrs: dict[str, Any] = {"out_dtype": out_dtype} if kind in ("CAST", "MATMUL", "RESCALE") else {}
    for field, name in enumerate(fmt.ATTRIBUTES.get(kind, ())):
        table = operator.table(2)
        if name in fmt.ENUMS:
            attrs[name] = _member(fmt.ENUMS[name], table.scalar(field), name)
        elif name in fmt.LISTS:
            attrs[name] = table.ints(field)
        elif name in fmt.BOUNDS:
            attrs[name] = fmt.unpack(table.data(field), TensorType((), out_dtype)).item()
        else:
            attrs[name] = table.scalar(field, size=4 if name == "axis" else 1)
    return attrs
