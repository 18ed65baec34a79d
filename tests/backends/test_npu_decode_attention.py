"""The launches and the limits of decode attention's forms, on the Ascend rig."""

import pytest
import torch
from decode_inputs import step

from accel._dispatch._route import has_kernel
from accel.benchmarks.runner.counter import counting
from helpers import FUNCTIONS, fallbacks, kernel_calls

pytestmark = pytest.mark.rig("ascend")
NAME = "decode_attention"


def on_npu(args):
    return tuple(arg.to("npu") if isinstance(arg, torch.Tensor) else arg for arg in args.values())


@pytest.mark.parametrize(("tokens", "launches"), [(None, 3), (1, 3), (4, 8)])
def test_a_position_for_each_row_needs_no_sync(tokens, launches):
    args = on_npu(step([9, 0, 30], 64, tokens=tokens))
    FUNCTIONS[NAME](*args)
    with kernel_calls("npu") as calls, counting(torch.nn.Linear(1, 1, device="npu")) as totals:
        FUNCTIONS[NAME](*args)
    assert (calls, totals["launches"], totals["host_syncs"]) == ({NAME: 1}, launches, 0)


@pytest.mark.parametrize(("rows", "fits"), [(24548, True), (24549, False)])
def test_the_positions_have_to_fit_on_the_chip(rows, fits):
    args = on_npu(step([1] * rows, 2, kv_heads=1, heads_per_key=1, head_dim=16))
    assert has_kernel(NAME, args) == fits
    assert fallbacks() == (set() if fits else {("unsupported", "the npu kernel")})
    if fits:
        FUNCTIONS[NAME](*args)
