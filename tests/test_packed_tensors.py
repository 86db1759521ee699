import time

import pytest
import torch

from tosac import TosacError
from tosac.runtime.bundle import pack_tensors


def test_the_bytes_do_not_depend_on_the_time(monkeypatch):
    tensors = {"weight": torch.arange(6.0).view(2, 3).T, "narrow": torch.ones(2, dtype=torch.bfloat16)}
    now = pack_tensors(tensors)
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert pack_tensors(tensors) == now


@pytest.mark.parametrize("name", ["file", "allow_pickle"])
def test_a_name_that_numpy_would_take_for_an_argument_is_refused(name):
    with pytest.raises(TosacError, match=name):
        pack_tensors({name: torch.ones(1)})
