"""Holds the fake operators, the serializer and the simulator against the conformance generator of tosa-tools.

    python scripts/conformance.py               every operator, with the generator's full geometry
    python scripts/conformance.py --small       one kernel, and no padding, stride or dilation
    python scripts/conformance.py CONV2D MUL    only these

Each ERROR_IF test must be rejected. Each other test must be accepted under exactly the extensions that it needs,
survive writing and reading, and give the same result on the simulator as on the reference model.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tosac.runtime.reference import run_reference
from tosac.runtime.simulator import Simulator, Unpredictable
from tosac_schemas.errors import TosacError
from tosac_schemas.graph import Array, DType, Graph, Value
from tosac_schemas.specification import EXTENSIONS, LEVELS, TosaSpecification
from tosac_schemas.tosa import get_registered_tosa_ops
from tosac_serializer.tosa import read_tosa, write_tosa

TOOLS = Path(sysconfig.get_path("scripts"))
WIDEST_8K = dataclasses.replace(TosaSpecification.widest(), level=LEVELS["8k"])
OPERATORS = sorted(get_registered_tosa_ops(WIDEST_8K))
SMALL = (
    "--num-rand-permutations 2 --max-conv-padding 0 --max-conv-stride 1 --max-conv-dilation 1 --conv-kernel 3,2 2,1,3 "
    "--max-pooling-padding 0 --max-pooling-stride 1 --max-pooling-kernel 2"
)
# The generator leaves out float tests of fewer than 1,000 dot products, and crashes on some CONCAT sizes.
SHAPES = {
    "AVG_POOL2D|MATMUL|.*CONV2D": "--tensor-dim-range 10,16",
    "CONV3D": "--tensor-dim-range 6,10",
    "R?FFT2D": "--target-shape 1,32,32",
    "REDUCE_SUM": "--tensor-dim-range 32,36",
    "CONCAT": "--tensor-dim-range 1,4",
    ".*": "--tensor-dim-range 1,8 --max-resize-output-dim 64",
}
NOT_IN_VERSION_1_0 = re.compile(r"(gather|scatter)_[\dx]+_b_")  # the generator offers them booleans all the same
# Relative to the largest result, because the terms of a sum may cancel.
TOLERANCES = {DType.FP32: 2e-5, DType.FP16: 1e-2, DType.BF16: 3e-2}
PASSES = ("rejected", "equal", "close", "unpredictable on both")


def generate(folder: Path, operator: str, seed: int, options: str = "") -> list[Path]:
    """Write the tests of `operator` under `folder`, and list the folder of each."""
    shapes = next(text for pattern, text in SHAPES.items() if re.fullmatch(pattern, operator))
    command: list[str | Path] = [
        *(TOOLS / "tosa_verif_build_tests", "-o", folder, "--filter", f"^{operator.lower()}$", "--seed", str(seed)),
        *("--tosa-version", "1.0.1", "--test-type", "both", *shapes.split(), *options.split()),
        *("--extension", *(f"tosa-ext-{name}" for name in EXTENSIONS)),
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"the generator failed on {operator}:\n{run.stderr}")
    tests = sorted(path.parent for path in folder.glob("*/*/desc.json"))
    return [test for test in tests if not NOT_IN_VERSION_1_0.match(test.name)]


def judge(test: Path) -> str:
    """One of `PASSES`, or what went wrong."""
    description = json.loads((test / "desc.json").read_text())
    data = (test / description["tosa_file"]).read_bytes()
    if description["expected_failure"]:
        return "accepted an ERROR_IF test" if _accepts(data, WIDEST_8K) else "rejected"
    for spec, expected in _verdicts(description["test_requirements"]):
        if _accepts(data, spec) != expected:
            return f"{'rejected' if expected else 'accepted'} under {spec}"
    graph = read_tosa(data)
    rewritten = write_tosa(graph)
    if write_tosa(read_tosa(rewritten)) != rewritten:
        return "changed by writing and reading"
    return _compare(test, description, graph, rewritten)


def _accepts(data: bytes, spec: TosaSpecification) -> bool:
    try:
        read_tosa(data, spec)
    except TosacError:
        return False
    return True


def _verdicts(requirements: dict[str, Any]) -> Iterator[tuple[TosaSpecification, bool]]:
    profiles = [name.removeprefix("tosa-pro-") for name in requirements["profiles_supported"]]
    extensions = {name.removeprefix("tosa-ext-") for name in requirements.get("extensions_required", ())}
    for profile in profiles:
        parts = [profile, *(EXTENSIONS[name] for name in extensions)]
        for missing in (None, *extensions):
            name = "+".join(["TOSA-1.0", *parts, *(extensions - {missing})])
            yield TosaSpecification.create_from_string(name), missing is None


def load(path: Path, value: Value) -> Array:
    array: Array = np.load(path).reshape(value.shape)
    return array.view(value.dtype.numpy) if array.dtype.kind == "V" else array.astype(value.dtype.numpy)


def load_inputs(test: Path, graph: Graph) -> list[Array]:
    description = json.loads((test / "desc.json").read_text())
    files = dict(zip(description["ifm_name"], description["ifm_file"], strict=True))
    return [load(test / files[value.name], value) for value in graph.inputs]


def _reference(test: Path, description: dict[str, Any], graph: Graph, data: bytes) -> list[Array] | None:
    """The reference model's outputs for our own serialization, or None if they are unpredictable."""
    if all(value.dtype not in (DType.INT4, DType.INT48) for value in (*graph.inputs, *graph.outputs)):
        try:
            return run_reference(data, load_inputs(test, graph))
        except TosacError as error:
            if "UNPREDICTABLE" in str(error):
                return None
            raise
    # Only the command line can pass these types in and out.
    (test / description["tosa_file"]).write_bytes(data)
    run = subprocess.run([TOOLS / "tosa_reference_model", "--test_desc", test / "desc.json"], capture_output=True)
    if run.returncode == 1:
        return None
    run.check_returncode()
    files = dict(zip(description["ofm_name"], description["ofm_file"], strict=True))
    return [load(test / files[value.name], value) for value in graph.outputs]


