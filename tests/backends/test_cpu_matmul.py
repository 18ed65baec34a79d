"""The CPU's matmul of up to 64 rows, which reads the weight as it lies."""

import pytest
import torch

from accel._dispatch._accuracy import maker
from accel.backends.cpu.linear import multiply
from helpers import on_demand, run_python

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, on_demand(torch.float16)], ids=str)


def product(a, b):
    return multiply(a, b, a.new_full((len(a), len(b)), torch.nan))


def among_nans(matrix):
    """So that a read beyond the end of a row shows."""
    wider = matrix.new_full((len(matrix) + 2, matrix.shape[1] + 3), torch.nan)
    return wider[1:-1, 1:-2].copy_(matrix)


@each_dtype
@pytest.mark.parametrize("depth", [1, 31, 64, 513, 1100])
def test_small_integers_are_summed_exactly(dtype, depth):
    torch.manual_seed(depth)
    for rows, columns in zip([1, 2, 3, 4, 5, 6, 7, 33, 64, 65], [49, 1, 5, 6, 7, 47, 48, 97, 13, 20], strict=True):
        a, b = (among_nans(torch.randint(-2, 3, (count, depth)).to(dtype)) for count in (rows, columns))
        assert torch.equal(product(a, b), (a.double() @ b.double().T).to(dtype))


@each_dtype
def test_a_row_depends_neither_on_the_threads_nor_on_its_batch(dtype):
    make, before = maker("cpu", dtype), torch.get_num_threads()
    a, b = make(64, 1100), make(203, 1100)
    expected = product(a, b)
    try:
        for threads, rows in [(1, 1), (3, 2), (2, 7), (5, 33)]:
            torch.set_num_threads(threads)
            assert torch.equal(product(a[-rows:], b), expected[-rows:])
    finally:
        torch.set_num_threads(before)


@each_dtype
def test_an_infinity_stays_in_its_row_and_column(dtype):
    a, b = torch.ones(5, 70, dtype=dtype), torch.ones(9, 70, dtype=dtype)
    a[1, 69], b[8, 1] = torch.inf, torch.inf
    assert torch.equal(product(a, b), (a.double() @ b.double().T).to(dtype))


@pytest.mark.on_demand
def test_without_avx():
    code = f"import sys, pytest; sys.exit(pytest.main([{__file__!r}, '-k', 'not without_avx']))"
    run_python(code, ATEN_CPU_CAPABILITY="default")
