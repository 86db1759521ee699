import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tosac.frontend.capture.interface import signature_of
from tosac.frontend.capture.models import export_model, load_model
from tosac_schemas.errors import TosacError

X = torch.ones(2, 4)


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(np.random.rand())
        self.total.add_(x)
        return self.total * 2


class Branch(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


@pytest.mark.parametrize(
    "example", [X, (X,), [X], {"input": X}, np.ones((2, 4)), torch.ones(4, 2).T, X.clone().requires_grad_()]
)
def test_forms_of_example_inputs(example):
    (tensor,) = signature_of(export_model(nn.Linear(4, 3), example)).tensors
    assert (tensor.shape, tensor.dtype) == ((2, 4), torch.float32)


def test_one_tensor_passed_twice_is_two_inputs():
    assert export_model(Difference(), (X, X)).module()(X * 3, X).equal(X * 2)


def test_the_module_and_the_random_state_are_left_alone():
    model, state = Stateful(), np.random.get_state()
    export_model(model, X).module()(X)
    assert (model.calls, model.seen, model.total.sum()) == (0, [], 0)
    assert np.random.get_state()[2] == state[2]


def test_one_module_in_two_threads():
    model = nn.Linear(4, 3)
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(export_model, [model] * 4, [X] * 4))
    assert all(program.module()(X).equal(model(X)) for program in programs)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout()])
def test_training_mode(layer):
    model = nn.Sequential(layer)
    for mistake in (model, torch.export.export(model, (X,))):
        with pytest.raises(TosacError, match=r"training mode.*eval\(\)"):
            export_model(mistake, X)


def test_what_only_looks_like_training_mode():
    layers = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4), nn.Dropout()).eval()
    graph_module = export_model(nn.Sequential(layers), X).module()
    assert export_model(graph_module, X).module()(X).equal(layers(X))


def test_transformer_layers_do_not_take_their_fused_path():
    program = export_model(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), X[None])
    assert "scaled_dot_product_attention" in str(program.graph)


def test_dynamic_shapes():
    program = torch.export.export(nn.ReLU(), (X,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    with pytest.raises(TosacError, match="dynamic shape"):
        export_model(program)


def test_data_dependent_control_flow_names_the_line_and_prints_nothing(capfd):
    with pytest.raises(TosacError, match=r"test_models.py:\d+ \(`if x.sum\(\) > 0:`\).*torch.where"):
        export_model(Branch(), X)
    assert capfd.readouterr() == ("", "")


def test_wrong_example_shape(capfd):
    with pytest.raises(TosacError, match=r"float32\[2, 4\]"):
        export_model(nn.Linear(5, 3), X)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("value, word", [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_bad_weights_name_the_layer(value, word):
    model = nn.Sequential(nn.ReLU(), nn.Linear(4, 3))
    model[1].weight.data[0, 0] = value
    with pytest.raises(TosacError, match=f"1.weight holds {word}"):
        export_model(model, X)


def test_a_buffer_may_be_a_mask_but_not_nan():
    model = Stateful()
    model.total[0, 0] = -torch.inf
    assert export_model(model, X).state_dict["total"].isinf().any()
    model.total[0, 1] = torch.nan
    with pytest.raises(TosacError, match="total holds NaN"):
        export_model(model, X)


@pytest.mark.filterwarnings("ignore")
def test_files_and_objects_that_are_no_model(tmp_path):
    model = nn.Linear(4, 3)
    script = torch.jit.trace(model, X)
    script.save(tmp_path / "script.pt")
    torch.save(model.state_dict(), tmp_path / "weights.pt2")
    (tmp_path / "model.onnx").write_bytes(b"\x08\x09")
    torch.export.save(export_model(model, X), tmp_path / "good.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "good.pt2").read_bytes()[:-200])
    zipfile.ZipFile(tmp_path / "empty.pt2", "w").close()
    assert export_model(tmp_path / "good.pt2").module()(X).equal(model(X))
    files = {"script.pt": "TorchScript", "weights.pt2": "state_dict", "model.onnx": "ONNX", "cut.pt2": "truncated"}
    files |= {"empty.pt2": "damaged", "absent.pt2": "no file"}
    mistakes = [(script, "TorchScript"), (model.state_dict(), "state_dict"), (nn.ReLU, "class"), (model, "example")]
    for mistake, reason in mistakes + [(tmp_path / name, reason) for name, reason in files.items()]:
        with pytest.raises(TosacError, match=reason):
            export_model(mistake)


def test_factories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "my_networks.py").write_text(
        "import torch\n"
        "def bare(): return torch.nn.ReLU()\n"
        "def full(): return bare(), (torch.ones(2),), 'photos'\n"
        "def broken(): return 1 / 0\n"
    )
    assert isinstance(load_model("my_networks:bare").model, nn.ReLU)
    assert load_model("my_networks.py:full").calibration == "photos"
    mistakes = {"my_networks:broken": "my_networks.py:4", "my_networks:nil": "has no nil", "absent:f": "No module"}
    for source, reason in (mistakes | {"my_networks.py": "Name the function"}).items():
        with pytest.raises(TosacError, match=reason):
            load_model(source)
