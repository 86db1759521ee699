"""Where Vela would fold a slice, a pad or a reshape into its neighbour, and then lose part of it.

A fence, which is an operator that changes nothing, keeps the two apart.
"""

import math
from collections.abc import Collection

from tosac.targets.ethos_u.vela_faults.view import CONVOLUTIONS, FOLDING, MOST_PADDING, VelaView, gain
from tosac.tosa.builder import TosaBuilder
from tosac_schemas.graph import DType, Op, Shape, Value

_WINDOWED = CONVOLUTIONS | {"MAX_POOL2D", "AVG_POOL2D"}
_BROADCASTING = frozenset({"ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT"})
_ENDS_A_CHAIN = _WINDOWED | {"MATMUL", "RESIZE", "ARGMAX", "GATHER", "REDUCE_SUM"}
_FREE_IN_A_CHAIN = FOLDING | {"CLAMP", "TABLE", "SLICE", "TRANSPOSE", "REVERSE"}
_WRITTEN_IN_SLICES = frozenset({"CONCAT", "PAD", "TILE"})
_LONGEST_CHAIN = 4
_LONGEST_AXIS = 65536


def fence(b: TosaBuilder, x: Value) -> Value:
    """A clamp often costs nothing, because Vela merges it into the layer before once slices have found their place."""
    if x.dtype is DType.BOOL:
        return b.emit("LOGICAL_AND", x, b.scalar(True, x.dtype, x.rank))
    if x.dtype is DType.INT32:
        return b.binary("ADD", x, 0)
    return b.emit("CLAMP", x, min_val=x.dtype.limits[0], max_val=x.dtype.limits[1])


def wall(b: TosaBuilder, x: Value) -> Value:
    """A fence that always takes a pass over memory, and that no chain of operations crosses."""
    if x.dtype not in (DType.INT8, DType.INT16):
        return fence(b, x)
    image = b.reshape(x, (1, -1, *(1, 1, *x.shape)[-2:]))
    copy = b.emit("MAX_POOL2D", image, kernel=(1, 1), stride=(1, 1), pad=(0, 0, 0, 0))
    return b.reshape(copy, x.shape)


def needs_wall(view: VelaView, op: Op, x: Value, suspects: Collection[str]) -> bool:
    producer = view.producers.get(x)
    if producer is None or x.dtype is DType.INT48:
        return False
    is_suspect = any(node in suspects for each in (op, producer) for node in each.origin.nodes[:1])
    return is_suspect or (view.is_u85 and op.kind == "TABLE" and _shares_table_memory(view, op))


def needs_fence(view: VelaView, op: Op, index: int) -> bool:
    x = op.inputs[index]
    if view.comes_from(x, {"SLICE"}, FOLDING) and _ignores_input_slice(view, op, index):
        return True
    if op.kind in ("CONCAT", "PAD"):  # Their operands are written straight into a slice of the result.
        return _ignores_output_slice(view, x)
    if op.kind in CONVOLUTIONS:
        return _absorbs_a_pad_wrongly(view, op)
    if op.kind == "SELECT":
        return _is_stored_in_another_shape(view, x)
    if op.kind == "TRANSPOSE":  # Vela merges a reshape into the transpose after it, even one that makes an output.
        return None in view.users(x) and view.comes_from(x, {"RESHAPE"}, ())
    if op.kind == "RESHAPE":  # It does so even where the reshape reads an output.
        is_transposed = any(user and user.kind == "TRANSPOSE" for user in view.users(op.output))
        return (is_transposed and None in view.users(x)) or _copies_a_rescale_wrongly(view, op)
    rescales_slices = op.kind == "RESCALE" and view.comes_from(x, _WRITTEN_IN_SLICES)
    if rescales_slices and not view.is_u85 and _becomes_a_product(view, op):
        return True  # Vela would make a rescale for each slice.
    if _is_reshaped_reduction(view, op):
        return _overruns_its_tensor(view, op)
    return not view.is_u85 and index == 0 and _broadcasts_in_a_stale_shape(view, op)


def _ignores_input_slice(view: VelaView, op: Op, index: int) -> bool:
    if _adds_or_drops_a_fifth_axis(op):
        return True
    if op.kind in _WINDOWED:
        has_phases = max(op.attrs.get("dilation", (1,))) > 2  # Some are misplaced even with no padding.
        return has_phases or (any(op.attrs["pad"]) and _is_cut_into_pieces(op))
    if view.is_u85 or index:
        return _is_reshaped_reduction(view, op)
    if op.kind == "RESCALE":
        return _becomes_a_product(view, op)
    return op.kind == "MATMUL" or _is_reshaped_reduction(view, op)


def _ignores_output_slice(view: VelaView, x: Value) -> bool:
    layer, last = view.source(x, FOLDING), view.source(x)
    if _is_reshaped_reduction(view, layer):
        return True
    if view.is_u85 or last is None:
        return False
    return view.comes_from(x, {"MATMUL"}, FOLDING) or (last.kind == "RESCALE" and _becomes_a_product(view, last))


def _adds_or_drops_a_fifth_axis(op: Op) -> bool:
    """Vela takes that for no reshape at all, and then applies a slice to the wrong axes."""
    if op.kind != "RESHAPE":
        return False
    before, after = op.inputs[0].shape, op.output.shape
    return max(len(before), len(after)) > 4 and _significant(before) == _significant(after)


