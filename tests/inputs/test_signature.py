import json
import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from tosac.data.samples import iter_samples
from tosac.frontend.capture.interface import signature_of
from tosac.frontend.capture.models import export_model
from tosac.ir.signature import InputSignature
from tosac.ir.structure import assemble, describe
from tosac_schemas.errors import TosacError

A, B, C, D = (torch.full((1, 2), float(value)) for value in range(4))
Pair = namedtuple("Pair", "left right")


@dataclass
class Output:
    logits: torch.Tensor
    loss: None = None


class Nested(torch.nn.Module):
    def forward(self, x, gain, state, *, mask):
        return x * gain + state["h"] - state["c"] * mask


@pytest.fixture(scope="module")
def signature():
    original = signature_of(export_model(Nested(), (A, 2.0, {"h": B, "c": C}), {"mask": D}))
    restored = InputSignature.from_json(json.loads(json.dumps(original.to_json(), sort_keys=True)))
    assert restored == original
    return restored


def test_structures_survive_json():
    tree = ({2: Pair(A, [None, -math.inf])}, OrderedDict(z=B, a="text"), Output(C), torch.return_types.max((D, A)))
    structure = json.loads(json.dumps(describe(tree), sort_keys=True, allow_nan=False))
    plain, ordered, output, maximum = assemble(structure, list("abcde"))
    assert plain == {2: ("a", [None, -math.inf])} and plain[2].left == "a"
    assert ordered.z == ordered[0] == ordered["z"] == "b" and tree_leaves(ordered) == ["b", "text"]
    assert (output.logits, output.loss, maximum.indices) == ("c", None, "e")


@pytest.mark.parametrize("damaged", [None, {}, {"kind": "tensor", "slot": 9}, {"kind": "os.system", "items": []}])
def test_damaged_descriptions(signature, damaged):
    with pytest.raises(TosacError, match="damaged"):
        InputSignature.from_json(signature.to_json() | {"structure": damaged})


def test_calls_that_mean_the_same(signature):
    for args, kwargs in [
        ((A, 2.0, {"h": B, "c": C}), {"mask": D}),
        ((), {"mask": D, "state": {"c": C, "h": B}, "x": np.zeros((1, 2))}),
    ]:
        torch.testing.assert_close(signature.flatten(args, kwargs), (A, B, C, D))


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"x": torch.zeros(2, 2)}, r"shape \[2, 2\]"),
        ({"x": A.long()}, "int64"),
        ({"x": None}, "NoneType"),
        ({"gain": 3.0}, "gain=2.0, not 3.0"),
        ({"state": {"h": B}}, "keys"),
        ({"extra": A}, "extra is unknown"),
    ],
)
def test_wrong_calls(signature, change, reason):
    with pytest.raises(TosacError, match=reason):
        signature.flatten((), {"x": A, "state": {"h": B, "c": C}, "mask": D} | change)


def test_wrong_counts(signature):
    for args, reason in [((A,), "state is missing"), ((A,) * 5, "5 positional")]:
        with pytest.raises(TosacError, match=reason):
            signature.flatten(args, {})


def test_samples_may_be_flat_or_nested(signature):
    state = {"c": C, "h": B}
    data = [(A, B, C, D), (A, 2.0, state, D), (A, state, D), ((A, B, C, D), 7), {"mask": D, "x": A, "state": state}]
    torch.testing.assert_close(list(iter_samples(data, signature)), [(A, B, C, D)] * len(data))
