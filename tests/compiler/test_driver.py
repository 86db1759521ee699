"""The driver's loop, and what it stores."""

import pytest
import torch
from torch import nn

import tosac
from toolkit import FLOAT, INTEGER, U55, U85, Net, assert_whole, build, draw, settled


@pytest.mark.parametrize("layer", [nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 9, padding=4, groups=32)])
@pytest.mark.parametrize("target", [FLOAT, INTEGER, U55])
def test_a_shared_weight_is_stored_once(layer, target, tmp_path):
    def size(function):
        compiled = build(settled(Net(function, layer)), draw((1, 32, 8, 8)), target)
        assert_whole(compiled)
        compiled.save(tmp_path / "bundle")
        return (tmp_path / "bundle" / "partition0.tosa").stat().st_size

    assert size(lambda conv, x: conv(conv(x))) - size(lambda conv, x: conv(x)) < 0.75 * layer.weight.numel()


def test_a_remainder_of_a_transposed_host_result_compiles():
    model = settled(lambda a, b: (a * 3 - b).t() // 4 % 5)
    samples = draw(lambda: torch.randint(-999, 999, (3, 4)), lambda: torch.randint(-9, 9, (4,)))
    assert torch.equal(build(model, samples, "tflite-micro")(*samples[0]), model(*samples[0]))


def test_a_node_that_fails_only_with_its_real_scales_moves_to_the_host():
    """No shift reaches from these operands' scales to their quotient's, which no trial can know."""
    model = settled(Net(lambda layer, x, y: (layer(x) / y).clamp(-1e-20, 1e-20), nn.Linear(4, 4)))
    samples = draw((3, 4), lambda: torch.rand(3, 4) + 1)
    (host_op,) = build(model, samples, INTEGER).report.host_ops
    assert host_op.op == "aten.div.Tensor" and "out of all proportion" in host_op.reason
    with pytest.raises(tosac.TosacError, match="out of all proportion"):
        build(model, samples, INTEGER, fallback="error")


def test_a_late_rejection_reads_a_generator_again():
    model = settled(lambda x, y: (x.exp() / y).clamp(-1e-20, 1e-20))
    samples = draw((3, 4), lambda: torch.rand(3, 4) + 1)
    from_list, from_generator = (
        tosac.compile(model, samples[0], target=INTEGER, calibration=data, check=False).report
        for data in (samples, iter(samples))
    )
    assert from_list.host_ops and from_generator.partitions == from_list.partitions


def test_velas_settings_may_be_in_any_case_and_its_flags_a_list():
    def files(memory_mode, flags):
        vela = tosac.VelaOptions(memory_mode=memory_mode, flags=flags)
        model, samples = settled(nn.Conv2d(32, 64, 1)), draw((1, 32, 31, 31), count=1)
        return build(model, samples, U85, vela=vela, npu_compiler=True).report.partitions

    assert files("sram_only", ["--optimise=Size"]) == files("Sram_Only", ("--optimise=Size",))


def test_formats_that_have_nothing_to_hold_are_named():
    compiled = build(settled(lambda x: x.sort().values), draw((8,)), U55, npu_compiler=True, formats=["c", "mlir"])
    assert "With nothing delegated, these formats were not written: mlir." in compiled.report.warnings
