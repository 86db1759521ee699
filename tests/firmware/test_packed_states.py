"""A small and a large state in one tensor each get a scale, which is the same at both ends."""

import pytest
import torch

import tosac
from firmware_rig import running

pytestmark = pytest.mark.filterwarnings("ignore")


class Packed(torch.nn.Module):
    def __init__(self, axis, gain=40.0):
        super().__init__()
        torch.manual_seed(0)
        self.axis = axis
        self.gain = gain
        self.entering = torch.nn.Linear(4, 8)
        self.recurrent = torch.nn.Linear(8, 8)
        self.register_buffer("state", torch.stack([torch.full((1, 8), 0.5), torch.full((1, 8), gain)], axis))

    def forward(self, x):
        h, c = self.state.unbind(self.axis)
        y = 0.2 * self.entering(x) + self.recurrent(h)
        self.state.copy_(torch.stack([y.tanh(), 0.5 * c + self.gain * y.sigmoid()], self.axis))
        return y


FRAMES = list(torch.randn(40, 1, 4, generator=torch.Generator().manual_seed(0)))


def compiled_as(model, target="ethos-u55-128", **options):
    return tosac.compile(model.eval(), FRAMES[0], target=target, calibration=FRAMES, activations="int8", **options)


def state_ports(compiled):
    (partition,) = compiled.report.partitions
    return [port for port in partition.inputs + partition.outputs if port.state]


@pytest.mark.parametrize(("axis", "target"), [(0, "ethos-u85-256"), (2, "neutron-imxrt700")])
def test_the_small_part_is_kept(axis, target, tmp_path):
    compiled = compiled_as(Packed(axis), target, npu_compiler=False)
    model = Packed(axis)
    with torch.no_grad():
        wanted = torch.cat([model(x) for x in FRAMES])
    got = torch.cat([compiled(x) for x in FRAMES])
    assert (wanted - got).square().sum() < wanted.square().sum() / 1000

    entering, leaving = state_ports(compiled)
    assert len(set(entering.scales)) == 2
    assert entering.model_dump(exclude={"name"}) == leaving.model_dump(exclude={"name"})
    compiled.save(tmp_path / "first")
    again = compiled_as(Packed(axis), target, npu_compiler=False, choices=tmp_path / "first")
    assert torch.equal(torch.cat([again(x) for x in FRAMES]), got)


def test_firmware_carries_it(tmp_path):
    compiled = compiled_as(Packed(2), formats="c")
    assert "packs parts of unlike range" in str(compiled.report)
    with running(compiled, tmp_path) as program:
        for x in FRAMES[:5]:
            program.assert_gives(compiled(x), (x,))


def test_like_parts_keep_one_scale():
    compiled = compiled_as(Packed(0, gain=1.0), npu_compiler=False)
    assert all(port.scale for port in state_ports(compiled))


def test_a_tied_state_is_cured_though_its_large_part_is_lost_either_way():
    class Tied(Packed):
        def forward(self, x, state):
            h, c = state.unbind(0)
            y = 0.2 * self.entering(x) + self.recurrent(h)
            return y, torch.stack([y.tanh(), 0.998 * c + y.sigmoid()])

    samples = [(x, torch.zeros(2, 1, 8)) for x in FRAMES * 10]
    options = {"tie": {"state": "output1"}, "activations": "int8", "npu_compiler": False}
    compiled = tosac.compile(Tied(0).eval(), samples[0], target="ethos-u55-128", calibration=samples, **options)
    entering, leaving = state_ports(compiled)
    assert entering.scales and entering.scales == leaving.scales
