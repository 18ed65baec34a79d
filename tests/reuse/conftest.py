import pytest

from accel import _store


@pytest.fixture(autouse=True)
def _budget_as_before(monkeypatch):
    monkeypatch.setattr(_store, "budget", dict(_store.budget))
