import dataclasses
import random

import numpy as np
import pytest

from tosac.targets.ethos_u.vela import Vela, VelaError, VelaFault, _arm_config
from tosac.targets.settings import VelaOptions
from tosac.targets.sizes import parse_size
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import DType, Graph, TensorType, Value, constant
from tosac_schemas.specification import TosaSpecification
from tosac_schemas.tosa import make_op
from tosac_serializer.ethos_u import read_payload, write_payload
from tosac_serializer.tosa import write_tosa

SPEC = TosaSpecification.create_from_string("TOSA-1.0+INT")
U55 = "ethos-u55-128"


def convolutions(size, layers):
    """A chain of (channels, kernel, stride) convolutions on a square RGB image."""
    random, zero = np.random.default_rng(0), constant([0], DType.INT8)
    x = image = Value(TensorType((1, size, size, 3), DType.INT8), "image")
    rescale = {"out_dtype": DType.INT8, "scale32": True, "rounding_mode": "SINGLE_ROUND"}
    rescale |= dict.fromkeys(["per_channel", "input_unsigned", "output_unsigned"], False)
    ops = []
    for channels, kernel, stride in layers:
        weight = constant(random.integers(-127, 128, (channels, kernel, kernel, x.shape[-1])), DType.INT8)
        pad = (kernel // 2 - stride + 1, kernel // 2) * 2
        window = {"pad": pad, "stride": (stride, stride), "dilation": (1, 1), "acc_type": DType.INT32}
        conv = make_op(SPEC, "CONV2D", [x, weight, constant([0] * channels, DType.INT32), zero, zero], window)
        scale = [constant([1 << 30], DType.INT32), constant([38], DType.INT8)]
        ops += [conv, make_op(SPEC, "RESCALE", [conv.output, *scale, constant([0], DType.INT32), zero], rescale)]
        x = ops[-1].output
    return write_tosa(Graph((image,), tuple(ops), (x,)))


MODEL = convolutions(64, [(16, 3, 1), (32, 1, 1), (8, 3, 2)])


def vela(accelerator=U55, output="raw", **options):
    return Vela(accelerator, VelaOptions(**options)).run(MODEL, output=output)


@pytest.fixture(scope="module")
def result():
    return vela()


def test_estimates_and_raw_output(result):
    macs = [64 * 64 * 16 * 27, 64 * 64 * 32 * 16, 32 * 32 * 8 * 288]
    assert [layer.macs for layer in result.layers] == macs and result.macs == sum(macs)
    assert result.seconds == pytest.approx(result.cycles / 500e6)
    assert (result.sram_bytes, result.cpu_ops, result.tflite) == (result.raw.scratch_bytes, 0, None)
    assert result.flash_bytes >= len(result.raw.weights) > 0
    assert [port.shape[2:] for port in result.raw.inputs + result.raw.outputs] == [(1, 64, 64, 3), (1, 32, 32, 8)]


def test_the_same_model_gives_the_same_bytes_even_without_a_path(result, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert vela() == result


def test_tflite_output():
    result = vela("ethos-u85-256", "tflite")
    assert result.raw is None and result.tflite[4:8] == b"TFL3" and b"ethos-u" in result.tflite


def test_constants_in_sram_count_as_sram():
    result = vela(memory_mode="sram_only")
    assert result.sram_bytes >= result.raw.scratch_bytes + len(result.raw.weights)


def test_a_custom_configuration(tmp_path):
    config = tmp_path / "ma carte é.ini"
    config.write_text(
        "\ufeff; Carte d'évaluation\r\n[System_Config.Board]\ncore_clock=1e6\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "Sram_clock_scale=1.0\nOffChipFlash_clock_scale=0.125\n"
        "[Memory_Mode.Mine]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
    )
    result = vela(config=config)
    assert (result.system_config, result.memory_mode) == ("Board", "Mine")
    assert result.seconds == pytest.approx(result.cycles / 1e6)


@pytest.mark.parametrize(
    "options, reason",
    [
        (VelaOptions(system_config="Ethos_U65_High_End"), "one of: Ethos_U55_Deep_Embedded, Ethos_U55_High_End"),
        (VelaOptions(memory_mode="Shared"), "one of: Sram_Only, Shared_Sram"),
        (VelaOptions(config="absent.ini"), "Cannot read"),
    ],
)
def test_wrong_options(options, reason):
    with pytest.raises(TosacError, match=reason):
        Vela(U55, options)


@pytest.mark.parametrize(
    "old, new, encoding, reason",
    [
        ("; ", "; \u00b5s ", "cp1252", "as UTF-8: .*board.ini"),
        ("", "", "utf-16", "as UTF-8: .*board.ini"),
        ("axi0_port=Sram", "axi0_port=SRAM", "utf-8", "board.ini.*axi0_port=SRAM.*one of Sram"),
        ("=500e6", "=500 MHz", "utf-8", "core_clock=500 MHz.*a number"),
        ("Sram_burst_length=32", "Sram_burst_length=3.2", "utf-8", "a whole number"),
        ("Shared_Sram]", "Shared_Sram]\ninherit=Memory_Mode.Shared_Sram", "utf-8", "does not lead back"),
        ("Shared_Sram]", "Shared_Sram]\ninherit=Memory_Mode.SramOnly", "utf-8", "mean Memory_Mode.Sram_Only"),
        ("Shared_Sram]", "Shared_Sram]\ninherits=Memory_Mode.Sram_Only", "utf-8", "mean inherit"),
        ("Shared_Sram]", "Shared_Sram]\ninherit=Memory_Mode.B\n[Memory_Mode.B]\ncache_size=1", "utf-8", "arena_cache"),
        ("Shared_Sram]", "Shared_Sram]\ncore_clock=1e6", "utf-8", "belongs in a .System_Config"),
        ("OffChipFlash_clock", "OffchipFlash_clock", "utf-8", "no key .* mean OffChipFlash_clock_scale"),
        ("OffChipFlash_clock", "OnChipFlash_clock", "utf-8", "neither AXI port .* mean OffChipFlash_clock_scale"),
        ("OffChipFlash_clock", "; OffChipFlash_clock", "utf-8", "has no OffChipFlash_clock_scale"),
        ("=Axi1", "=AXI1", "utf-8", "mean Axi1"),
        ("=0.125", "=0.1_25", "utf-8", "a number"),
        ("Memory_Mode.Sram_Only", "Memory_mode.Sram_Only", "utf-8", "mean Memory_Mode.Sram_Only"),
        ("[Memory_Mode.Sram_Only]", "[DEFAULT]", "utf-8", "DEFAULT.*would ignore"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, old, new, encoding, reason):
    (tmp_path / "board.ini").write_text(_arm_config().read_text().replace(old, new), encoding)
    with pytest.raises(TosacError, match=reason):
        Vela(U55, VelaOptions(config=tmp_path / "board.ini"))


def test_a_section_overrides_what_it_inherits_wherever_that_is_written(result, tmp_path):
    mine = "[System_Config.Mine]\ncore_clock=250e6\ninherit=System_Config.Ethos_U55_High_End_Embedded\n"
    (tmp_path / "board.ini").write_text(mine + _arm_config().read_text())
    slow = vela(config=tmp_path / "board.ini", system_config="Mine")
    assert slow.seconds == pytest.approx(slow.cycles / 250e6, rel=1e-3) and slow.flash_bytes == result.flash_bytes


def test_a_comment_after_a_value_and_one_flag_as_a_string(result, tmp_path):
    (tmp_path / "board.ini").write_text(_arm_config().read_text().replace("=500e6", "=250e6 ; halved"))
    slow = vela(config=tmp_path / "board.ini", flags="--optimise=Size")
    assert slow.seconds == pytest.approx(slow.cycles / 250e6, rel=1e-3) and slow.sram_bytes < result.sram_bytes


@pytest.mark.parametrize("options", [{"flags": [1]}, {"flags": None}, {"timeout": "5"}, {"config": 3}])
def test_options_of_the_wrong_type(options):
    with pytest.raises(TosacError, match=next(iter(options))):
        VelaOptions(**options)


def test_refusal():
    with pytest.raises(VelaFault, match="refused the model: Compilation failed"):
        Vela(U55, VelaOptions()).run(MODEL[:200])


@pytest.mark.parametrize(
    "stand_in, timeout, reason",
    [("import os; os.kill(os.getpid(), 9)", 60, "crashed.*Killed"), ("import time; time.sleep(99)", 0.1, "finish")],
)
def test_crash_and_hang(monkeypatch, tmp_path, stand_in, timeout, reason):
    (tmp_path / "stand_in.py").write_text(f"def main(arguments): {stand_in}")
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patched, pytest.raises(VelaError, match=reason):
        patched.setattr("tosac.targets.ethos_u.vela._PROGRAM", "stand_in:main")
        vela(timeout=timeout)
    assert vela().cycles > 0


@pytest.mark.parametrize(
    "stand_in, kind, reason",
    [
        ("raise RuntimeError('it is lost')", VelaFault, "it is lost"),
        ("os.abort()", VelaFault, "crashed"),
        ("os.kill(os.getpid(), 9)", VelaError, "crashed"),
        ("raise KeyError('Compilation failed: [Errno 2]')", VelaError, "refused"),
        ("raise SystemExit(2)", VelaError, "refused"),
        ("return 1", VelaError, "refused"),
        ("raise PermissionError('it is read-only')", TosacError, "temporary folder.*read-only"),
    ],
)
def test_a_failure_is_sorted_by_its_cause_and_not_by_its_words(monkeypatch, tmp_path, stand_in, kind, reason):
    (tmp_path / "stand_in.py").write_text(f"import os\ndef main(arguments): {stand_in}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tosac.targets.ethos_u.vela._PROGRAM", "stand_in:main")
    with pytest.raises(TosacError, match=reason) as failure:
        vela()
    assert failure.type is kind


def test_payload_round_trip(result):
    payload = write_payload(result.raw)
    assert payload[:48] == b"vela_bin_stream".ljust(32, b"\0") + b"cmd_data".ljust(16, b"\0")
    assert payload[64:68] == b"COP1" and payload[-32:] == b"vela_end_stream".ljust(32, b"\0")
    assert read_payload(payload) == result.raw


def test_damaged_payloads(result):
    payload = write_payload(dataclasses.replace(result.raw, command_stream=b"COP1", weights=b"w"))
    for damaged in [payload + b"\0", *(payload[:length] for length in range(len(payload)))]:
        with pytest.raises(TosacError, match="damaged"):
            read_payload(damaged)
    generator, refused = random.Random(0), 0
    for position in range(len(payload)):
        try:
            read_payload(payload[:position] + generator.randbytes(1) + payload[position + 1 :])
        except TosacError:
            refused += 1
    assert refused > len(payload) // 2


def test_sizes():
    assert [parse_size(size) for size in ("256K", "1.5M", "512KiB", "2 kb", 100)] == [
        2**18,
        3 * 2**19,
        2**19,
        2048,
        100,
    ]
    for size in ("", "K", "-1K", "12X", 0):
        with pytest.raises(TosacError, match="not a size"):
            parse_size(size)
