"""A delta net's step, compiled for real GPUs."""

import pytest
import torch

pytest.importorskip("triton")

from accel._dispatch._accuracy import maker
from accel._registry._op import OPS
from accel.backends.cuda.delta_step import KERNELS
from helpers import on_demand
from rigs.triton_compiler import compiling_for, inspect


@pytest.mark.parametrize("arch", [on_demand(75), on_demand(80), 90, on_demand(100)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, on_demand(torch.float16), on_demand(torch.float32)], ids=str)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.op)
def test_one_lean_binary_serves_drafts_of_any_length(arch, dtype, kernel):
    make = maker("cpu", dtype)
    usual = (1024, 4, True) if kernel.op == "conv_step" else (128, 2, 128)
    args = OPS[kernel.op].probe(make, *usual, True)
    with compiling_for(arch) as compiled:
        for tokens in (3, 2, 1):
            kernel.forward(*(t[:, :tokens].contiguous() if t.dim() > 2 and t is not args[-2] else t for t in args))
    assert compiled == compiled[:1] * 3
    binary = inspect(compiled[0])
    assert binary.spilled_bytes == 0
    if kernel.op == "delta_rule_step":
        assert 128 in binary.load_bits & binary.store_bits, "the state moves at full width"
