"""The digest's kernel, compiled for real GPUs."""

import pytest
import torch

pytest.importorskip("triton")

from accel.backends.cuda.digest import KERNEL
from accel.ops._digest.keys import keys_for
from helpers import on_demand
from rigs.triton_compiler import compiling_for, inspect


@pytest.mark.parametrize("arch", [on_demand(75), on_demand(80), 90, on_demand(100)])
def test_one_binary_serves_every_list_and_matrix(arch):
    keys = keys_for(1, torch.device("cpu"))
    with compiling_for(arch) as compiled:
        for rows in (1, 3, 16):
            KERNEL.forward(torch.empty(rows, 772, dtype=torch.uint8), *keys)
        KERNEL.forward.at([4096] * 700, [1 << 20] * 700, *keys)
    assert compiled == compiled[:1] * 4
    binary = inspect(compiled[0])
    assert binary.spilled_bytes == 0
    assert 128 in binary.load_bits
