"""The C sources of several methods, against the Python object."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tosac
from firmware_rig import STRICT, run_tool, running
from several_methods import Talker, conversation, over_one_layer, talking
from toolkit import U55, U85, draw, settled
from tosac.runtime.litert import Interpreter
from tosac.runtime.ports import decode, encode

GENERATING = r"""
int generate(struct ethosu_driver *driver, const int32_t *prompt, int32_t *tokens, int count);
static int32_t prompt[4], tokens[9];
#define OTHER_REQUESTS \
    if (request == 'g') { get(prompt, sizeof prompt); status = generate(&driver, prompt, tokens, 9); } \
    if (request == 'k') status = tokens[get_number()];
"""


def test_the_decoder_generates_the_same_tokens_from_c(example, tmp_path):
    variables, folder = example("small_decoder")
    compiled = tosac.load(folder)
    assert not compiled.report.host_ops and not compiled.report.warnings and "miscompiled" not in repr(compiled.report)
    assert (folder / "weights.bin").stat().st_size < 0.7 * sum(
        each.flash_bytes for each in compiled.report.methods.values()
    )
    with running(
        compiled, tmp_path, preamble=GENERATING, more=[Path(variables["__file__"]).with_suffix(".c")]
    ) as program:
        for start, step in ((3, 5), (30, 1), (11, 3)):
            sequence = (start + step * torch.arange(13)) % 32
            assert program.ask(b"g", sequence[:4].int().numpy().tobytes()) == 0
            in_c = [program.ask(b"k", index) for index in range(9)]
            assert in_c == variables["generate"](compiled["prefill"], compiled["decode"], sequence[None, :4])
            assert in_c == sequence[4:].tolist()


def assert_c_converses(compiled, calls, folder):
    with running(compiled, folder) as program:
        for _ in range(2):
            for name, sample in calls:
                program.ask(b"m", list(compiled).index(name))
                program.assert_gives(compiled[name](*sample), sample)
            program.ask(b"z")
            compiled.reset()
        for number in range(len(compiled)):
            program.ask(b"m", number)
            assert program.ask(b"t") == 0


@pytest.mark.parametrize(
    ("between", "target", "options"),
    [
        (torch.tanh, U85, {}),
        (lambda x: x.sort().values, U55, {}),
        (torch.tanh, U85, {"overrides": {"layer": "float", "head": "int16"}}),  # The state's type differs between them.
    ],
    ids=["whole", "split", "unlike"],
)
def test_the_state_is_one(between, target, options, tmp_path):
    _, methods = talking(Talker(between))
    assert_c_converses(
        tosac.compile_methods(methods, target=target, formats="c", **options), conversation(methods), tmp_path
    )


def test_a_method_that_only_clears_the_state(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(1, 4))

        def clear(self, x):
            self.total.zero_()
            return x.relu()

        def add(self, x):
            self.total += x
            return self.total * 2

    model, data = Counter().eval(), draw(lambda: 0.01 * torch.randn(1, 4))
    compiled = tosac.compile_methods(
        {"clear": (model.clear, data[0], data[:2]), "add": (model.add, data[0], data)}, target=U55, formats="c"
    )
    compiled["clear"](*data[0])
    torch.testing.assert_close(compiled["add"](*data[1]), 2 * data[1][0], rtol=0, atol=1e-3)
    compiled.reset()
    assert_c_converses(compiled, [("clear", data[0]), ("add", data[1]), ("add", data[2])], tmp_path)


def test_a_table_on_the_cpu_is_stored_once(tmp_path):
    model = settled(nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 8)))
    data = {name: draw(lambda n=n: torch.randint(500, (1, n))) for name, n in (("prefill", 4), ("decode", 1))}
    compiled = tosac.compile_methods(
        {name: (model, each[0], each) for name, each in data.items()}, target=U55, formats="c"
    )
    assert 16_000 < compiled.report.flash_bytes < 18_000
    assert_c_converses(compiled, [(name, each[0]) for name, each in data.items()], tmp_path)
    run_tool("cc", *STRICT, "-c", *(tmp_path / "bundle").glob("model_*[ae].c"), folder=tmp_path)
    sizes = run_tool("size", "-t", *tmp_path.glob("*.o"), folder=tmp_path)
    assert int(sizes.splitlines()[-1].split()[0]) < 28_000


def test_tflite_models_lie_in_one_array(tmp_path):
    pytest.importorskip("tflite_micro")
    shapes = {"prefill": (1, 8, 512), "decode": (1, 1, 512)}
    _, data, compiled = over_one_layer(nn.Linear(512, 512), shapes, "tflite-micro", formats="c", name="lm")
    compiled.save(tmp_path)
    assert compiled.report.flash_bytes < 1.15 * 512 * 512
    sources = re.findall(r"\w+_data\.c", (tmp_path / "CMakeLists.txt").read_text())
    for name, ((x,), _) in data.items():
        body = f'fwrite(lm_{name}_tflite, 1, LM_{name.upper()}_TFLITE_BYTES, fopen("file", "wb"));'
        body += f"return (uintptr_t)lm_{name}_tflite % 16;"
        (tmp_path / "main.c").write_text(f'#include <stdio.h>\n#include "lm_data.h"\nint main(void) {{ {body} }}\n')
        run_tool("cc", *STRICT, "main.c", *sources, "-lm", "-o", "main", folder=tmp_path)
        run_tool(str(tmp_path / "main"), folder=tmp_path)
        (ports,) = compiled[name].report.partitions
        (result,) = Interpreter((tmp_path / "file").read_bytes(), "micro")([encode(x, ports.inputs[0])])
        assert np.array_equal(decode(result, ports.outputs[0]), compiled[name](x))
