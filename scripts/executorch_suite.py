"""Run the operator tests that ship with ExecuTorch through tosac's partitioner and the TOSA reference model.

    python scripts/executorch_suite.py [--target T] [--every N] [NAME ...]

An integer target quantizes each model first. The exit code is 1 if any model gives a wrong answer or crashes.
"""

import argparse
import contextlib
import importlib
import inspect
import itertools
import logging
import pkgutil
import sys
import unittest
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from executorch.backends.test.suite import operators
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from tosac.executorch import Partitioner, on_host
from tosac.pt2e import Quantizer

# The error may be this fraction of the signal. Quantized, the reference is PyTorch running the same quantized model.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 5e-2
PLUMBING = ("getitem", "quantize_per_tensor", "call_delegate", "_to_dim_order_copy")


class Recorder:
    """Stands in for the suite's `test_runner` fixture, and keeps the models that a test hands it."""

    _flow = SimpleNamespace(quantize=False)  # if true, the tests swap nn.LSTM for one that other quantizers need

    def __init__(self) -> None:
        self.models: list[tuple[torch.nn.Module, tuple[Any, ...]]] = []

    def lower_and_run_model(self, model: torch.nn.Module, inputs: Any, **_: Any) -> None:
        self.models.append((model.eval(), tuple(inputs)))


def parameter_sets(test: Callable[..., None]) -> Iterator[dict[str, Any]]:
    marks = [mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    for values in itertools.product(*(choices for _, choices in marks)):
        yield {name: value for (name, _), value in zip(marks, values, strict=True)}


def suite(names: list[str]) -> Iterator[tuple[str, torch.nn.Module, tuple[Any, ...]]]:
    for found in pkgutil.iter_modules(operators.__path__):
        if names and found.name.removeprefix("test_") not in names:
            continue
        module = importlib.import_module(f"{operators.__name__}.{found.name}")
        for name, test in inspect.getmembers(module, inspect.isfunction):
            if name.startswith("test_"):
                recorder = Recorder()
                torch.manual_seed(zlib.crc32(name.encode()))
                for parameters in parameter_sets(test):
                    with contextlib.suppress(unittest.SkipTest):
                        test(recorder, **parameters)
                yield from ((f"{name}[{index}]", *each) for index, each in enumerate(recorder.models))


def agree(expected: torch.Tensor, actual: torch.Tensor, tolerance: float) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(expected, actual)
    expected, actual, finite = expected.double(), actual.double(), expected.isfinite()
    if not torch.allclose(expected[~finite], actual[~finite], equal_nan=True):
        return False
    return bool((expected - actual)[finite].norm() <= tolerance * expected[finite].norm() + 1e-6)


def judge(model: torch.nn.Module, inputs: tuple[Any, ...], target: str) -> tuple[str, str]:
    def run(module: Callable[..., Any]) -> list[torch.Tensor]:
        with torch.no_grad():
            return tree_leaves(module(*(x.clone() if torch.is_tensor(x) else x for x in inputs)))

    try:
        expected, program = run(model), torch.export.export(model, inputs)
    except Exception as error:
        return "invalid", f"PyTorch cannot run or export it: {error}"
    tolerance = FLOAT_TOLERANCE
    if "fp" not in target:
        prepared = prepare_pt2e(program.module(), Quantizer(target))
        run(prepared)
        quantized, tolerance = convert_pt2e(prepared), QUANTIZED_TOLERANCE
        expected, program = run(quantized), torch.export.export(quantized, inputs)
    partitioner, config = Partitioner(target), EdgeCompileConfig(_check_ir_validity=False)
    lowered = to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
    actual = run(on_host(lowered, runtime="reference"))
    if len(actual) != len(expected) or not all(map(agree, expected, actual, itertools.repeat(tolerance))):
        return "wrong", ""
    calls = [str(node.target) for node in lowered.exported_program().graph.nodes if node.op == "call_function"]
    left = [call for call in calls if not any(word in call for word in PLUMBING)]
    reasons = "; ".join(f"{each.op}: {each.reason}" for each in partitioner.report.host_ops)
    return ("host" if not partitioner.report.partitions else "partly delegated" if left else "delegated"), reasons


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="files of the suite, such as conv2d; default all")
    parser.add_argument("--target", default="tosa-1.0+fp")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only every Nth model")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    for name, model, inputs in itertools.islice(suite(arguments.names), 0, None, arguments.every):
        try:
            outcome, detail = judge(model, inputs, arguments.target)
        except Exception as error:
            outcome, detail = "crashed", repr(error)
        counts[outcome] += 1
        if outcome != "delegated":
            print(f"{outcome}: {name} {' '.join(detail.split())[:200]}", flush=True)
    print(f"{counts.total()} models: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int(not counts or bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.exit(main())
