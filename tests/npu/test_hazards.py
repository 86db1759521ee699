"""Vela's streams have no hazard, one with a wait less or a higher block dependency has, and no such edit ships."""

import functools
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import tosac
from loosened_streams import commands_of, packed, with_each_dependency_raised, without_each_wait
from tangled_models import compile_tangled, judged, streams_of
from toolkit import U55, U85, Net, draw, settled
from tosac.runtime.npu import FunctionalModel, dma
from tosac.runtime.npu.accesses import Accesses
from tosac.runtime.npu.accumulators import scale_areas
from tosac.runtime.npu.hazards import edited, find_hazards
from tosac.runtime.npu.memory import ARENA, CONSTANTS, INTERNAL, Area
from tosac.runtime.npu.overlap import shared_byte
from tosac.runtime.npu.registers import WIDE, Register
from tosac.runtime.npu.stream import Operation, Wait, with_commands
from tosac.runtime.streams import driver_stream
from tosac.targets.ethos_u import relocation
from tosac.targets.ethos_u.vela import Vela
from tosac_schemas.errors import WrongResult
from tosac_serializer.ethos_u import read_npu_operators

SMALLEST, U65 = "ethos-u55-32", "ethos-u65-512"
BUILDS = [(SMALLEST, "--optimise=Size"), (U65, "--optimise=Performance"), (U85, "--optimise=Performance")]


def varied(stem, depthwise, pointwise, head, x):
    x = nn.functional.max_pool2d(stem(x).relu(), 2)
    x = x + pointwise(depthwise(x).sigmoid())
    x = nn.functional.interpolate(x, scale_factor=2)
    return head(x[:, 3:, ::2]).tanh().mT


@functools.cache
def raw_for(target, flag="--optimise=Performance"):
    layers = nn.Conv2d(3, 40, 3), nn.Conv2d(40, 40, 5, 1, 2, groups=40), nn.Conv2d(40, 40, 1), nn.Conv2d(37, 24, 3, 2)
    samples = draw((1, 3, 18, 22), count=2)
    options = {"activations": "int8", "vela": tosac.VelaOptions(flags=[flag]), "check": False}
    compiled = tosac.compile(settled(Net(varied, *layers)), samples[0], target=target, calibration=samples, **options)
    return driver_stream(compiled._bundle.files_of(0), compiled.report.partitions[0].estimate)


def bytes_of(areas):
    found = set()
    for area in areas:
        steps = [np.arange(count) * stride for count, stride in zip(area.shape, area.strides, strict=True)]
        offsets = functools.reduce(np.add.outer, steps, np.arange(area.dtype.itemsize))
        found.update((offsets.ravel() + area.offset + (area.region << 32)).tolist())
    return found


@pytest.mark.parametrize("build", BUILDS)
def test_velas_stream_has_none_until_it_is_loosened(build):
    stream = raw_for(*build).command_stream
    assert find_hazards(stream) == []
    remedies = [(wait, {each.remedy for each in find_hazards(loose)}) for wait, loose in without_each_wait(stream)]
    caught = [wait for wait, found in remedies if found == {f"a {wait.name}_WAIT"}]
    assert set(caught) == set(Wait)
    assert len(caught) >= len(remedies) - 1  # Vela also waits where only the bounds of two slices overlap.
    raised = [find_hazards(loose) for loose in itertools.islice(with_each_dependency_raised(stream), 8)]
    assert {each.remedy for found in raised for each in found} == {"a lower BLOCKDEP"}


@pytest.mark.parametrize("build", BUILDS)
def test_the_registers_give_the_bytes_that_the_functional_model_touches(build):
    touched = []
    for command, machine in FunctionalModel(raw_for(*build)).steps(touched.append):
        if command.operation is Operation.DMA:
            assert bytes_of(itertools.chain(*dma.reach(machine))) == bytes_of(touched)
        else:
            accesses = Accesses(command, machine)
            inputs, outputs = bytes_of(accesses.inputs), bytes_of(accesses.outputs)
            foreseen, seen = inputs | outputs | bytes_of(accesses.parameters + accesses.table), bytes_of(touched)
            assert seen <= foreseen
            assert foreseen - seen <= bytes_of(scale_areas(machine, 2))  # They are padded.
            blocks = [bytes_of(accesses.written_by_block(block)) for block in range(accesses.blocks)]
            assert set().union(*blocks) == outputs
            jobs = itertools.product(range(accesses.blocks), range(accesses.jobs_in_a_block))
            assert bytes_of(area for job in jobs for area in accesses.read_by_job(*job)) == inputs
        touched.clear()


