"""No Ethos-U runtime runs on a PC, so these tests read the files, as the firmware would."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("executorch")

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn

import sensor
import tosac
from executorch_flow.flow import Pte, lower
from pt2e.helpers import IMAGE, U55, Wired, draw, quantize, small_cnn, sqnr
from several_methods import Talker, talking
from toolkit import KEEP_ON_THE_HOST, OnTheHost
from tosac.executorch import Partitioner, on_host
from tosac.executorch.pte import _decode, _encode, build_pte
from tosac.pt2e import Quantizer
from tosac.runtime.ports import decode, encode
from tosac_serializer.ethos_u import read_payload
from tosac_serializer.tosa import read_tosa

NCHW, NHWC = [0, 1, 2, 3], [0, 2, 3, 1]
BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4}


def check_as_the_runtime_does(pte):
    for payload, arguments in zip(pte.payloads, pte.arguments, strict=True):
        raw = read_payload(payload)
        for port, (dtype, sizes, _) in zip(raw.inputs + raw.outputs, arguments, strict=True):
            assert (port.element_size, math.prod(port.shape)) == (BYTES[dtype], math.prod(sizes))
            assert port.offset + port.element_size * math.prod(sizes) <= raw.scratch_bytes


def test_a_pte_checks_the_range_of_an_index():
    class Entrance(nn.Module):
        def forward(self, x):
            return _encode(x, port)

    ids = torch.tensor([-9, 8])
    model, sample = Wired(lambda x, i: x[i].tanh()), (torch.randn(9, 4), ids)
    compiled = tosac.compile(model.eval(), sample, target="tosa-1.0+int", calibration=[sample], formats="pte")
    port = compiled.report.partitions[0].inputs[1]
    for ports in ("int8", "float"):
        assert "aten::embedding" in Pte(build_pte({"": compiled._bundle}, ports)).operators
    data = to_edge_transform_and_lower(torch.export.export(Entrance(), (ids,))).to_executorch().buffer
    method = Runtime.get().load_program(data).load_method("forward")
    assert method.execute([ids])[0].tolist() == [-9, 8]
    for index in (-10, 9, 2**32):
        with pytest.raises(RuntimeError):
            Runtime.get().load_program(data).load_method("forward").execute([torch.tensor([0, index])])


def test_channels_last_ports_need_no_transpose():
    model = nn.Conv2d(4, 6, 3)
    samples = [(x.contiguous(memory_format=torch.channels_last),) for (x,) in draw(IMAGE)]
    partitioner = Partitioner(U55)
    lowered = to_edge_transform_and_lower(quantize(model, samples), partitioner=[partitioner])
    assert "TRANSPOSE" not in partitioner.report.partitions[0].operators
    assert sqnr(model(*samples[0]), on_host(lowered)(*samples[0])) > 30
    pte = Pte(lowered.to_executorch().buffer)
    assert pte.arguments == [[("CHAR", [1, 4, 8, 8], NHWC), ("CHAR", [1, 6, 6, 6], NHWC)]]
    assert read_payload(pte.payloads[0]).inputs[0].shape[-3:] == (8, 8, 4)
    check_as_the_runtime_does(pte)


@pytest.mark.parametrize("target", [U55, "tosa-1.0+int"])
def test_an_argument_that_is_not_read_keeps_its_place(target):
    model, samples = Wired(lambda a, b: torch.cat([a, b.tanh()])[3:]), draw((3,), (5,))
    lowered = lower(quantize(model, samples), target)
    assert sqnr(model(*samples[0]), on_host(lowered)(*samples[0])) > 30
    pte = Pte(lowered.to_executorch().buffer)
    assert len(pte.arguments[0]) == 3
    if target == U55:
        check_as_the_runtime_does(pte)
    else:
        assert [list(v.shape) for v in read_tosa(pte.payloads[0]).inputs] == [each[1] for each in pte.arguments[0][:2]]


ARM = """
import sys, torch
try:
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
except ImportError as error:
    sys.exit(f"skip: {error}")
from executorch.exir import to_edge_transform_and_lower
from pt2e.helpers import IMAGE, U55, draw, quantize, small_cnn

torch.manual_seed(0)
spec = EthosUCompileSpec(U55)
quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config(is_per_channel=True))
program = quantize(small_cnn(), draw(IMAGE), quantizer)
torch.export.save(program, "arm.pt2")
with open("arm.pte", "wb") as file:
    to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)]).to_executorch().write_to_file(file)
