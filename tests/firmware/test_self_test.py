"""The self-test exercises the model, and no file of a bundle holds the user's data."""

import re

import numpy as np
import torch
from torch import nn

import tosac
from catalogue import ids
from firmware_rig import running
from toolkit import KEEP_ON_THE_HOST, U55, U85, Net, OnTheHost, build, draw, settled


def arrays_in(file):
    found = re.findall(r"uint8_t (\w+)\[\][^=]*= \{([^}]*)\}", file.read_text())
    return {name: bytes.fromhex("".join(re.findall(r"0x(\w\w)", body))) for name, body in found}


def in_c(model, samples, target=U55, **options):
    return build(settled(model), samples, target, npu_compiler=True, formats="c", **options)


def assert_unlike(stored, tensors):
    for tensor in tensors:
        assert abs(np.corrcoef(stored[: tensor.numel()], tensor.ravel())[0, 1]) < 0.4


def test_no_self_test_holds_a_sample_or_what_the_model_made_of_it(tmp_path):
    samples = draw((1, 128), ids(100, 128), count=2)
    model = Net(lambda table, x, tokens: (x.tanh() + table(tokens).T).sort().values.tanh(), nn.Embedding(100, 1))
    methods = {"step": (settled(model), samples[0], samples)}
    in_c(model, samples, U85).save(tmp_path / "one")
    tosac.compile_methods(methods, target=U85, formats="c", check=False).save(tmp_path / "methods")
    files = [*tmp_path.glob("*/model_selftest.c"), *tmp_path.glob("*/model_step_selftest.c")]
    assert len(files) == len(list(tmp_path.glob("*/*selftest.c"))) == 2
    for file in files:
        inputs = [data for name, data in arrays_in(file).items() if name.startswith("input")]
        reals, tokens = sorted(inputs, key=len)
        assert_unlike(np.frombuffer(reals, np.int8), [x for x, _ in samples])
        assert_unlike(np.frombuffer(tokens, np.int32), [each for _, each in samples])
        assert len(set(np.frombuffer(tokens, np.int32))) > 30


def test_a_tied_state_starts_as_in_the_example(tmp_path):
    samples = draw((1, 64), (1, 64))
    example = (samples[0][0], torch.full((1, 64), 5.0))
    model = settled(lambda x, h: (x + h).tanh())
    compiled = tosac.compile(model, example, target=U55, calibration=samples, formats="c", tie={"inputs_1": "output"})
    assert "starts from the example input's value" in str(compiled.report)
    with running(compiled, tmp_path) as program:
        assert program.invoke(*samples[1]) == 0
        torch.testing.assert_close(program.output(0)[0], model(samples[1][0], example[1])[0], rtol=0, atol=0.05)
    assert set(arrays_in(tmp_path / "bundle/model_data.c")) == {"model_commands", "model_weights"}  # One byte fills it.


def test_the_noise_suits_data_far_from_zero(tmp_path):
    """Noise about zero would give NaN in the logarithm, and one result throughout after it."""
    model = Net(lambda log, x: (log(x) - 1.5).tanh(), OnTheHost(lambda x: (x - 1000).log()))
    compiled = in_c(model, draw(lambda: 1001 + 8 * torch.rand(1, 64)), overrides=KEEP_ON_THE_HOST)
    with running(compiled, tmp_path) as program:
        assert program.ask(b"t") == 0
    assert len(set(arrays_in(tmp_path / "bundle/model_selftest.c")["output0"])) > 30


def test_indices_into_tables_of_different_sizes_are_valid(tmp_path):
    model = Net(lambda few, many, x: (few(x[0]) + many(x[1])).tanh(), nn.Embedding(3, 4), nn.Embedding(90, 4))
    samples = draw(lambda: torch.stack([torch.randint(3, (8,)), torch.randint(90, (8,))]))
    with running(in_c(model, samples), tmp_path) as program:
        assert program.ask(b"t") == 0


def test_a_model_that_rejects_noise_has_no_self_test(tmp_path):
    samples = [(x @ x.T + torch.eye(8),) for (x,) in draw((8, 8))]
    compiled = in_c(lambda x: torch.linalg.cholesky(x).tanh(), samples)
    compiled.save(tmp_path)
    assert "model has no self-test" in str(compiled.report)
    assert (tmp_path / "model_invoke.c").exists()
    assert not list(tmp_path.glob("*_selftest.c"))
    assert "selftest" not in (tmp_path / "CMakeLists.txt").read_text()
