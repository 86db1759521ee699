"""From the order in which an NPU consumes weights to an array [output, row, column, input]."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tosac.runtime.npu.errors import StreamError, expect, expect_known
from tosac.runtime.npu.feature_maps import FeatureMap, MapRole, require_modest
from tosac.runtime.npu.machine import Machine
from tosac.runtime.npu.registers import Register
from tosac.runtime.npu.stream import NpuVariant
from tosac.runtime.npu.windows import KernelShape, Pair
from tosac_schemas.graph import Array

_SUB_KERNEL = 8
_U85_MICRO_BLOCK_AREAS = (1, 2, 4, 4, 8, 16)
_U85_OUTPUTS_PER_TURN = 4


class WeightOrder(NamedTuple):
    """All that decides the order."""

    npu: NpuVariant
    kernel: KernelShape
    outputs: int
    inputs: int
    output_block: int
    depthwise: bool
    part_kernel: bool
    is_16_bit: bool
    micro_block: int = 0
    sparse: bool = False
    fast: bool = False

    @classmethod
    def of(cls, machine: Machine, depthwise: bool) -> "WeightOrder":
        npu, field = machine.npu, machine.registers.field
        expect_known(not field(Register.KERNEL_STRIDE, 5), "sub-kernels of 4 by 4")
        order = cls(
            npu,
            KernelShape.of(machine),
            outputs=machine.output_shape[2],
            inputs=1 if depthwise else machine.input_depth,
            output_block=field(Register.OFM_BLOCK_DEPTH_M1, 0, 10 if npu.is_u85 else 7) + 1,
            depthwise=depthwise,
            part_kernel=bool(field(Register.KERNEL_STRIDE, 2)) and not depthwise,
            is_16_bit=FeatureMap(machine, MapRole.IFM).bits == 16,
        )
        if not npu.is_u85:
            return order._replace(micro_block=4 if npu.macs == 32 else 8)
        shape = field(Register.ACC_FORMAT, 8, 3)
        micro_block = npu.macs // 8 // _U85_MICRO_BLOCK_AREAS[shape] if shape < len(_U85_MICRO_BLOCK_AREAS) else 0
        expect_known(micro_block >= _U85_OUTPUTS_PER_TURN * npu.cores, f"the micro-block {shape}")
        sparse, fast = (bool(field(Register.WEIGHT_FORMAT, bit)) for bit in (4, 0))
        return order._replace(micro_block=micro_block, sparse=sparse, fast=fast)

    def arrange(self, streams: Sequence[Array]) -> Array:
        shape = (self.outputs, *self.kernel.taps, self.inputs)
        require_modest(shape)
        weights = np.zeros(shape, np.int16)
        if self.npu.is_u85:
            _fill_for_u85(self, weights, streams)
        else:
            for core, stream in enumerate(streams):
                block = (self.output_block + self.npu.cores - 1 - core) // self.npu.cores
                _fill_for_u55(self, weights[core :: self.npu.cores], _CoreReader(stream[None]), max(block, 1))
        return weights


class _CoreReader:
    """Takes from every core's stream at once."""

    def __init__(self, streams: Array) -> None:
        self._streams, self._position = streams, 0

    def take(self, *shape: int) -> Array:
        start = self._position
        self._position += functools.reduce(int.__mul__, shape)
        expect(self._position <= self._streams.shape[1], "it has fewer weights than its kernel needs")
        return self._streams[:, start : self._position].reshape(-1, *shape)

    def require_end(self) -> None:
        expect(self._position >= self._streams.shape[1], "it has more weights than its kernel needs")


