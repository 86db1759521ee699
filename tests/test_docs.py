"""The Python and shell blocks of the manual run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the pages take for granted.
PRELUDE = """
from pathlib import Path
import torch, tosac, tosac.examples
model, inputs, samples = tosac.examples.small_cnn()
inputs = inputs if isinstance(inputs, tuple) else (inputs,)
samples = test_data = [each if isinstance(each, tuple) else (each,) for each in samples]
x = inputs[0]
compiled = tosac.compile(model, x, target="ethos-u55-128", calibration=samples)
"""
EXECUTORCH = """
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(command, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks(page, tmp_path):
    needs_executorch = page.name == "executorch.md" and pytest.importorskip("executorch")
    run(
        [sys.executable, "-c", "\n".join([PRELUDE, EXECUTORCH * bool(needs_executorch), *blocks(page, "python")])],
        tmp_path,
    )


def test_commands(tmp_path):
    shell = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = dict.fromkeys(re.findall(r"(?:^|/)(tosac \w.*)$", shell, re.MULTILINE))
    assert len(commands) > 3
    run(["bash", "-ec", "\n".join(commands)], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())  # Code such as `a[0](x)` looks like a link.
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
