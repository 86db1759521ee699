"""A .pt2 file is data. Each file here would make a folder if any of its code ran."""

import io
import json
import os
import pickle
import zipfile
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tosac
from toolkit import FLOAT, draw, settled

((X,),) = draw((2, 4), count=1)
PROGRAM, SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS, CONSTANTS = "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"
Inputs = namedtuple("Inputs", "a b")
pytree._register_namedtuple(Inputs, serialized_type_name="test_pt2_files.Inputs")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"first one": nn.Linear(4, 4), "tied": nn.Linear(4, 4)})
        self.layers.tied.weight = self.layers["first one"].weight
        self.offset = torch.arange(8.0)[::2]

    def forward(self, x):
        return self.layers.tied(self.layers["first one"](x)) + self.offset


MODEL = settled(Model())


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def saved(value):
    torch.save(value, data := io.BytesIO())
    return data.getvalue()


@pytest.fixture(scope="module")
def plain():
    torch.export.save(torch.export.export(MODEL, (X,)), data := io.BytesIO())
    with zipfile.ZipFile(data) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return members


def write(folder, members, prefix="model/"):
    with zipfile.ZipFile(folder / "model.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(prefix + name, data)
    return folder / "model.pt2"


def edited(members, name, edit):
    edit(content := json.loads(members[name]))
    return members | {name: json.dumps(content)}


def with_payload(members, config, file, data):
    entry = {"path_name": file, "is_param": False, "use_pickle": True, "tensor_meta": None}
    members = edited(members, config, lambda content: content["config"].update(extra=entry))
    return members | {f"{config.rpartition('/')[0]}/{file}": data}


def source(marker):
    return f"__import__('os').mkdir({str(marker)!r})"


def in_a_size(members, text):
    def edit(program):
        sizes = program["graph_module"]["graph"]["tensor_values"]["x"]["sizes"]
        sizes[0] = {"as_expr": {"expr_str": text, "hint": {"as_int": 2}}}

    return edited(members, PROGRAM, edit)


def in_a_name(members, marker):
    return members | {PROGRAM: members[PROGRAM].decode().replace('"x"', json.dumps(f"x={source(marker)}"))}


def in_a_call(members, target):
    return edited(members, PROGRAM, lambda program: program["graph_module"]["graph"]["nodes"][0].update(target=target))


def in_an_import(members, marker):
    (marker.parent / "makes_a_folder.py").write_text(source(marker))

    def edit(program):
        context = json.dumps([{"__enum__": True, "fqn": "makes_a_folder:Key", "name": "A"}])
        leaf = {"type": None, "context": None, "children_spec": []}
        structure = {"type": "builtins.dict", "context": context, "children_spec": [leaf]}
        program["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = json.dumps([1, structure])

    return edited(members, PROGRAM, edit)


NEEDS_CODE = {
    "weight": lambda m, marker: with_payload(m, WEIGHTS, "weight_9", saved(MakesAFolder(marker))),
    "constant": lambda m, marker: with_payload(m, CONSTANTS, "tensor_9", saved(MakesAFolder(marker))),
    "object": lambda m, marker: with_payload(m, CONSTANTS, "opaque_obj_0", pickle.dumps(MakesAFolder(marker))),
    "all_weights": lambda m, marker: m | {"data/weights/model.pt": saved({"w": MakesAFolder(marker)})},
    "nested_pickle": lambda m, marker: m | {"data/constants/model.pt": saved(saved({"w": MakesAFolder(marker)}))},
    "size": lambda m, marker: in_a_size(m, source(marker)),
    "text_in_a_size": lambda m, marker: in_a_size(m, f"Max({source(marker)!r}, Integer(1))"),
    "name": in_a_name,
    "function": lambda m, _: in_a_call(m, "torch.os.mkdir"),
    "file_operator": lambda m, _: in_a_call(m, "torch.ops.aten.from_file.default"),
    "import": in_an_import,
    "native": lambda m, _: {k: v for k, v in m.items() if k != PROGRAM} | {"data/aotinductor/model/model.so": b""},
}


@pytest.mark.parametrize("name", NEEDS_CODE)
def test_a_file_that_needs_its_code_is_refused(name, plain, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = write(tmp_path, NEEDS_CODE[name](plain, tmp_path / "marker"))
    with pytest.raises(tosac.TosacError, match=r"runs no code .* torch\.export\.load"):
        tosac.compile(path, target=FLOAT)
    assert not (tmp_path / "marker").exists()


def test_code_that_is_not_needed_is_left_alone(plain, tmp_path):
    marker = tmp_path / "marker"
    members = edited(plain, PROGRAM, lambda program: program.update(guards_code=[source(marker)]))
    members[SAMPLES] = members["data/sample_inputs/other.pt"] = saved(((MakesAFolder(marker),), {}))
    members["models/other.json"] = plain[PROGRAM]
    members["data/aotinductor/model/model.so"] = b"no library"
    path = write(tmp_path, members)
    compiled = tosac.compile(path, target=FLOAT)
    torch.testing.assert_close(compiled(X), MODEL(X))
    assert compiled.verify([X], model=path).passed
    tosac.compile_methods({"run": (path, X)}, target=FLOAT)
    assert not marker.exists()


def test_the_form_of_older_releases(plain, tmp_path):
    members = {"serialized_exported_program.json": plain[PROGRAM], "serialized_example_inputs.pt": plain[SAMPLES]}
    members["serialized_state_dict.pt"] = saved(MODEL.state_dict(keep_vars=True))
    members["serialized_constants.pt"] = saved({"offset": MODEL.offset})
    torch.testing.assert_close(tosac.compile(write(tmp_path, members, ""), target=FLOAT)(X), MODEL(X))
    members["serialized_constants.pt"] = saved({"offset": MakesAFolder(tmp_path / "marker")})
    with pytest.raises(tosac.TosacError, match="pickled Python objects in its constants"):
        tosac.compile(write(tmp_path, members, ""), target=FLOAT)
    assert not (tmp_path / "marker").exists()


def test_branches_state_named_tuples_and_sizes_that_depend_on_data(tmp_path):
    class Rich(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2, 4))

        def forward(self, pair, *, gain):
            with torch.no_grad():
                self.total.add_(pair.a)
            chosen = torch.cond(pair.b.sum() > 0, torch.sin, torch.cos, (self.total * gain,))
            return {"chosen": chosen, "sum": pair.b[pair.b > 0].repeat(2).sum()}

    torch.export.save(torch.export.export(Rich(), (Inputs(X, X + 1),), {"gain": 2.0}), tmp_path / "model.pt2")
    compiled, model = tosac.compile(tmp_path / "model.pt2", target=FLOAT), Rich()
    for _ in range(2):
        torch.testing.assert_close(compiled(Inputs(X, -X), gain=2.0), model(Inputs(X, -X), gain=2.0))
