"""No route writes a wrong stream. A planted fault of Vela stands in for unknown ones."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import tosac
from planted_faults import as_minimum, plant
from toolkit import U55, Net, assert_whole, decibels, draw, settled
from tosac.targets.ethos_u.vela import Vela


class Peak(nn.Module):
    def forward(self, x):
        return x[..., 3:].amax(-1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.peak, self.head = nn.Linear(6, 9), Peak(), nn.Linear(20, 4)

    def forward(self, x):
        x = self.embed(x)
        return self.head(self.peak(x)) + x.mean(1)[:, :4]


MODEL, SAMPLES = settled(Classifier()), draw((1, 20, 6))


def compile_classifier(**options):
    return tosac.compile(MODEL, SAMPLES[0], target=U55, **{"calibration": SAMPLES} | options)


def is_right(compiled):
    return all(torch.equal(compiled.on("npu")(*x), compiled.on("reference")(*x)) for x in SAMPLES)


@pytest.fixture
def fusion_fault(monkeypatch):
    """Keeping the layer apart avoids it."""
    plant(monkeypatch, as_minimum)


@pytest.fixture
def layer_fault(monkeypatch):
    plant(monkeypatch, as_minimum, even_apart=True)


def quantized_program():
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(MODEL, SAMPLES[0]).module(), tosac.pt2e.Quantizer(U55))
    for sample in SAMPLES:
        prepared(*sample)
    return torch.export.export(convert_pt2e(prepared), SAMPLES[0])


def test_another_lowering_is_tried_first(fusion_fault):
    assert not is_right(compile_classifier(check=False))
    compiled = compile_classifier()
    assert_whole(compiled)
    assert is_right(compiled) and "Vela miscompiled peak (" in str(compiled.report)


@pytest.mark.parametrize("reading", [list, iter])
def test_else_the_layer_goes_to_the_host(layer_fault, reading):
    compiled = compile_classifier(calibration=reading(SAMPLES))
    (cause,) = compiled.report.host_ops
    assert (cause.op, cause.module) == ("aten.amax.default", "peak") and "Vela miscompiles it" in cause.reason
    assert is_right(compiled) and decibels(MODEL, compiled, SAMPLES) > 30


def test_or_the_compile_fails_if_the_host_is_forbidden(layer_fault):
    with pytest.raises(tosac.TosacError, match=r"(?s)forbidden.*amax.*Vela miscompiles it"):
        compile_classifier(fallback="error")


def test_a_fault_that_the_sample_hides_is_found(fusion_fault):
    """With every input alike, the minimum is the maximum."""
    flat = [(torch.ones(1, 20, 9),), *draw((1, 20, 9))]
    compiled = tosac.compile(settled(Net(lambda peak, x: peak(x), Peak())), flat[0], target=U55, calibration=flat)
    assert "Vela miscompiled" in str(compiled.report)


def test_to_backend(layer_fault):
    compiled = tosac.to_backend(quantized_program(), tosac.Partitioner(U55))
    assert any("Vela miscompiles it" in cause.reason for cause in compiled.report.host_ops) and is_right(compiled)


def lowered_by_executorch():
    exir = pytest.importorskip("executorch.exir")
    return exir.to_edge_transform_and_lower(quantized_program(), partitioner=[tosac.executorch.Partitioner(U55)])


def test_executorch_gets_a_mended_stream(fusion_fault):
    lowered = lowered_by_executorch()
    on_npu, outside = (tosac.executorch.on_host(lowered, runtime=runtime) for runtime in ("npu", "reference"))
    assert all(torch.equal(on_npu(*x), outside(*x)) for x in SAMPLES)


def test_executorch_never_gets_a_wrong_one(layer_fault):
    with pytest.raises(tosac.TosacError, match="Vela miscompiles it"):
        lowered_by_executorch()


def test_the_tflite_container_is_checked_on_its_own(monkeypatch):
    run_vela = Vela.run

    def with_other_weights_in_the_tflite(*arguments, **keywords):
        result = run_vela(*arguments, **keywords)
        if not result.tflite:
            return result
        weights = run_vela(*arguments[:2]).raw.weights
        return replace(result, tflite=result.tflite.replace(weights, bytes(len(weights))) if weights else result.tflite)

    monkeypatch.setattr(Vela, "run", with_other_weights_in_the_tflite)
    with pytest.warns(tosac.TosacWarning, match="Nothing was delegated"):
        tosac.compile(MODEL.embed, SAMPLES[0], target=U55, calibration=SAMPLES, formats=["tflite"])


def test_verify_fails_for_a_miscompiled_bundle_of_the_first_release(layer_fault, tmp_path):
    compile_classifier(check=False).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["versions"], manifest["checksums"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    loaded = tosac.load(tmp_path)
    assert "Verify it, or compile it again" in str(loaded.report)
    result = loaded.verify(SAMPLES, model=MODEL, min_sqnr_db=-100)
    assert not result.passed and "Compile the model again" in result.faults[0].message


def test_verify_passes_a_right_stream(tmp_path):
    compile_classifier().save(tmp_path)
    assert tosac.load(tmp_path).verify(SAMPLES, model=MODEL).passed
