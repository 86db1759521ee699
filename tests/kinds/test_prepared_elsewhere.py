"""Models from PyTorch's eager and FX quantization, and packed sequences."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.nn.utils import rnn

import tosac
from judging import MICRO, assert_right_and_whole, worst_decibels
from toolkit import FLOAT, U55, Net, assert_whole, draw, settled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
SAMPLES = draw((1, 3, 6, 6))


def small_net():
    return settled(nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(96, 5)))


def trained(flow):
    """Its ranges are three times what the samples need, so calibration would find others."""
    net = small_net().train()
    if flow == "fx":
        net = quantize_fx.prepare_qat_fx(net, ao.get_default_qat_qconfig_mapping("qnnpack"), SAMPLES[0])
    else:
        net = ao.QuantWrapper(ao.fuse_modules_qat(net, [["0", "1", "2"]]))
        net.qconfig = ao.get_default_qat_qconfig("fbgemm")
        net = ao.prepare_qat(net)
    net(torch.cat([x for (x,) in SAMPLES]) * 3)
    return net.apply(ao.disable_observer).eval()


@pytest.mark.parametrize(("flow", "target"), [("eager", U55), ("fx", MICRO)])
def test_training_keeps_its_scales(flow, target):
    if target == MICRO:
        pytest.importorskip("tflite_micro")
    model = trained(flow)
    compiled = tosac.compile(model, SAMPLES[0], target=target)
    assert_whole(compiled)
    (partition,) = compiled.report.partitions
    assert {partition.inputs[0].scale, partition.outputs[0].scale} <= {
        float(each.scale) for each in model.modules() if isinstance(each, ao.FakeQuantizeBase) and each.quant_min == 0
    }
    assert worst_decibels(model, compiled, SAMPLES) > 28


def test_packed_kernels_are_refused_with_the_way_forward():
    with pytest.raises(tosac.TosacError, match=r"4 .*packed quantized kernel.*before convert"):
        tosac.compile(ao.quantize_dynamic(small_net(), {nn.Linear}), SAMPLES[0], target=U55, calibration=SAMPLES)


def ragged(layer, x, lengths=(2, 4, 1, 4)):
    steps, last = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    return rnn.pad_packed_sequence(steps, padding_value=-1.0)[0], last


@pytest.mark.parametrize(
    ("target", "layer"), [(FLOAT, nn.GRU(3, 4, bidirectional=True)), (U55, nn.LSTM(3, 4))], ids=["gru", "lstm"]
)
def test_packed_sequences_of_constant_lengths(target, layer):
    assert_right_and_whole(target, Net(ragged, layer), (5, 4, 3))


def test_packed_sequences_without_a_recurrent_layer():
    model = Net(lambda x: rnn.pack_padded_sequence(x, (4, 2, 1)).data.tanh())
    assert_right_and_whole(FLOAT, model, (5, 3, 2))


def test_packed_sequences_of_run_time_lengths_are_refused():
    with pytest.raises(tosac.TosacError, match="lengths are only known at run time"):
        tosac.compile(settled(Net(ragged, nn.GRU(3, 4))), (torch.ones(3, 2, 3), torch.tensor([3, 1])), target=FLOAT)