def _compare(test: Path, description: dict[str, Any], graph: Graph, data: bytes) -> str:
    expected = _reference(test, description, graph, data)
    try:
        actual = Simulator(graph)(load_inputs(test, graph))
    except Unpredictable as error:
        return "unpredictable on both" if expected is None else f"only the simulator objects: {error}"
    if expected is None:
        return "only the reference model objects"
    if all(np.array_equal(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)):
        return "equal"
    return "close" if all(map(_is_close, graph.outputs, actual, expected)) else "the simulator's result differs"


def _is_close(value: Value, ours: Array, theirs: Array) -> bool:
    if not value.dtype.is_float:
        return False
    with np.errstate(invalid="ignore"):
        ours, theirs, tolerance = ours.astype(np.float64), theirs.astype(np.float64), TOLERANCES[value.dtype]
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", type=str.upper, default=OPERATORS, metavar="OPERATOR")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args(arguments)
    if unknown := set(options.operators) - set(OPERATORS):
        parser.error(f"unknown operators: {', '.join(sorted(unknown))}")
    total: Counter[str] = Counter()
    for operator in options.operators:
        with tempfile.TemporaryDirectory() as folder:
            tests = generate(Path(folder), operator, options.seed, SMALL if options.small else "")
            verdicts = {test.name: judge(test) for test in tests} or {operator: "no tests were generated"}
        counts = Counter(verdict if verdict in PASSES else "FAILED" for verdict in verdicts.values())
        total += counts
        print(f"{operator:24}{dict(counts)}", flush=True)
        for name, verdict in verdicts.items():
            if verdict not in PASSES:
                print(f"    {name}: {verdict}")
    print(f"{'all':24}{dict(total)}")
    return 1 if total["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
