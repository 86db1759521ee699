"""Right firmware passes, and wrong firmware fails with its cause."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

import tosac
from host_board import Firmware
from several_methods import over_one_layer
from split_models import log_mel
from toolkit import KEEP_ON_THE_HOST, U55, U85, Net, OnTheHost, build, draw, settled
from tosac.cli import main
from tosac.validate.expectation import HostMethod

IN_C = {"npu_compiler": True, "formats": "c"}


def replacing(file, pattern, replacement):
    def edit(folder):
        text, count = re.subn(pattern, replacement, (folder / file).read_text(), count=1)
        assert count
        (folder / file).write_text(text)

    return edit


def test_counters_are_shown_beside_the_estimates(with_an_npu, whole, samples):
    result = with_an_npu.validate(samples, bundle=whole, metric="cosine")
    (timing,) = result.timings
    assert result.passed and [each.equal_samples for each in result.outputs] == [4] and not result.notes
    assert (timing.npu_cycles, timing.npu_active_cycles, timing.cpu_cycles) == (5_000_000_000, 4000, 200)
    assert re.search(rf"NPU +5,000,000,000 cycles.*estimated {whole.report.cycles:,} cycles", str(result))
    assert result.metrics[0].score == pytest.approx(1)


def test_a_split_model_adds_up_its_partitions_and_is_exact_where_it_only_sorts(tmp_path):
    model = Net(lambda a, b, x: b(a(x).sort().values), nn.Linear(8, 8), nn.Linear(8, 4))
    data = draw((2, 8), count=3)
    result = Firmware(build(settled(model), data, U55, **IN_C), tmp_path).validate(data)
    assert result.passed and result.outputs[0].is_exact
    assert (result.timings[0].npu_cycles, result.timings[0].cpu_cycles) == (10_000_000_000, 300)


def test_methods_share_a_state_in_place(tmp_path):
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("memory", torch.zeros(1, 256, 16))

        def start(self, x):
            self.memory = x.tanh()
            return self.memory.amax(1)

        def step(self, y):
            self.memory = self.memory * 0.5 + y
            return self.memory.amax(1)

    model, data = Large().eval(), {"start": draw((1, 256, 16), count=2), "step": draw((1, 1, 16), count=4)}
    methods = {name: (getattr(model, name), own[0], own) for name, own in data.items()}
    compiled = tosac.compile_methods(methods, target=U85, activations="int8", formats="c", check=False)
    firmware = Firmware(compiled, tmp_path)
    result = firmware.validate(data)
    assert firmware.kept and result.passed and result.samples == 6
    assert [timing.method for timing in result.timings] == ["start", "step"]
    assert "start had no data" in str(firmware.validate({"step": data["step"]}))


def test_methods_without_an_npu_share_their_constants(tmp_path):
    shapes = {"one": (1, 32), "two": (2, 32)}
    _, data, compiled = over_one_layer(nn.Linear(32, 16), shapes, "cortex-m55", formats="c", c_weights="file")
    assert Firmware(compiled, tmp_path).validate(data).passed
    assert "model_table0" in (tmp_path / "bundle/validate/model_validate.c").read_text()


def test_a_state_that_the_caller_passes_starts_from_the_example_and_is_carried(tmp_path):
    model = Net(lambda layer, x, h: (layer(x) + h, (layer(x) - h).tanh()), nn.Linear(8, 8))
    data = draw((1, 8), (1, 8))
    compiled = build(settled(model), data, U55, tie={"inputs_1": "output1"}, **IN_C)
    assert Firmware(compiled, tmp_path).validate(data[::-1]).passed


def test_rows_that_depend_on_the_data_are_counted(tmp_path):
    data = draw((12,))
    compiled = build(settled(lambda x: x[x > 0]), data, "cortex-m55", **IN_C)
    result = Firmware(compiled, tmp_path).validate(data, metric="cosine", min_metric=0.999)
    assert result.passed and [each.name for each in result.outputs] == ["output", "output_rows"]


class Listener(nn.Module):
    """Floats before, between and after int16 layers, with a state in which a flipped rounding would stay."""

    def __init__(self):
        super().__init__()
        self.front, self.norm = OnTheHost(log_mel(64, 32, 8)), OnTheHost(lambda x: (1.7 * x).sin() * x.sigmoid())
        self.first, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("total", torch.zeros(1, 33, 8))

    def forward(self, x):
        self.total = self.norm(self.first(self.front(x)) + 3 * self.total)
        scores = self.head(self.total)
        return scores, scores.argmax(-1)


@pytest.fixture(scope="module")
def listening():
    data = draw((1, 1024), count=150)
    options = {"activations": "int16", "overrides": KEEP_ON_THE_HOST, **IN_C}
    return build(settled(Listener()), data[:8], "cortex-m55", **options), data


def test_last_bits_of_floats_may_flip_a_rounding_and_do_not_add_up(listening, tmp_path, monkeypatch):
    compiled, data = listening
    firmware = Firmware(compiled, tmp_path)
    result = firmware.validate(data)
    assert result.passed and result.outputs[0].equal_samples < len(data)
    assert "within rounding" in str(result)
    monkeypatch.setattr(HostMethod, "follow", lambda *_: None)
    assert not firmware.validate(data).passed


def test_a_float_kernel_that_is_slightly_wrong_fails(listening, tmp_path):
    compiled, data = listening
    result = Firmware(compiled, tmp_path, replacing("model_invoke.c", r"\b1\.7f", "1.701f")).validate(data[:2])
    assert not result.passed and not result.wrong_constants
    assert result.outputs[0].first_differing_sample == 0 and "the same wrong result" in result.findings[0]


def test_a_wrong_weight_is_named_and_changes_the_outputs(streaming, samples, tmp_path):
    def change_the_largest_table(folder):
        text = (folder / "model_invoke.c").read_text()
        table = max(re.findall(r"int8_t table\d+\[\][^{]*\{\s*([^}]*)\}", text), key=len)
        first, rest = table.split(",", 1)
        (folder / "model_invoke.c").write_text(text.replace(table, f"{int(first) ^ 64},{rest}"))

    result = Firmware(streaming, tmp_path, change_the_largest_table).validate(samples)
    assert not result and result.outputs[0].differing_samples
    assert re.search(r"the checksum of table\d+ of model_invoke.c differs", str(result))


def test_an_error_still_names_the_wrong_constants(whole, samples, tmp_path):
    edit = replacing("model_data.c", r"(model_weights\[\][^{]*\{\s*)0x", r"\g<1>1 ^ 0x")
    with pytest.raises(tosac.TosacError, match=r"driver returned -1.*\n.*the checksum of model_weights differs"):
        Firmware(whole, tmp_path, edit).validate(samples, fault="refusal")


def test_a_metric_that_refuses_wrong_results_does_not_hide_them(with_an_npu, samples):
    def spread(expected, actual):
        return 1 / float(actual[0].max() - actual[0].min())

    assert "DIFFERS" in str(with_an_npu.validate(samples, fault="other memory", metric=spread))


def test_a_state_that_is_not_carried_fails(streaming, samples, tmp_path):
    forgetful = replacing("model_invoke.c", r"status == 0 \? arena : NULL", "NULL")
    result = Firmware(streaming, tmp_path, forgetful).validate(samples)
    assert not result.passed and result.outputs[0].first_differing_sample == 1


def test_another_bundles_firmware_is_refused(without_an_npu, whole, samples):
    with pytest.raises(tosac.TosacError, match="The firmware holds another compile of model, not this bundle"):
        without_an_npu.validate(samples, bundle=whole)


@pytest.mark.parametrize(
    "fault, finding",
    [
        ("no flush", "A cache hook is missing"),
        ("no invalidation", "A cache hook is missing"),
        ("other cache", "The output is that of the call before, which looks like a missing cache hook"),
        ("other port", "wrong memory mode: by its counters, the NPU wrote to the arena through its external port"),
        ("other memory", "the same wrong result, which looks like a wrong memory mode"),
    ],
)
def test_a_difference_is_explained(with_an_npu, samples, fault, finding):
    result = with_an_npu.validate(samples, fault=fault)
    assert not result.passed and len(result.findings) == 1 and finding in result.findings[0]


def test_firmware_with_hooks_of_its_own_passes_without_cycles(whole, samples, tmp_path):
    result = Firmware(whole, tmp_path, flags=["-DTOSAC_NO_NPU_HOOKS"]).validate(samples)
    assert result.passed and str(result).count("not measured") == 2


def test_right_results_through_the_wrong_port_get_a_note(with_an_npu, samples):
    result = with_an_npu.validate(samples, fault="slow port")
    assert result.passed and "does not use its ports as Shared_Sram" in result.notes[0]


@pytest.mark.parametrize(
    "fault, message",
    [
        ("refusal", r"The driver returned -1, and no job was seen to start(.|\n)*NPU config mismatch"),
        ("bus error", "The driver returned -1 after starting the NPU"),
        ("hang", "The NPU started a job and never finished it"),
    ],
)
def test_a_call_that_does_not_finish_is_explained(with_an_npu, samples, fault, message):
    with pytest.raises(tosac.TosacError, match=f"In sample 0: {message}"):
        with_an_npu.validate(samples, fault=fault, timeout=2)


@pytest.fixture(scope="module")
def inverting():
    data = [(x + 4 * torch.eye(4),) for (x,) in draw((4, 4), count=2)]
    model = Net(lambda layer, x: layer(torch.linalg.inv(x)), nn.Linear(4, 4))
    return build(settled(model), data, U55, **IN_C), data


def supplying(body):
    def edit(folder):
        declaration = re.search(r"extern (int model_op_.*);", (folder / "model_data.h").read_text())[1]
        (folder / "own.c").write_text(f"{declaration} {{ (void)x0; (void)y0; {body} }}\n")

    return edit


def test_a_wrong_result_names_the_users_operator(inverting, tmp_path):
    compiled, data = inverting
    result = Firmware(compiled, tmp_path, supplying("for (int i = 0; i < 16; i++) y0[i] = 0; return 0;")).validate(data)
    assert not result.passed and "model_op_aten_linalg_inv" in result.findings[0]


@pytest.mark.parametrize(
    "status, message",
    [(7, r"must come from an operator that you wrote \(model_op_aten_linalg_inv"), (-1, "either from an operator")],
)
def test_an_error_of_a_users_operator_is_not_taken_for_the_drivers(inverting, status, message, tmp_path):
    compiled, data = inverting
    with pytest.raises(tosac.TosacError, match=f"In sample 0: The model returned {status}, .*{message}"):
        Firmware(compiled, tmp_path, supplying(f"return {status};")).validate(data)


def run(capfd, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["validate", *map(str, arguments)])
    return ended.value.code, *capfd.readouterr()


@pytest.fixture
def data_file(samples, tmp_path):
    np.save(tmp_path / "data.npy", torch.cat([x for (x,) in samples]).numpy())
    return tmp_path / "data.npy"


def test_the_command_exits_with_1_on_a_difference(with_an_npu, data_file, capfd):
    for fault, wanted in (("", 0), ("other memory", 1)):
        with with_an_npu.on_a_socket(fault=fault) as url:
            flags = ["--device", url, "--metric", "cosine", "--json"]
            code, printed, _ = run(capfd, with_an_npu.bundle, "--data", data_file, *flags)
        result = json.loads(printed)
        assert (code, result["passed"], result["samples"]) == (wanted, not wanted, 4)
        assert (result["metrics"][0]["score"] < 0.9) == bool(wanted)


@pytest.mark.parametrize(
    "flags, code, message",
    [
        (["--device", "no-such-port"], 1, "Cannot open no-such-port"),
        (["--device", "nonsense://port"], 1, "Cannot open nonsense://port"),
        (["--device", "loop://", "--baud", "0"], 2, "whole number above 0"),
        (["--device", "loop://", "--timeout", "nan"], 2, "seconds above 0"),
        (["--device", "loop://", "--metric", "top1"], 2, "top-1"),
        (["--device", "loop://", "--method", "step"], 2, "one entry point"),
    ],
)
def test_wrong_flags(with_an_npu, data_file, capfd, flags, code, message):
    ended, _, error = run(capfd, with_an_npu.bundle, "--data", data_file, *flags)
    assert ended == code and message in error


def test_an_open_port_keeps_its_timeout_and_anything_else_is_refused(with_an_npu, samples):
    import serial

    with with_an_npu.on_a_socket() as url, serial.serial_for_url(url, timeout=3) as port:
        assert tosac.validate_on_device(with_an_npu.bundle, samples[:1], device=port).passed
        assert port.timeout == 3
    with pytest.raises(tosac.TosacError, match=r"device= takes .* not None"):
        tosac.validate_on_device(with_an_npu.bundle, samples, device=None)


def test_without_pyserial_the_error_says_how_to_install_it(whole, samples, monkeypatch):
    monkeypatch.setitem(sys.modules, "serial", None)
    with pytest.raises(tosac.TosacError, match=re.escape('pip install "tosac[serial]"')):
        tosac.validate_on_device(whole, samples, device="loop://")


def test_a_bundle_that_cannot_be_validated_says_what_to_do(whole, samples, tmp_path):
    without_c = build(settled(nn.Linear(8, 8)), samples, U55)
    interpreted = build(settled(nn.Linear(8, 8)), samples, "tflite", formats="c")
    whole.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["firmware"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for bundle, message in ((without_c, "--format c"), (interpreted, "interpreter"), (tmp_path, "earlier release")):
        with pytest.raises(tosac.TosacError, match=message):
            tosac.validate_on_device(bundle, samples, device="loop://")
