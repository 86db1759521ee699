"""Stored bundles with seeded damage: each opens and runs, or gives a TosacError."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tosac

STORED = Path(__file__).with_name("bundles") / "version3_methods"
ODD_VALUES = (None, -1, 0, 3, 10**12, 0.5, "", "text", [], [0], [99], {}, True)


@pytest.fixture(scope="module")
def recorded():
    with np.load(STORED.with_suffix(".npz")) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.fixture
def copied(tmp_path):
    """Without checksums, which would catch any damage before a reader does."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((STORED / "manifest.json").read_text()) | {"checksums": {}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return tmp_path


def is_refused(folder, recorded, runtime):
    try:
        compiled = tosac.load(folder).on(runtime)
        repr(compiled.report)
        compiled["listen"](recorded["audio"])
        compiled["speak"](recorded["word"])
    except tosac.TosacError:
        return True
    return False


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(value) if key not in ("layers", "candidates", "operators") else ()


def test_a_stored_bundle_of_methods_still_opens(recorded):
    for runtime in ("default", "reference", "npu"):
        compiled = tosac.load(STORED).on(runtime)
        assert torch.equal(compiled["listen"](recorded["audio"]), recorded["listen"])
        assert torch.equal(compiled["speak"](recorded["word"]), recorded["speak"])


def test_the_manifest(copied, recorded, count=150):
    whole, rng, refused = (copied / "manifest.json").read_text(), random.Random(0), 0
    for _ in range(count):
        manifest = json.loads(whole)
        owner, key = rng.choice(list(places(manifest)))
        owner[key] = rng.choice(ODD_VALUES)
        (copied / "manifest.json").write_text(json.dumps(manifest))
        refused += is_refused(copied, recorded, "default")
    assert refused > count // 2


@pytest.mark.parametrize("name", ["speak.partition0.pooled_commands.bin", "speak.partition0.ethosu.bin", "weights.bin"])
def test_the_command_streams(name, copied, recorded, count=40):
    whole, rng, refused = (copied / name).read_bytes(), random.Random(name), 0
    for trial in range(count):
        place = rng.randrange(len(whole))
        (copied / name).write_bytes(whole[:place] + (b"" if trial % 8 == 0 else rng.randbytes(2) + whole[place + 2 :]))
        refused += is_refused(copied, recorded, "npu")
    assert refused
