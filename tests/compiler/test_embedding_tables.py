"""The width of an embedding's table, when its readers have 16 bits."""

import pytest
import torch
from torch import nn

from toolkit import U85, assert_whole, build, decibels, draw, settled

ROWS, WIDTH = 2000, 32
MODEL = settled(nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8)))


def tokens(seed):
    return draw(lambda: torch.randint(ROWS, (1, 8)), seed=seed)


def bytes_for_each_entry(compiled, folder):
    compiled.save(folder / "bundle")
    (file,) = (path for path in (folder / "bundle").iterdir() if path.suffix in (".tosa", ".tflite"))
    return file.stat().st_size // (ROWS * WIDTH)


@pytest.mark.parametrize("target", [U85, "tflite-micro"])
def test_a_table_stays_in_int8_when_its_readers_are_widened(target, tmp_path):
    wide = {nn.LayerNorm: "int16", nn.Linear: "int16"}
    compiled = build(MODEL, tokens(0), target, activations="int8", overrides=wide, npu_compiler=True, check=True)
    assert_whole(compiled)
    assert bytes_for_each_entry(compiled, tmp_path) == 1
    assert decibels(MODEL, compiled, tokens(1)) > 35


def test_a_lookup_that_is_itself_widened_has_a_wide_table(tmp_path):
    compiled = build(MODEL, tokens(0), U85, activations="int16")
    assert bytes_for_each_entry(compiled, tmp_path) == 2