def test_areas_meet_only_if_they_share_a_byte():
    rng = random.Random(0)

    def area():
        shape, strides = [rng.randint(1, 4) for _ in range(3)], [rng.randint(-24, 24) for _ in range(3)]
        return Area(CONSTANTS, rng.randint(300, 340), shape, strides, np.dtype(rng.choice(["i1", "i2"])))

    pairs = [([area()], [area()]) for _ in range(400)]
    common = [bytes_of(one) & bytes_of(other) for one, other in pairs]
    assert 50 < sum(map(bool, common)) < 350
    assert [shared_byte(*pair) for pair in pairs] == [(CONSTANTS, min(each)) if each else None for each in common]


def setting(register, value):
    return (register, value) if register & WIDE else (value << 16 | register,)


def wait(kind, left=0):
    return [setting(kind, left)]


def copy(source, destination, region=ARENA):
    values = {Register.DMA_SOURCE_REGION: ARENA, Register.DMA_SOURCE: source, Register.DMA_LENGTH: 16}
    values |= {Register.DMA_DESTINATION_REGION: region, Register.DMA_DESTINATION: destination}
    return [*itertools.starmap(setting, values.items()), (Operation.DMA,)]


def kernel(source, destination, rows=1, dependency=0, table=0, weights=None):
    """A pool, or a convolution, of one tap over rows of 16 channels. Each row is a block."""
    values = {Register.OFM_HEIGHT_M1: rows - 1, Register.BLOCK_DEPENDENCY: dependency, Register.ACTIVATION: table}
    values |= dict.fromkeys((Register.IFM_DEPTH_M1, Register.OFM_DEPTH_M1, Register.OFM_BLOCK_DEPTH_M1), 15)
    for base, region, offset in ((Register.IFM_BASE0, 0x10F, source), (Register.OFM_BASE0, 0x11F, destination)):
        values |= {base: offset, base + 5: 16, region: ARENA, region - 4: rows - 1}  # the row stride, the tile's height
    values |= {Register.WEIGHT_REGION: ARENA, Register.WEIGHT_BASE: weights or 0, Register.WEIGHT_BASE + 1: 16}
    return [*itertools.starmap(setting, values.items()), (Operation.CONVOLUTION if weights else Operation.POOL,)]


def stream_of(target, *parts):
    container = raw_for(*next(build for build in BUILDS if build[0] == target)).command_stream
    return with_commands(container, packed([*itertools.chain(*parts), (0,)]))


def hazards_of(target, *parts):
    return [(each.later_number, each.access, each.earlier_number) for each in find_hazards(stream_of(target, *parts))]


@pytest.mark.parametrize(("target", "depth"), [(SMALLEST, 1), (U65, 2), (U85, 4)])
def test_a_dma_is_done_once_the_queue_has_moved_on_or_a_wait_has_passed(target, depth):
    others = [copy(1000, 2000 + 16 * index) for index in range(depth)]
    reader = kernel(16, 32)
    assert hazards_of(target, copy(0, 16), *others[1:], reader) == [(depth + 1, "read", 1)]
    assert not hazards_of(target, copy(0, 16), *others, reader)
    assert not hazards_of(target, copy(0, 16), *others[1:], wait(Wait.DMA, depth - 1), reader)
    assert hazards_of(target, copy(0, 16), *others[1:], wait(Wait.DMA, depth), wait(Wait.KERNEL), reader)
    assert hazards_of(target, copy(0, 16), copy(32, 0)) == [(2, "write", 1)]


@pytest.mark.parametrize("target", [SMALLEST, U65, U85])
def test_two_kernels_are_outstanding(target):
    first, other = kernel(0, 16), kernel(1000, 2000)
    for access, later in (("write", copy(64, 0)), ("write", copy(64, 16)), ("read", copy(16, 64))):
        assert hazards_of(target, first, other, later) == [(3, access, 1)]
        assert not hazards_of(target, first, other, other, later)
        assert not hazards_of(target, first, other, wait(Wait.KERNEL, 1), later)


def test_weights_that_a_kernel_wrote_need_a_wait_whatever_the_block_dependency():
    assert hazards_of(U65, kernel(0, 16), kernel(32, 48, weights=16)) == [(2, "read", 1)]
    assert not hazards_of(U65, kernel(0, 16), wait(Wait.KERNEL), kernel(32, 48, weights=16))