def _is_cut_into_pieces(op: Op) -> bool:
    """Vela then counts the padding from the start of the slice, as if it had been taken off already."""
    x, dilation = op.inputs[0], op.attrs.get("dilation", (1,))
    if op.kind == "DEPTHWISE_CONV2D" and 1 < x.shape[-1] < op.output.shape[-1]:
        return True
    return x.shape[0] > 1 or max(dilation) > 2 or max(*x.shape, *op.output.shape) >= _LONGEST_AXIS


def _becomes_a_product(view: VelaView, rescale: Op) -> bool:
    """A U55 rescales to or from 32 bits by multiplying, unless the rescale fuses. Vela's product has no slices."""
    x, result = rescale.inputs[0], rescale.output
    if x.dtype is DType.INT32:
        return not view.comes_from(x, _WINDOWED) and not view.takes_narrow_operands(view.source(x))
    if result.dtype is not DType.INT32:
        return False
    reader = view.only_reader(result)
    if reader is None or not view.takes_narrow_operands(reader):
        return True
    return _is_broadcast_in_steps(reader) or (gain(rescale) != 1 and _stays_in_32_bits(view, reader))


def _stays_in_32_bits(view: VelaView, binary: Op) -> bool:
    """Its operands' gains fuse only together with a rescale that narrows its result."""
    narrowing = view.only_reader(binary.output)
    if narrowing is None or narrowing.kind != "RESCALE" or narrowing.output.dtype is DType.INT32:
        return True
    widening = view.only_reader(narrowing.output)
    if widening is None or widening.kind != "RESCALE" or widening.output.dtype is not DType.INT32:
        return False
    # One that cannot fuse into its reader merges with the narrowing one, if it has no gain.
    return gain(widening) == 1 and not view.takes_narrow_operands(view.only_reader(widening.output))


def _is_broadcast_in_steps(binary: Op) -> bool:
    """Vela does that before it fuses the rescales: for two operands that both grow, and over a batch."""
    growing = sum(x.shape != binary.output.shape for x in binary.inputs[:2])
    return growing == 2 or (growing == 1 and math.prod(binary.output.shape[:-3]) > 1)


def _is_reshaped_reduction(view: VelaView, op: Op | None) -> bool:
    """Vela reshapes a reduction that the NPU cannot do as it stands, and drops the slices of both its tensors."""
    if op is None or not op.kind.startswith("REDUCE_"):
        return False
    shape = op.inputs[0].shape
    native_axes = (-1,) if op.kind == "REDUCE_SUM" else (-3, -2) if view.is_u85 else (-2,)
    return op.attrs["axis"] - len(shape) not in native_axes or math.prod(shape[:-3]) > 1


def _overruns_its_tensor(view: VelaView, reduction: Op) -> bool:
    """If Vela's shape for it happens to be its producer's, the two share a padded layout that has too little room."""
    x, axis, layer = reduction.inputs[0], reduction.attrs["axis"], view.source(reduction.inputs[0], FOLDING)
    if layer is None or _significant(layer.output.shape) == _significant(x.shape):
        return False
    rows = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return reduction.kind == "REDUCE_SUM" or _significant(layer.output.shape) == _significant(rows)


def _significant(shape: Shape) -> Shape:
    return _significant(shape[1:]) if shape[:1] == (1,) else shape


def _absorbs_a_pad_wrongly(view: VelaView, convolution: Op) -> bool:
    """Vela takes a stored 0 for the real zero, and moves any amount of it into the convolution's own padding."""
    x, input_zero = convolution.inputs[0], convolution.inputs[3]
    pad = view.source(x)
    if pad is None or pad.kind != "PAD" or pad.inputs[1].data.item() or any(convolution.attrs["pad"]):
        return False
    return (
        bool(input_zero.data.item())
        or pad.output.shape != x.shape
        or max(pad.attrs["padding"]) > MOST_PADDING
        or (view.comes_from(pad.inputs[0], {"SLICE"}, FOLDING) and _is_cut_into_pieces(convolution))
    )


def _copies_a_rescale_wrongly(view: VelaView, reshape: Op) -> bool:
    """Each of several readers gets its own copy of a rescale, which keeps the shape from before the reshape."""
    rescale = view.source(reshape.inputs[0])
    if rescale is None or rescale.kind != "RESCALE" or view.comes_from(rescale.inputs[0], CONVOLUTIONS):
        return False
    return len(list(view.users(reshape.output))) > 1


def _is_stored_in_another_shape(view: VelaView, x: Value) -> bool:
    """Vela keeps one tensor for both sides of a reshape, and some of its rewrites go by the shape that it has last."""
    producer = view.producers.get(x)
    has_siblings = producer is not None and producer.kind == "RESHAPE" and not view.only_reader(producer.inputs[0])
    return has_siblings or any(reader and reader.kind == "RESHAPE" for reader in view.readers[x])


def _broadcasts_in_a_stale_shape(view: VelaView, op: Op) -> bool:
    """A U55 broadcasts one operand only. Vela spreads the first itself, in whatever shape a reshape last gave it."""
    binary = view.only_reader(op.output) if op.kind == "RESCALE" else op
    if not binary or binary.kind not in _BROADCASTING or binary.output.shape in (x.shape for x in binary.inputs[:2]):
        return False
    first_is_rescaled = view.comes_from(binary.inputs[0], {"RESCALE"}, ())
    return op.output is binary.inputs[0] if first_is_rescaled else op is binary


def _shares_table_memory(view: VelaView, table: Op) -> bool:
    """A U85 loads all of a chain's tables before it starts, and a 16-bit table fills the memory for them."""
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
