"""Decode attention with shared prefixes and with several tokens, compiled for real GPUs."""

import pytest
import torch

pytest.importorskip("triton")

from decode_inputs import step, with_prefixes

from accel.backends.cuda import decode_attention
from helpers import on_demand
from rigs.triton_compiler import compiling_for, inspect

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("arch", [on_demand(80), 90, on_demand(100)])
@pytest.mark.parametrize(("shared", "several"), [(True, False), on_demand(True, True), on_demand(False, True)])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head_dim"),
    [
        (BF16, BF16, 128),
        *(on_demand(BF16, BF16, head_dim) for head_dim in (64, 80, 256)),
        *(on_demand(*dtypes, 128) for dtypes in [(FP16, FP16), (FP32, FP32), (BF16, FP32)]),
        on_demand(BF16, FP32, 256),
    ],
    ids=str,
)
def test_one_lean_binary_serves_every_step(arch, shared, several, dtype, cache_dtype, head_dim):
    with compiling_for(arch) as compiled:
        for sizes, kv_heads, heads_per_key, tokens in [([3, 0, 1], 2, 2, 3), ([1], 1, 1, 2), ([8, 8], 4, 8, 16)]:
            heads = {"kv_heads": kv_heads, "heads_per_key": heads_per_key, "head_dim": head_dim}
            args = step([0] * sum(sizes), 128, tokens=tokens if several else None, dtype=cache_dtype, **heads)
            args["q"] = args["q"].to(dtype)
            if shared:
                decode_attention.SHARED_KERNEL.forward(*with_prefixes(args, sizes, [14 * tokens] * len(sizes)).values())
            else:
                decode_attention.KERNEL.forward(*args.values())
    assert compiled in (compiled[:2] * 3, compiled[:2] * 2 + compiled[:1])  # a step in one split needs no join
    split, join = map(inspect, compiled[:2])
    assert split.spilled_bytes <= 8  # ptxas may keep two words on the stack
    assert join.spilled_bytes == 0
    assert split.prefetch_bits == {128}, "keys and values are loaded ahead, at full width"
    assert compiled[0].shared_bytes <= 99 << 10  # what a program may have, from Ampere on