"""


def test_the_file_has_the_structure_of_arms(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([sys.executable, "-c", ARM], cwd=tmp_path, env=environment, capture_output=True, text=True)
    if child.returncode and child.stderr.splitlines()[-1].startswith("skip"):
        pytest.skip(f"Arm's backend needs executorch[ethos-u] ({child.stderr.splitlines()[-1]})")
    assert child.returncode == 0, child.stderr
    model, samples = small_cnn().eval(), draw(IMAGE)
    lowered = lower(torch.export.load(tmp_path / "arm.pt2"))
    assert sqnr(model(*samples[0]), on_host(lowered)(*samples[0])) > 25
    ours, theirs = Pte(lowered.to_executorch().buffer), Pte((tmp_path / "arm.pte").read_bytes())
    for field in ("operators", "backends", "ports", "arguments"):
        assert getattr(ours, field) == getattr(theirs, field)
    for pte in (ours, theirs):
        check_as_the_runtime_does(pte)
    raws = [read_payload(pte.payloads[0]) for pte in (ours, theirs)]
    assert len({(raw.command_stream[:4], *(port.region for port in raw.inputs + raw.outputs)) for raw in raws}) == 1


def bundle_of(model, target=U55, **options):
    samples = draw(IMAGE)
    return tosac.compile(model.eval(), samples[0], target=target, calibration=samples, **options)._bundle


def test_a_bundle_with_integer_ports_is_its_own_command_stream_and_nothing_else():
    bundle = bundle_of(small_cnn())
    pte = Pte(build_pte({"": bundle}, "int8"))
    assert (pte.backends, pte.operators) == (["EthosUBackend"], [])
    assert pte.payloads == [bundle.files[bundle.manifest.partitions[0].files["ethos_u"]]]
    assert pte.ports == [("CHAR", [1, 8, 8, 4], NCHW), ("CHAR", [1, 10], [0, 1])]
    check_as_the_runtime_does(pte)


def test_a_bundle_with_float_ports_converts_and_keeps_its_host_operators():
    model = nn.Sequential(nn.Conv2d(4, 5, 1), OnTheHost(lambda x: x.topk(3)[0]), nn.Conv2d(5, 2, 1))
    bundle = bundle_of(model, overrides=KEEP_ON_THE_HOST)
    pte = Pte(build_pte({"": bundle}, "float"))
    assert pte.backends == ["EthosUBackend"] * 2
    assert {"quantized_decomposed::quantize_per_tensor", "aten::topk"} <= set(pte.operators)
    assert pte.ports == [("FLOAT", [1, 4, 8, 8], NCHW), ("FLOAT", [1, 2, 8, 3], NCHW)]
    assert all(order == NCHW for arguments in pte.arguments for _, _, order in arguments)
    check_as_the_runtime_does(pte)
    with pytest.raises(tosac.TosacError, match="pte_ports"):
        build_pte({"": bundle}, "int8")


def test_a_bundle_without_a_command_stream_is_refused():
    with pytest.raises(tosac.TosacError, match="NPU's own compiler"):
        build_pte({"": bundle_of(nn.Tanh(), npu_compiler=False)}, "int8")


@pytest.mark.parametrize(("sdk", "version"), [("", 0), ("profiling", 1)])
def test_the_neutron_payload_maps_the_npus_ports_to_the_arguments(sdk, version, monkeypatch):
    pytest.importorskip("ai_edge_litert")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tflite/stand_in_sdk")  # it reverses the ports
    monkeypatch.setenv("STAND_IN_SDK", sdk)
    model, target = Wired(lambda c, image, row: (c(image), row.tanh()), nn.Conv2d(4, 6, 3)), "neutron-imxrt700"
    samples = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in draw(IMAGE, (1, 5))]
    lowered = lower(quantize(model, samples, Quantizer(target)), target)
    assert sqnr(model(*samples[0]), on_host(lowered)(*samples[0])) > 30
    pte = Pte(lowered.to_executorch().buffer)
    (payload,), (arguments,) = pte.payloads, pte.arguments
    flags = [order == NHWC for _, _, order in arguments]
    assert (pte.backends, sum(flags)) == (["NeutronBackend"], 2)
    assert list(payload[:16]) == [2, 2, 2, flags[1], flags[0], flags[3], flags[2], 1, 0, 1, 0, version, 0, 0, 0, 0]
    assert int.from_bytes(payload[16:20], "little") == 0x64434D6E
    assert len(payload) % 16 == 0


def test_float_ports_convert_each_channel_as_the_bundle_does():
    bundle = tosac.compile(sensor.MODEL, sensor.SAMPLES[0], target=U55, calibration=sensor.SAMPLES)._bundle
    check_as_the_runtime_does(Pte(build_pte({"": bundle}, "float")))
    (port,), (x,) = bundle.manifest.partitions[0].inputs, sensor.SAMPLES[0]
    stored = encode(x, port)
    assert torch.equal(_encode(x, port), torch.from_numpy(stored))
    assert port.scales and torch.equal(_decode(torch.from_numpy(stored), port), decode(stored, port))


def test_methods_are_one_file_unless_executorch_would_part_their_state(tmp_path):
    _, methods = talking(Talker())
    tosac.compile_methods(methods, target=U55, formats="pte").save(tmp_path)
    data = (tmp_path / "model.pte").read_bytes()
    assert Runtime.get().load_program(data).method_names == {"listen", "speak"}
    assert all((tmp_path / f"{name}.partition0.ethosu.bin").read_bytes() in data for name in methods)
    with pytest.raises(tosac.TosacError, match=r"could not share .*each method its own buffers"):
        tosac.compile_methods(methods, target=U55, formats="pte", pte_ports="float")
