import functools

import pytest

import accel
from generation import assert_same, decoding, generate, text_batch


@pytest.fixture
def patch_with_graphs():
    """`patch_all` without the Triton kernels, which the CUDA rig is slow to interpret. test_backends.py has them."""
    return functools.partial(accel.patch_all, skip=["cuda"], strict=True)


@pytest.fixture
def like_stock(patch_with_graphs):
    """Runs `generate` on stock and then patched, and returns the totals."""

    def compare(model, batch=None, **options):
        batch = batch or text_batch("cuda")
        accel.unpatch_all()
        stock = generate(model, batch, **options)
        patch_with_graphs()
        with decoding() as totals:
            assert_same(generate(model, batch, **options), stock)
        return totals

    return compare
