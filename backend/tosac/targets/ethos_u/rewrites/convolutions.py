"""Equivalent forms of a convolution, and the choice among them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tosac.ir.builder import Rebuilder
from tosac.ir.evaluate import scalar_function
from tosac.ir.expr import Expr, concat
from tosac.ir.kinds import Kind
from tosac.ir.layer import Layer
from tosac.ir.shapes import window_counts
from tosac.targets.ethos_u.rewrites.cost import Npu
from tosac_schemas.graph import Array, Graph, Op, Shape

_WORTHWHILE = 0.9  # the model is rough, so a smaller gain is not trusted
_LONGEST_STRIDE = 3
_TALLEST_KERNEL = 64


@dataclass(frozen=True)
class _Block:
    """A convolution and the activations that the NPU applies on its way out."""

    ops: Sequence[Op]
    npu: Npu
    may_reshape_input: bool
    may_split_output: bool = True

    def apply(self, layer: Layer, x: Expr) -> Expr:
        builder, origin = x.builder, x.builder.origin
        builder.origin = self.ops[0].origin
        y = layer.apply(x, self.ops[0].output.type)
        for op in self.ops[1:]:
            builder.origin = op.origin
            operands = (Expr(builder, value) if value.is_constant else y for value in op.inputs)
            y = builder.emit(op.kind, *operands, like=op.output.type, **op.attrs)
        builder.origin = origin
        return y


def tune_convolutions(graph: Graph, npu: Npu) -> Graph:
    new, readers = Rebuilder(graph), graph.readers()
    blocks: dict[Op, _Block] = {}  # by the last operator that each replaces
    for conv in (op for op in graph.ops if op.kind == Kind.CONV and not _is_depthwise(op)):
        ops = [conv]
        while (reader := _only(readers[ops[-1].output])) and scalar_function(reader) and reader.output.type.quant:
            ops.append(reader)
        view = _only(readers[ops[-1].output])
        last = view if view and view.kind == Kind.VIEW and _rows_of(view, conv) else ops[-1]
        blocks[last] = _Block(ops, npu, len(readers[conv.inputs[0]]) == 1)

    def rule(op: Op) -> Expr | None:
        if (block := blocks.get(op)) is None:
            return None
        x, written = new[block.ops[0].inputs[0]], Layer.of(block.ops[0])
        if op.kind != Kind.VIEW and _is_sparse_sequence(written, x.shape, npu):
            return _along_columns(block, _cheapest_groups(written, x.shape, npu), x)
        layer = _cheapest_dilation(_cheapest_groups(written, x.shape, npu), x.shape, npu)
        if op.kind != Kind.VIEW:
            return _best_form(block, layer, x) or (None if layer is written else block.apply(layer, x))
        rows = [layer.with_outputs(channels) for channels in _rows_of(op, block.ops[0])]
        block = replace(block, may_reshape_input=block.may_reshape_input and len(rows) == 1)
        block = replace(block, may_split_output=False)  # bands within rows would need a copy
        parts = [_best_form(block, row, x) or block.apply(row, x) for row in rows]
        return concat(parts, 2).reshape(*op.output.shape)

    return new.run(rule)


def _only(readers: list[Op | None]) -> Op | None:
    return readers[0] if len(set(readers)) == 1 else None


def _is_depthwise(op: Op) -> bool:
    return bool(op.attrs["groups"] == op.inputs[0].shape[3] == op.output.shape[3] > 1)


def _is_sparse_sequence(layer: Layer, shape: Shape, npu: Npu) -> bool:
    """A 1-D layer so dilated that multiplying by the zeros between its taps would set the pace."""
    taps, gap = layer.kernel[1], layer.dilation[1]
    one_row = shape[:2] == (1, 1) and not any(layer.pad[:2]) and layer.stride[1] == 1
    stuffed = (1, (taps - 1) * gap // (2 - gap % 2) + 1)
    return (
        one_row
        and gap > 2
        and taps <= _TALLEST_KERNEL
        and _cycles(layer, shape, npu, stuffed) > 1.8 * _cycles(layer, shape, npu)
    )


def _rows_of(view: Op, conv: Op) -> list[Array]:
    """If `view` only deals each pixel's channels out to a few rows, as a pixel shuffle does, the channels of each row.

    One convolution for each row, side by side, then has the shuffled order with no transpose.
    """
    batch, height, width, channels = conv.output.shape
    shuffle = view.attrs["shuffle"]
    groups = shuffle.inverse().groups((batch * height, width, channels))
    if not shuffle.moves or conv.attrs["groups"] > 1 or groups is None:
        return []
    lines, columns, depths = groups
    run = columns[0][1] if columns else channels  # how many channels stay together
    if lines not in ([], [(batch * height, width * channels)]) or len(columns) > 1 or channels > 8 * run:
        return []
    places = np.zeros(1, np.int64)
    for size, stride in depths:
        places = (places[:, None] + np.arange(size) * stride).ravel()
    return list(np.argsort(places).reshape(-1, run))


def _cycles(layer: Layer, shape: Shape, npu: Npu, kernel: Shape | None = None, groups: int | None = None) -> float:
    groups = groups or layer.groups
    pixels = shape[0] * math.prod(window_counts(shape, layer.kernel, layer.stride, layer.pad, layer.dilation))
    outputs, size = len(layer.weight) // groups, layer.weight.size // groups
    return groups * npu.convolving(pixels, outputs, kernel or layer.kernel, shape[3] // groups, size)


def _cheapest_groups(layer: Layer, shape: Shape, npu: Npu) -> Layer:
    """Each group is an operator of its own, so narrow groups are joined. A depth multiplier is slowest of all."""
    counts = [count for count in range(1, layer.groups + 1) if layer.groups % count == 0 and count < max(shape[3], 2)]
    best = min(counts, key=lambda count: _cycles(layer, shape, npu, groups=count))
    return layer if best == layer.groups else layer.regrouped(best)


def _cheapest_dilation(layer: Layer, shape: Shape, npu: Npu) -> Layer:
    """The NPU dilates by 2 at most. Beyond that Vela reads the weights once for each phase; zeros can cost less."""
    if max(layer.dilation) <= 2:
        return layer
    kept = tuple(2 - gap % 2 for gap in layer.dilation)
    gaps = tuple(gap // native for gap, native in zip(layer.dilation, kept, strict=True))
    kernel = tuple((taps - 1) * gap + 1 for taps, gap in zip(layer.kernel, gaps, strict=True))
    as_phases = max(
        _cycles(layer, shape, npu), math.prod(layer.dilation) * layer.weight.size / npu.weight_bytes_per_cycle
    )
    if (
        kernel[0] * kept[0] > _TALLEST_KERNEL
        or kernel[1] > _TALLEST_KERNEL
        or _cycles(layer, shape, npu, kernel) > as_phases
    ):
        return layer
    return replace(replace(layer, dilation=gaps).undilated(), dilation=kept)


def _along_columns(block: _Block, layer: Layer, x: Expr) -> Expr:
    """A sequence that is wrapped into rows as long as the dilation has its taps one above the other."""
    gap, (*_, before, after) = layer.dilation[1], layer.pad
    count = window_counts(x.shape, layer.kernel, layer.stride, layer.pad, layer.dilation)[1]
    rows = x.pad({2: (before, after + -count % gap)}).reshape(1, -1, gap, x.shape[3])
    upright = replace(layer, weight=layer.weight.swapaxes(1, 2), stride=(1, 1), pad=(0, 0, 0, 0), dilation=(1, 1))
    return block.apply(upright, rows).reshape(1, 1, -1, len(layer.weight)).narrow(2, 0, count)


def _best_form(block: _Block, layer: Layer, x: Expr) -> Expr | None:
    """None if the layer is best as it is."""
    if layer.groups > 1 or layer.dilation != (1, 1):
        return None
    npu, (outputs, height, width, inputs) = block.npu, map(int, layer.weight.shape)
    counts = window_counts(x.shape, layer.kernel, layer.stride, layer.pad)
    pixels = x.shape[0] * math.prod(counts)

    def cycles(form: tuple[int, int]) -> float:
        count, fold = form
        taps = math.ceil((-layer.pad[2] % fold + width + (count - 1) * layer.stride[1]) / fold)
        cost = npu.convolving(
            pixels // count, outputs * count, (height, taps), inputs * fold, layer.weight.size * count
        )
        # A reshaped tensor loses the NPU's own blocked format, which slows its other side.
        reshaped = (count > 1) * pixels * outputs + (fold > 1 and x.value in x.builder.producers) * x.type.size
        return (cost + reshaped * npu.cycles_per_result / 4) / (1 if form == (1, 1) else _WORTHWHILE)

    count, fold = min(_folds(block, layer, x, counts[1]), key=cycles)
    if (count, fold) != (1, 1):
        image, folded = layer.side_by_side(count).folded(x, (1, fold))
        return block.apply(folded, image).reshape(x.shape[0], *counts, outputs)
    depth = 16 if inputs <= 16 or outputs <= 64 else 32
    stalls = (
        block.may_split_output
        and npu.is_u85
        and not npu.weights_in_sram
        and height * width * inputs <= 96
        and outputs >= 2 * depth
        and pixels * outputs > 30_000
    )
    if not stalls or npu.must_stream:
        return None
    # Fewer channels make each block of the result cover more pixels, so the same scales are fetched less often.
    bands = np.array_split(np.arange(outputs), range(depth, outputs, depth))
    return concat([block.apply(layer.with_outputs(band), x) for band in bands], 3)


def _folds(block: _Block, layer: Layer, x: Expr, columns: int) -> Iterator[tuple[int, int]]:
    """(pixels computed at once, input pixels read as one). Both are free reshapes, and fill idle multipliers."""
    yield 1, 1
    is_port = x.value not in x.builder.producers
    for count in (1,) if block.npu.must_stream else (1, 2, 4):
        for fold in (1, 2, 3, 4, 8) if block.may_reshape_input and (is_port or not block.npu.must_stream) else (1,):
            step = count * layer.stride[1]
            if not (columns % count or x.shape[2] % fold or step % fold) and step // fold <= _LONGEST_STRIDE:
                yield count, fold
