"""Steering a TOSA graph around the forms that Vela miscompiles without a word. docs/targets.md lists them.

Most are faults of fusion: Vela folds a slice, a pad or a rescale into its neighbour and then loses part of it.
A fence, which is an operator that changes nothing, keeps the two apart.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from tosac.tosa.builder import TosaBuilder
from tosac_schemas.graph import DType, Graph, Op, Value, constant

_VANISHING = frozenset({"RESHAPE", "IDENTITY"})
_FOLDING = _VANISHING | {"RESCALE", "CAST"}  # These can become part of a neighbour, and bring its slice along.
_CONVOLUTIONS = frozenset({"CONV2D", "DEPTHWISE_CONV2D"})
_SUMS = frozenset({"ADD", "SUB"})
_ORDERINGS = frozenset({"MAXIMUM", "MINIMUM", "EQUAL", "GREATER", "GREATER_EQUAL"})
_ENDS_A_CHAIN = _CONVOLUTIONS | {"MATMUL", "MAX_POOL2D", "AVG_POOL2D", "RESIZE", "ARGMAX", "GATHER", "REDUCE_SUM"}
_FREE_IN_A_CHAIN = _FOLDING | {"CLAMP", "TABLE", "SLICE", "TRANSPOSE", "REVERSE"}
_LONGEST_CHAIN = 4
_MOST_PADDING = 127  # The registers for the top and the left have seven bits, and Vela drops the rest.


def avoid_vela_faults(graph: Graph, b: TosaBuilder, is_u85: bool, suspects: Collection[str] = ()) -> Graph:
    """With the same results in the same tensors. Nothing fuses with the operators of the FX nodes in `suspects`."""
    view = _View(graph)
    for op in graph.ops:
        b.origin = op.origin
        inputs = list(op.inputs)
        for index, x in enumerate(op.inputs):
            if x.is_constant:
                continue
            if _borders_on_a_suspect(view, op, x, suspects) or (is_u85 and _shares_table_memory(view, op)):
                inputs[index] = _wall(b, x)
            elif _would_fuse_wrongly(view, op, index, is_u85):
                inputs[index] = _fence(b, x)
        fenced = replace(op, inputs=tuple(inputs))
        if max(op.attrs.get("pad", (0,))) > _MOST_PADDING:
            fenced = _with_explicit_padding(b, fenced)
        elif op.kind == "RESCALE" and _would_be_clamped(view, op, is_u85):
            fenced = _as_a_product(b, fenced)
        elif op.kind == "RESCALE" and is_u85 and _rescales_48_bits(view, op):
            fenced = _with_15_bit_multipliers(fenced)
        b.ops.append(fenced)
    return Graph(graph.inputs, tuple(b.ops), graph.outputs)


class _View:
    """The graph as Vela sees it, without the operators that it removes."""

    def __init__(self, graph: Graph) -> None:
        self.producers, self.readers = graph.producers(), graph.readers()

    def source(self, x: Value, through: Collection[str] = _VANISHING) -> Op | None:
        op = self.producers.get(x)
        while op and op.kind in through:
            op = self.producers.get(op.inputs[0])
        return op

    def users(self, x: Value) -> Iterator[Op | None]:
        for op in self.readers[x]:
            yield from self.users(op.output) if op and op.kind in _VANISHING else (op,)

    def comes_from(self, x: Value, kind: str, through: Collection[str] = _VANISHING) -> bool:
        source = self.source(x, through)
        return source is not None and source.kind == kind


def _fence(b: TosaBuilder, x: Value) -> Value:
    """A clamp often costs nothing, because Vela merges it into the layer before once slices have found their place."""
    if x.dtype is DType.BOOL:
        return b.emit("LOGICAL_AND", x, b.scalar(True, x.dtype, x.rank))
    if x.dtype is DType.INT32:
        return b.binary("ADD", x, 0)
    return b.emit("CLAMP", x, min_val=x.dtype.limits[0], max_val=x.dtype.limits[1])


def _wall(b: TosaBuilder, x: Value) -> Value:
    """A fence that always takes a pass over memory, and that no chain of operations crosses."""
    if x.dtype not in (DType.INT8, DType.INT16):
        return _fence(b, x)
    image = b.reshape(x, (1, -1, *(1, 1, *x.shape)[-2:]))
    copy = b.emit("MAX_POOL2D", image, kernel=(1, 1), stride=(1, 1), pad=(0, 0, 0, 0))
    return b.reshape(copy, x.shape)


def _borders_on_a_suspect(view: _View, op: Op, x: Value, suspects: Collection[str]) -> bool:
    producer = view.producers.get(x)
    nodes = {node for each in (op, producer) if each for node in each.origin.nodes[:1]}
    return not nodes.isdisjoint(suspects) and producer is not None and x.dtype is not DType.INT48


def _would_fuse_wrongly(view: _View, op: Op, index: int, is_u85: bool) -> bool:
    x = op.inputs[index]
    if _forgets_slices(op) or (op.kind == "MATMUL" and index == 0 and not is_u85):
        return view.comes_from(x, "SLICE", _FOLDING)
    if op.kind in ("CONCAT", "PAD"):  # Their operands are written straight into a slice of the result.
        return _forgets_slices(view.source(x, _FOLDING))
    if op.kind in _CONVOLUTIONS:
        return _absorbs_a_pad_wrongly(view, op)
    if op.kind == "RESHAPE" and len(list(view.users(op.output))) > 1:
        # Each reader gets a copy of the rescale, which keeps the shape from before the reshape.
        rescale = view.source(x)
        layer = rescale and view.source(rescale.inputs[0])
        return view.comes_from(x, "RESCALE") and not (layer and layer.kind in _CONVOLUTIONS)
    return False


def _forgets_slices(op: Op | None) -> bool:
    """Vela reshapes a reduction that the NPU cannot do as it stands, and drops the slices of both its tensors."""
    if op is None or not op.kind.startswith("REDUCE_"):
        return False
    shape = op.inputs[0].shape
    native_axes = (-1,) if op.kind == "REDUCE_SUM" else (-3, -2)
    return op.attrs["axis"] - len(shape) not in native_axes or math.prod(shape[:-3]) > 1


def _absorbs_a_pad_wrongly(view: _View, convolution: Op) -> bool:
    """Vela takes a stored 0 for the real zero, and moves any amount of it into the convolution's own padding."""
    pad = view.source(convolution.inputs[0])
    if pad is None or pad.kind != "PAD" or pad.inputs[1].data.item() or any(convolution.attrs["pad"]):
        return False
    is_reshaped = pad.output.shape != convolution.inputs[0].shape
    return is_reshaped or bool(convolution.inputs[3].data.item()) or max(pad.attrs["padding"]) > _MOST_PADDING


