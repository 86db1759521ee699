import pytest

from tosac.targets.ethos_u import target as ethos_u


@pytest.fixture
def without_steering(monkeypatch):
    """Vela gets the forms that it is known to miscompile."""
    monkeypatch.setattr(ethos_u, "avoid_vela_faults", lambda graph, *_: graph)
