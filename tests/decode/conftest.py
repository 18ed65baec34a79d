import functools

import pytest

import accel


@pytest.fixture
def patch_with_graphs():
    """`patch_all` without the Triton kernels, which the CUDA rig is slow to interpret. test_backends.py has them."""
    return functools.partial(accel.patch_all, skip=["cuda"], strict=True)
