import pytest
from ranks.launcher import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    two = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield two
    two.stop()
