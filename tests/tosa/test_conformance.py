"""A seeded sample of what scripts/conformance.py sweeps."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

sweep = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "conformance.py")))

SAMPLE = {
    "ARGMAX": "--target-dtype int8 fp16 --target-rank 2",
    "ARITHMETIC_RIGHT_SHIFT": "--target-rank 2",
    "AVG_POOL2D": "--target-dtype int16 bf16",
    "CAST": "--target-rank 2",
    "CLZ": "",
    "CONV2D": "--target-dtype int8 int16",
    "INTDIV": "",
    "LOGICAL_RIGHT_SHIFT": "--target-rank 2",
    "MUL": "--target-rank 2",
    "RESCALE": "--target-rank 2",
    "RESIZE": "--target-dtype int8 fp32",
    "RFFT2D": "",
    "SCATTER": "",
    "TABLE": "",
}


@pytest.mark.parametrize("operator", SAMPLE)
def test_generated_cases(tmp_path, operator):
    tests = sweep.generate(tmp_path, operator, 0, f"{sweep.SMALL} {SAMPLE[operator]}")
    verdicts = {test.name: sweep.judge(test) for test in tests}
    assert {name: verdict for name, verdict in verdicts.items() if verdict not in sweep.PASSES} == {}
    assert {"equal", "close"} & set(verdicts.values())