@pytest.mark.parametrize(("target", "rows"), [(U65, 1), (U65, 2), (U85, 3), (U85, 6)])
def test_a_block_dependency_may_reach_back_to_the_block_before_the_first_that_is_read(target, rows):
    writer = kernel(0, 1000, rows)
    assert not hazards_of(target, writer, kernel(1000, 2000, rows, dependency=rows - 1))
    assert hazards_of(target, writer, kernel(1000, 2000, rows, dependency=rows)) == [(2, "read", 1)]
    assert not hazards_of(target, writer, wait(Wait.KERNEL), kernel(1000, 2000, rows, dependency=rows))


def test_a_later_job_may_read_a_later_block():
    """The reader's second job needs the writer's only block."""
    assert not hazards_of(U65, kernel(0, 1016), kernel(1000, 2000, rows=2, dependency=1))
    assert hazards_of(U65, kernel(0, 1016), kernel(1000, 2000, rows=2, dependency=2))


@pytest.mark.parametrize(("target", "table", "slot"), [(SMALLEST, 16, 14 * 1024), (U65, 16, 46 * 1024), (U85, 4, 0)])
def test_a_table_is_not_loaded_while_it_is_in_use(target, table, slot):
    user = kernel(0, 16, table=table)
    assert hazards_of(target, user, copy(64, slot, INTERNAL)) == [(2, "write", 1)]
    assert hazards_of(target, copy(64, slot, INTERNAL), user) == [(2, "read", 1)]
    assert not hazards_of(target, user, copy(64, slot + 256, INTERNAL))
    sums_lie_there = target == SMALLEST
    assert bool(hazards_of(target, user, kernel(32, 48, dependency=1))) == sums_lie_there
    assert bool(hazards_of(target, kernel(32, 48), copy(64, slot, INTERNAL))) == sums_lie_there


def test_an_edit_answers_only_for_the_hazards_that_it_adds():
    racing = [*copy(0, 16), *copy(16, 32)]
    moved = [*copy(1000, 2000), *copy(64, 80), *copy(80, 96), (0,)]
    assert find_hazards(edited(stream_of(U65, racing), packed(moved)))
    with pytest.raises(WrongResult, match=r"\(dma\) reads byte .* of the arena, .* for want of a DMA_WAIT"):
        edited(stream_of(U65, racing), packed([*racing, *moved]))


def without_dma_waits(stream):
    return packed([words for words in commands_of(stream) if words[0] & 0xFFFF != Wait.DMA])


def compile_two_methods(**options):
    model = settled(nn.Sequential(nn.Linear(16, 16), nn.Sigmoid()))
    data = {"one": draw((1, 16), count=2), "four": draw((4, 16), count=2)}
    methods = {name: (model, samples[0], samples) for name, samples in data.items()}
    return tosac.compile_methods(methods, target=U55, activations="int8", **options)


def test_a_moved_stream_that_lost_a_wait_does_not_ship_even_unchecked(monkeypatch):
    def losing_waits(stream, commands):
        return edited(stream, without_dma_waits(with_commands(stream, commands)))

    monkeypatch.setattr(relocation, "edited", losing_waits)
    with pytest.raises(tosac.TosacError, match=r"tosac has edited, .* of the table memory"):
        compile_two_methods(check=False)


def test_a_wait_that_vela_leaves_out_is_added_or_else_is_refused(monkeypatch):
    run = Vela.run

    def losing_waits(*arguments):
        result = run(*arguments)
        stream = result.raw.command_stream
        return replace(result, raw=replace(result.raw, command_stream=with_commands(stream, without_dma_waits(stream))))

    monkeypatch.setattr(Vela, "run", losing_waits)
    compile_two_methods(check=True)
    monkeypatch.setattr("tosac.targets.ethos_u.target.with_missing_waits", lambda stream: stream)
    with pytest.raises(tosac.TosacError, match=r"In Vela's command stream .* for want of a DMA_WAIT"):
        compile_two_methods(check=True)


def test_the_wait_that_vela_misses_after_a_batch_is_in_every_file():
    compiled, x = compile_tangled(6, formats="tflite")
    assert judged(compiled, x) == "exact"
    (in_the_file,) = read_npu_operators(compiled._bundle.files_of(0)["vela_tflite"])
    assert [in_the_file.command_stream] == streams_of(compiled)
