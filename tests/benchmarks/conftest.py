import pytest

from accel.benchmarks.runner import resident_model


@pytest.fixture(autouse=True)
def _no_model_left_over(monkeypatch):
    """Building a model is what patches for its implementation."""
    monkeypatch.setattr(resident_model, "_kept", {})