def _with_explicit_padding(b: TosaBuilder, op: Op) -> Op:
    """The operator keeps what fits, and so Vela will not absorb the rest again."""
    x, kept = op.inputs[0], tuple(min(size, _MOST_PADDING) for size in op.attrs["pad"])
    fill = op.inputs[3] if op.kind in _CONVOLUTIONS else b.scalar(x.dtype.limits[0], x.dtype)
    rest = (size - own for size, own in zip(op.attrs["pad"], kept, strict=True))
    padded = b.emit("PAD", x, fill, padding=(0, 0, *rest, 0, 0))
    return replace(op, inputs=(padded, *op.inputs[1:]), attrs={**op.attrs, "pad": kept})


def _gain(rescale: Op) -> float:
    return float(np.ldexp(rescale.inputs[1].data.astype(float), -rescale.inputs[2].data.astype(int)).max())


def _would_be_clamped(view: _View, rescale: Op, is_u85: bool) -> bool:
    """Fused into the layer before it, a widening rescale is clamped to the range of its narrow input."""
    x, input_zero = rescale.inputs[0], rescale.inputs[3]
    if x.dtype.bits >= rescale.output.dtype.bits or input_zero.data.item() or _gain(rescale) <= 1:
        return False
    source = view.source(x)
    if source is None or source.kind == "TABLE" or (source.kind == "RESCALE" and _gain(source) != 1):
        return False  # None of these takes another scale.
    readers = view.readers[rescale.output]
    if len(readers) == 1 and (reader := readers[0]) and reader.kind in (_SUMS | _ORDERINGS if is_u85 else _SUMS):
        widenings = [view.producers.get(operand) for operand in reader.inputs]
        return not all(op and op.kind == "RESCALE" and op.inputs[0].dtype is x.dtype for op in widenings)
    return True


def _as_a_product(b: TosaBuilder, rescale: Op) -> Op:
    x, multiplier, shift = rescale.inputs[:3]
    product = b.binary("MUL", b.rescale(x, 1, DType.INT32), multiplier.data.item(), shift.data.item())
    if rescale.output.dtype is not DType.INT32:
        b.rescale(product, 1, rescale.output.dtype)
    return replace(b.ops.pop(), outputs=rescale.outputs)


def _rescales_48_bits(view: _View, rescale: Op) -> bool:
    """By way of 32 bits. Both rescales fuse into the layer, whose record has room for 15 bits of multiplier."""
    source = view.source(rescale.inputs[0])
    return source is not None and source.kind == "RESCALE" and source.inputs[0].dtype is DType.INT48


def _with_15_bit_multipliers(rescale: Op) -> Op:
    x, multiplier, *others = rescale.inputs
    rounded = np.minimum(multiplier.data.astype(np.int64) + 2**15 >> 16, 2**15 - 1) << 16
    return replace(rescale, inputs=(x, constant(rounded, DType.INT32), *others))


def _shares_table_memory(view: _View, table: Op) -> bool:
    """A U85 loads all of a chain's tables before it starts, and a 16-bit table fills the memory for them."""
    if table.kind != "TABLE":
        return False
    pending = [(table.inputs[0], 0)]
    while pending:
        x, length = pending.pop()
        op = view.producers.get(x)
        if op is None or op.kind in _ENDS_A_CHAIN or len(view.readers[x]) > 1:
            continue
        if op.kind == "TABLE" and length and DType.INT16 in (op.inputs[0].dtype, table.inputs[0].dtype):
            return True
        length += op.kind not in _FREE_IN_A_CHAIN
        if length < _LONGEST_CHAIN:
            pending += [(operand, length) for operand in op.inputs]
    return False