def _groups(count: int, size: int) -> int:
    return -(-count // size)


def _spans(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _sub_kernels(kernel: KernelShape) -> Iterator[list[slice]]:
    return (_spans(taps, _SUB_KERNEL // dilation) for taps, dilation in zip(kernel.taps, kernel.dilation, strict=True))


def _fill_for_u55(order: WeightOrder, weights: Array, reader: _CoreReader, output_block: int) -> None:
    input_block = 16 if order.part_kernel or order.is_16_bit else 32
    tap_group = 4 if order.depthwise else (2 if order.is_16_bit else 4) if order.part_kernel else 1
    blocks = (_spans(len(weights), output_block), _spans(order.inputs, input_block), *_sub_kernels(order.kernel))
    for outputs, inputs, rows, columns in itertools.product(*blocks):
        block = weights[outputs, rows, columns, inputs]
        count, height, width, depth = block.shape
        groups, slots = _groups(count, order.micro_block), _groups(height * width, tap_group) * tap_group
        # Each branch ends with the axes [output group, output, tap, inputs...].
        if order.depthwise:
            taken = reader.take(groups, slots, order.micro_block)[0].transpose(0, 2, 1)
        elif order.part_kernel:
            taken = reader.take(_groups(depth, 8), groups, slots, order.micro_block, 8)[0].transpose(1, 3, 2, 0, 4)
        else:
            taken = reader.take(groups, slots, input_block // 8, order.micro_block, 8)[0].transpose(0, 3, 1, 2, 4)
        padded = taken.reshape(groups * order.micro_block, slots, -1)
        block[...] = padded[:count, : height * width, :depth].reshape(block.shape)
    reader.require_end()


def _fill_for_u85(order: WeightOrder, weights: Array, streams: Sequence[Array]) -> None:
    input_block, input_group, tap_group = _u85_sizes(order)
    cores, step = order.npu.cores, 1 if order.depthwise else 16 if order.sparse else 8
    if order.fast:  # one stream, in which the cores take turns
        turn = order.micro_block * input_group * tap_group // cores
        whole_rounds = streams[0][: len(streams[0]) // (cores * turn) * cores * turn]
        reader = _CoreReader(whole_rounds.reshape(-1, cores, turn).transpose(1, 0, 2).reshape(cores, -1))
    elif len({len(stream) for stream in streams}) == 1:
        reader = _CoreReader(np.stack(streams))
    else:
        raise StreamError("its cores have unequal numbers of weights")
    turns = order.micro_block // _U85_OUTPUTS_PER_TURN // cores
    row_spans, column_spans = _sub_kernels(order.kernel)
    input_spans = _spans(order.inputs, input_block)
    for outputs in _spans(order.outputs, order.output_block):
        for inputs, columns, rows in itertools.product(input_spans, column_spans, row_spans):
            block = weights[outputs, rows, columns, inputs]
            count, height, width, depth = block.shape
            slot_of_tap, slots = _u85_slots(order, (height, width), tap_group)
            groups = _groups(count, order.micro_block)
            outer, inner = (_groups(depth, input_group), groups, slots), (input_group // step, turns)
            taken = reader.take(*outer, *inner, _U85_OUTPUTS_PER_TURN, step)
            # From [core, input group, output group, slot, input step, turn, output, input].
            padded = taken.transpose(2, 5, 0, 6, 3, 1, 4, 7).reshape(groups * order.micro_block, slots, -1)
            block[...] = padded[:count, slot_of_tap, :depth]
        input_spans.reverse()
    if not order.fast:  # That format does not mark its end.
        reader.require_end()


def _u85_sizes(order: WeightOrder) -> tuple[int, int, int]:
    """The inputs in a block and in a micro-block, and the number to which taps are padded. No register has them."""
    if order.depthwise:
        return 1, 1, 10
    if order.part_kernel:
        return 16, 8 if order.is_16_bit and not order.sparse else 16, 10 if order.is_16_bit or order.sparse else 5
    if order.npu.macs <= 256 and order.micro_block == 16 and not order.sparse:
        return 32, 32, 1
    inputs = 128 if order.sparse and not order.is_16_bit else 64
    return inputs, inputs, 1


@functools.lru_cache(maxsize=64)
def _u85_slots(order: WeightOrder, size: Pair, tap_group: int) -> tuple[Array, int]:
    """Where each tap of a sub-kernel lies in the stream, and how many places there are, with the empty ones."""
    (height, width), macs = size, order.npu.macs
    stride_y, stride_x = order.kernel.stride if order.depthwise or order.part_kernel else (1, 1)
    position, places = np.empty(size, np.intp), itertools.count()
    for first_row, first_column in itertools.product(range(stride_y), range(stride_x)):
        columns = list(range(first_column, width, stride_x))
        for row in range(first_row, height, stride_y):
            position[row, columns] = [next(places) for _ in columns]
            columns.reverse()
    gap = 0 if not order.depthwise or (macs <= 256 and not order.is_16_bit) else 2 if macs <= 512 else 6
    return position + position // tap_group * gap, _groups(height * width, tap_group) * (tap_group + gap)
