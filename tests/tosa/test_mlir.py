import itertools
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tosac.runtime.reference import run_reference
from tosac.runtime.simulator import Simulator
from tosac_schemas.graph import DType, Origin, constant
from tosac_serializer.mlir import write_mlir
from tosac_serializer.tosa import write_tosa

TOOLS = Path(sysconfig.get_path("scripts"))
INTEGER = "profiles=pro_int extensions=int16,int4,doubleround"
FLOAT = "profiles=pro_fp extensions=bf16,fft"


def tosa_opt(text, target, *options):
    attach = f"--tosa-attach-target=specification_version=1.0 level=8k {target}"
    command = [TOOLS / "tosa-opt", attach, "--tosa-validate=strict-op-spec-alignment", *options]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def assert_serializes_back(graph, arrays, target, folder):
    run = tosa_opt(write_mlir(graph), target, f"--tosa-serialize=tosa-flatbuffer-filename={folder / 'm.tosa'}")
    assert run.returncode == 0, run.stderr[:2000]
    outputs = run_reference((folder / "m.tosa").read_bytes(), arrays)
    for theirs, ours in zip(outputs, run_reference(write_tosa(graph), arrays), strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


@pytest.mark.parametrize(("dtype", "target"), [(DType.INT8, INTEGER), (DType.INT16, INTEGER), (DType.FP32, FLOAT)])
def test_random_networks_validate_and_serialize_back(random_network, tmp_path, dtype, target):
    # tosa-opt 2026.11 refuses an int16 CONCAT, which the specification and tosa-opt 2026.5 allow.
    networks = (random_network(seed, dtype, layers=12) for seed in itertools.count())
    usable = (each for each in networks if dtype is not DType.INT16 or "CONCAT" not in str(each[0]))
    for graph, arrays in itertools.islice(usable, 3):
        assert_serializes_back(graph, arrays, target, tmp_path)


@pytest.mark.parametrize("dtype", [DType.FP16, DType.BF16, DType.FP32])
def test_infinities_booleans_and_scalars(build, tmp_path, dtype):
    x = build.CLAMP(build.input([-3, 1, 9], dtype), min_val=0.1, max_val=np.inf)
    y = build.SELECT(constant([True, False, True], DType.BOOL), x, constant([-np.inf], dtype))
    z = build.ADD(build.RESHAPE(build.REDUCE_MAX(y, axis=0), shape=()), constant(0.5, dtype))
    assert_serializes_back(build.graph(y, z), build.arrays, FLOAT, tmp_path)


def test_several_results(build, tmp_path):
    build.RFFT2D(build.input(np.arange(8).reshape(1, 2, 4), DType.FP32))
    assert_serializes_back(build.graph(), build.arrays, FLOAT, tmp_path)


def test_diagnostics_point_at_the_model(build):
    build.TANH(build.input([1], DType.FP32), origin=Origin(("tanh",), "head", "model.py", 41))
    run = tosa_opt(write_mlir(build.graph()), INTEGER)
    assert run.returncode
    assert "model.py:41" in run.stderr


def test_names_stay_text(build):
    name = 'a") }\n\\é\0'
    build.TANH(build.input([1], DType.FP32, name), origin=Origin((), name, name, 3))
    run = tosa_opt(write_mlir(build.graph()), FLOAT, "--mlir-print-debuginfo")
    assert run.returncode == 0, run.stderr
    assert r'"a\22) }\0A\\\C3\A9\00":3:0' in run.stdout


@pytest.mark.skipif(not all(map(shutil.which, ["iree-compile", "iree-run-module"])), reason="IREE is not on PATH")
def test_iree_compiles_and_runs_a_float_network(random_network, tmp_path):
    graph, arrays = random_network(0, DType.FP32)
    (tmp_path / "m.mlir").write_text(write_mlir(graph))
    np.save(tmp_path / "x.npy", arrays[0])
    outputs = " ".join(f"--output=@y{i}.npy" for i in range(len(graph.outputs)))
    for command in (
        "iree-compile m.mlir --iree-input-type=tosa --iree-hal-target-device=local -o m.vmfb "
        "--iree-hal-local-target-device-backends=llvm-cpu --iree-llvmcpu-target-cpu=host",
        f"iree-run-module --module=m.vmfb --device=local-sync --function=main --input=@x.npy {outputs}",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True)
    for i, expected in enumerate(Simulator(graph)(arrays)):
        np.testing.assert_allclose(np.load(tmp_path / f"y{i}.npy"), expected, rtol=1e-4, atol=1e-4)
