import functools

import mtp_models
import pytest


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Takes the options of `mtp_models.release`, and gives a folder that no test changes."""

    @functools.cache
    def folder(*args, **options):
        path = tmp_path_factory.mktemp("released")
        mtp_models.release(path, *args, **options)
        return path

    return folder
