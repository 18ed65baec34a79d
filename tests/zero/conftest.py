import pytest
from ranks.launcher import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Apart from the other tests' ranks, since DeepSpeed changes PyTorch for good."""
    two = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield two
    two.stop()
