"""Floats of other widths, bytes and booleans, inside a model and at its ports."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tosac
from catalogue import ids
from firmware_rig import assert_c_agrees
from judging import EXACT, LITERT, MICRO, assert_right_and_whole, flags, on_targets, shipped, worst_decibels
from toolkit import FLOAT, U55, U85, Net, assert_whole, draw, settled
from tosac.ir.arrays import as_pairs
from tosac.runtime.litert import Interpreter


@pytest.mark.parametrize(
    ("dtype", "target", "floor"),
    [(torch.float64, FLOAT, 110), (torch.float64, U85, 28), (torch.float16, U55, 28), (torch.bfloat16, LITERT, 35)],
    ids=str,
)
def test_floats_of_any_width(dtype, target, floor):
    model = settled(nn.Sequential(nn.Conv1d(3, 6, 3), nn.GELU(), nn.Linear(7, 4))).to(dtype)
    samples = draw(lambda: torch.randn(1, 3, 9).to(dtype))
    compiled = shipped(model, samples, target)
    assert_whole(compiled)
    assert worst_decibels(model, compiled, samples) > floor
    assert ("float64" in str(compiled.report)) == (dtype == torch.float64)


def padded_attention(attention, x, is_padding):
    return attention(x, x, x, key_padding_mask=is_padding, need_weights=False)[0]


def padding():
    return torch.arange(7)[None] > torch.randint(2, 6, ())


def pixels_out(x):
    return (x.tanh() * 127.5 + 127.5).clamp(0, 255).byte()


CASES = {
    "padding_mask": ([U55, MICRO], Net(padded_attention, nn.MultiheadAttention(8, 2)), (7, 1, 8), padding),
    "masked_maximum": ([U55], lambda x, m: x.masked_fill(~m, -3).amax(1) * m.any(1), (5, 6), flags(5, 6)),
    "bytes_out": ([FLOAT, U55, MICRO], pixels_out, (1, 3, 4, 5)),
    "wide_integers_out": ([U55, MICRO], lambda x: (x * 300).round().long(), (4, 9)),
}


@on_targets(CASES)
def test_right_and_whole(target, case):
    assert_right_and_whole(target, *case)


def test_logic_and_division_without_booleans_are_exact():
    def logic(a, b, m):
        return (a > b) ^ m, (a == b) | ~m, (a <= 3).all(1), torch.where(m, a * 9999, -b), (a * 7001 - 30000) // 13

    assert_right_and_whole(U55, logic, ids(9, 8, 2), ids(9, 8, 2), flags(8, 2), floor=EXACT)


def test_an_argmax_over_many_classes():
    def peak():
        return torch.rand(3, 300) + 3 * F.one_hot(torch.randint(300, (3,)), 300)

    assert_right_and_whole(U55, lambda x: x.argmax(1), peak, floor=EXACT)


def every_port(z, mask):
    return z * (1 - 2j), pixels_out(z.real), mask & mask.flip(1), z.imag * mask


PORTS = (lambda: torch.randn(2, 6, dtype=torch.complex64)), flags(2, 6)


def test_such_ports_survive_a_bundle_and_every_format(tmp_path):
    compiled = assert_right_and_whole(U55, every_port, *PORTS, formats=["c", "tflite"])
    samples = draw(*PORTS, count=2)
    assert_c_agrees(compiled, samples, tmp_path)
    assert json.loads((tmp_path / "bundle/manifest.json").read_text())["format_version"] == 3
    torch.testing.assert_close(tosac.load(tmp_path / "bundle")(*samples[0]), compiled(*samples[0]), rtol=0, atol=0)


def test_verify_follows_such_ports_through_every_layer():
    samples = draw(*PORTS)
    verification = shipped(settled(every_port), samples, U55).verify(samples, min_sqnr_db=25)
    assert verification.passed and verification.layers


def test_such_ports_in_a_tflite_file(tmp_path):
    """The file runs as firmware would run it: on bytes that only the manifest explains."""
    model, samples = settled(every_port), draw(*PORTS)
    shipped(model, samples, MICRO, layout="pytorch").save(tmp_path)
    (ports,) = json.loads((tmp_path / "manifest.json").read_text())["partitions"]
    assert [port["dtype"] for port in ports["outputs"]] == ["int8", "uint8", "bool", "int8"]
    run, grid = Interpreter((tmp_path / "partition0.tflite").read_bytes(), "micro"), ports["inputs"][0]
    for z, mask in samples:
        levels = (torch.view_as_real(z) / grid["scale"] + grid["zero_point"]).round().clamp(-128, 127)
        results = run([levels.to(torch.int8).numpy(), mask.numpy()])
        for got, port, wanted in zip(results, ports["outputs"], model(z, mask), strict=True):
            reals = (got.astype(np.float32) - (port["zero_point"] or 0)) * (port["scale"] or 1)
            allowed = {"int8": 0.15, "uint8": 4, "bool": 0}[port["dtype"]]
            np.testing.assert_allclose(reals, as_pairs(wanted).float(), rtol=0, atol=allowed)


def test_the_third_format_still_opens():
    released = Path(__file__).parents[1] / "bundles" / "version3"
    compiled = tosac.load(released)
    assert compiled.report.to_json()["format_version"] == 3
    with np.load(released.with_suffix(".npz")) as recorded:
        for runtime in ("default", "reference", "npu"):
            for index, result in enumerate(compiled.on(runtime)(recorded["z"], recorded["mask"])):
                torch.testing.assert_close(result, torch.from_numpy(recorded[f"output{index}"]))
