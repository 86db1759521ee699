"""`on("npu")` gives the reference model's results, and a stream that cannot run gives a reason."""

import json
import random
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import tosac
from tangled_models import FAMILIES
from toolkit import INTEGER, U55, U85, Net, build, draw, settled
from tosac.cli import app
from tosac.runtime.npu import FunctionalModel, StreamError
from tosac.runtime.npu.stream import read_container
from tosac_serializer.ethos_u import read_payload

SAMPLES = draw((1, 3, 18, 22), count=3)


def every_engine(stem, depthwise, pointwise, head, x):
    x = nn.functional.max_pool2d(stem(x).relu(), 2)
    x = x + pointwise(depthwise(x).sigmoid())
    x = nn.functional.interpolate(x, scale_factor=2).flatten(2).mT
    return head((x.mT @ x).mean(1)).softmax(-1), x


MODEL = settled(
    Net(
        every_engine, nn.Conv2d(3, 20, 3), nn.Conv2d(20, 20, 5, 1, 2, groups=20), nn.Conv2d(20, 20, 1), nn.Linear(20, 9)
    )
)


def compiled_for(target, **options):
    return build(MODEL, SAMPLES, target, npu_compiler=True, **options)


def assert_as_the_reference(compiled, samples=SAMPLES):
    results = ([model(*x) for x in samples] for model in (compiled.on("npu"), compiled.on("reference")))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("target", [name for family in FAMILIES.values() for name in family])
def test_every_npu(target):
    assert_as_the_reference(compiled_for(target))


@pytest.mark.parametrize("mode", ["Shared_Sram", "Sram_Only", "Dedicated_Sram_384KB"])
@pytest.mark.parametrize("target", ["ethos-u65-256", U85])
def test_a_loaded_bundle_in_every_memory_mode(target, mode, tmp_path):
    compiled_for(target, activations="int16", vela=tosac.VelaOptions(memory_mode=mode)).save(tmp_path)
    assert_as_the_reference(tosac.load(tmp_path))


@pytest.mark.parametrize("flags", [("--cop-format=COP2",), ("--cop-format=COP2", "--separate-io-regions")])
def test_the_newer_container(flags):
    compiled = compiled_for(U85, check=True, formats=["tflite"], vela=tosac.VelaOptions(flags=flags))
    assert "Vela miscompile" not in str(compiled.report)
    assert_as_the_reference(compiled)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.register_buffer("total", torch.zeros(1, 6))

    def forward(self, x):
        self.total.copy_(self.total * 0.5 + self.first(x))
        return self.second(self.total.sort().values)


def test_a_split_model_with_state():
    samples = draw((1, 6))
    compiled = build(settled(Running()), samples, U55, npu_compiler=True)
    assert len(compiled.report.partitions) == 2
    assert_as_the_reference(compiled, samples)
    on_npu = compiled.on("npu")
    assert not torch.equal(on_npu(*samples[0]), on_npu(*samples[0]))


def test_the_command_line(tmp_path):
    compiled = compiled_for(U55)
    compiled.save(tmp_path / "bundle")
    np.save(tmp_path / "x.npy", SAMPLES[0][0].numpy())
    command = ["run", str(tmp_path / "bundle"), "--data", str(tmp_path / "x.npy"), "--json", "--npu"]
    (result,) = json.loads(CliRunner().invoke(app, command).stdout)
    assert result["output0"] == compiled(*SAMPLES[0])[0].tolist()
    assert "not both" in str(CliRunner().invoke(app, [*command, "--reference"]).exception)


@pytest.mark.parametrize("target", [INTEGER, U55])
def test_a_bundle_without_a_stream_says_so(target):
    with pytest.raises(tosac.TosacError, match="no command stream"):
        build(MODEL, SAMPLES, target).on("npu")


@pytest.fixture(scope="module", params=[U55, U85])
def raw(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    compiled_for(request.param).save(folder)
    return read_payload((folder / "partition0.ethosu.bin").read_bytes())


def run(raw):
    return FunctionalModel(raw)([np.zeros((1, 18, 22, 3), np.int8)])


def with_first_command(raw, word):
    commands = read_container(raw.command_stream)[1]
    return replace(raw, command_stream=raw.command_stream.replace(commands, struct.pack("<I", word) + commands[4:]))


DAMAGE = {
    "which nothing has written": lambda raw: replace(
        raw, inputs=(replace(raw.inputs[0], offset=raw.scratch_bytes),), scratch_bytes=2 * raw.scratch_bytes
    ),
    "of the constants, which has": lambda raw: replace(raw, weights=raw.weights[:64]),
    "of the arena, which has": lambda raw: replace(raw, scratch_bytes=raw.scratch_bytes // 2),
    "the command 0x00ff": lambda raw: with_first_command(raw, 0xFF),
    "cut short": lambda raw: replace(raw, command_stream=raw.command_stream[:-8]),
    "lacks its header": lambda raw: replace(raw, command_stream=raw.command_stream[4:]),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_damage_has_a_reason(raw, reason):
    assert len(run(raw)) == 2
    with pytest.raises(StreamError, match=reason):
        run(DAMAGE[reason](raw))


@pytest.mark.parametrize("part", ["command_stream", "weights"])
def test_flipped_bits_give_an_answer_or_a_stream_error(raw, part):
    rng, refusals = random.Random(0), 0
    for _ in range(120):
        data = bytearray(getattr(raw, part))
        for _ in range(rng.choice([1, 1, 8])):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            assert len(run(replace(raw, **{part: bytes(data)}))) == 2
        except StreamError:
            refusals += 1
    assert 0 < refusals < 120
