import pytest


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from quantised_models import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))
