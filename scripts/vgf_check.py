"""Runs VGF files on Arm's Vulkan emulation layer, and compares them with tosac's simulator on their `.tosa` files.

    pip install "tosac[vgf]" ai-ml-sdk-scenario-runner ai-ml-sdk-vgf-library ai-ml-emulation-layer-for-vulkan
    micromamba create -p vulkan -c conda-forge libvulkan-loader mesa-lavapipe
    python scripts/vgf_check.py --vulkan vulkan [BUNDLE ...]

Without a bundle it compiles a few small models. Integers must be equal, and floats within a thousandth of the
largest result. Exits 1 otherwise. It is for Linux, and needs no GPU.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tosac
from tosac.examples import small_cnn
from tosac.runtime.bundle import Bundle
from tosac.runtime.simulator import Simulator
from tosac_serializer.tosa import read_tosa

_PLACEHOLDER = re.compile(r"TEMPLATE_PATH_TENSOR_(\w+)")


class Several(nn.Module):
    """Ports of like shapes, which would show a wrong order."""

    def forward(self, b: torch.Tensor, a: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (b * 2 - a).tanh(), a.relu(), a > b


def own_bundles() -> Iterator[tuple[str, Bundle]]:
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    models = {
        "CNN": small_cnn()[::2],
        "several ports": (Several(), [(torch.randn(2, 5), torch.randn(2, 5)) for _ in range(4)]),
        "transformer": (encoder, torch.randn(4, 1, 8, 16)),
    }
    for name, (model, data) in models.items():
        for target, activations in (("tosa-1.0+int", "int8"), ("tosa-1.0+int+int16", "int16"), ("tosa-1.0+fp", "")):
            options = {"calibration": data, "activations": activations} if activations else {}
            compiled = tosac.compile(model, data[0], target=target, formats="vgf", check=False, **options)
            yield f"{name}, {activations or 'float'}", compiled._bundle


def package_folder(name: str) -> Path:
    package = importlib.util.find_spec(name)
    if not package or not package.origin:
        sys.exit(f"The package {name} is missing. --help says what to install.")
    return Path(package.origin).parent


def environment(vulkan: Path) -> dict[str, str]:
    layer, drivers = package_folder("emulation_layer") / "deploy", sorted(vulkan.glob("share/vulkan/icd.d/lvp*.json"))
    if not drivers:
        sys.exit(f"{vulkan} has no lavapipe driver. --help says what to install.")
    return os.environ | {
        "VK_ICD_FILENAMES": str(drivers[0]),
        "VK_LAYER_PATH": str(layer / "share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
        "LD_LIBRARY_PATH": f"{layer / 'lib'}:{vulkan / 'lib'}",
    }


def emulate(vgf: bytes, inputs: list[np.ndarray], count: int, variables: dict[str, str]) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def run(package: str, program: str, *arguments: str) -> str:
            command = [package_folder(package) / "binaries/bin" / program, *arguments]
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=1800)
            if done.returncode:
                raise ChildProcessError(f"{program} failed: {(done.stdout + done.stderr)[-300:]}")
            return done.stdout

        (folder / "model.vgf").write_bytes(vgf)
        for index, array in enumerate(inputs):
            np.save(folder / f"INPUT_{index}.npy", array)
        template = run("vgf_lib", "vgf_dump", "-i", "model.vgf", "--scenario-template")
        (folder / "scenario.json").write_text(_PLACEHOLDER.sub(r"\1.npy", template))
        run("scenario_runner", "scenario-runner", "--scenario", str(folder / "scenario.json"), "--output", temporary)
        return [np.load(folder / f"OUTPUT_{index}.npy") for index in range(count)]


def verdict(files: dict[str, bytes], variables: dict[str, str]) -> str:
    """On random inputs. Those of 32 bits may be indices, so they are 0 or 1."""
    graph, random = read_tosa(files["tosa"]), np.random.default_rng(0)
    inputs = []
    for value in graph.inputs:
        low, high = value.dtype.limits if value.dtype.is_integer and value.dtype.bits <= 16 else (0, 1)
        drawn = random.normal(size=value.shape) if value.dtype.is_float else random.integers(low, high + 1, value.shape)
        inputs.append(np.asarray(drawn).astype(value.dtype.numpy))
    expected = Simulator(graph)(inputs)
    try:
        actual = emulate(files["vgf"], inputs, len(expected), variables)
    except (ChildProcessError, subprocess.TimeoutExpired) as error:
        return str(error)
    for index, (wanted, got, value) in enumerate(zip(expected, actual, graph.outputs, strict=True)):
        got = got.view(wanted.dtype).reshape(wanted.shape)
        error = np.abs(got.astype(np.float64) - wanted.astype(np.float64)).max()
        if not error <= (1e-3 * np.abs(wanted).max() if value.dtype.is_float else 0):
            return f"output {index} differs by up to {error:g}"
    return "matches"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundles", nargs="*", type=Path, metavar="BUNDLE", help="compiled with --format vgf")
    parser.add_argument("--vulkan", type=Path, required=True, help="a prefix with the Vulkan loader and lavapipe")
    args = parser.parse_args()
    variables, verdicts = environment(args.vulkan.resolve()), []
    for name, bundle in [(str(path), Bundle.load(path)) for path in args.bundles] or own_bundles():
        for index in range(len(bundle.manifest.partitions)):
            files = bundle.files_of(index)
            verdicts.append(verdict(files, variables) if "vgf" in files else "has no .vgf file")
            print(f"{name}, partition {index}: {verdicts[-1]}", flush=True)
    return int(set(verdicts) != {"matches"})


if __name__ == "__main__":
    sys.exit(main())
