"""The adapters' two kernels, compiled for real GPUs at the released models' widths."""

import pytest
import torch

pytest.importorskip("triton")

from accel.backends.cuda import lora_add
from accel.ops._lora_add.samples import inputs
from helpers import on_demand
from rigs.triton_compiler import compiling_for, inspect

BF16, FP32 = torch.bfloat16, torch.float32
GROUPS = {
    "lora_add": (12288, [4096]),
    "lora_add_swiglu": (4096, [12288] * 2),
    "lora_add_qkv": (4096, [4096, 1024, 1024]),
}


def cases():
    """The model's dtype, whether the adapters are in fp32, and autocast."""
    kinds = {"fp32 adapters": (BF16, True, False), "autocast": (BF16, True, True), "bf16": (BF16, False, False)}
    for kind, settings in (kinds | {"fp32": (FP32, True, False)}).items():
        for name in GROUPS:
            for arch in (75, 80, 90, 100):
                for rank in (16, 128):
                    yield on_demand(name, arch, rank, *settings, id=f"{name}-sm{arch}-r{rank}-{kind}")


@pytest.mark.parametrize(("name", "arch", "rank", "dtype", "wide", "autocast"), list(cases()))
def test_two_binaries_serve_any_batch(monkeypatch, name, arch, rank, dtype, wide, autocast):
    monkeypatch.setattr("accel.backends.cuda.launch.capability", lambda device: divmod(arch, 10))
    dtype = torch.float16 if (arch, dtype) == (75, BF16) else dtype
    (kernel,), (width, sizes) = (each for each in lora_add.KERNELS if each.op == name), GROUPS[name]

    def make(*shape):
        return torch.empty(shape, dtype=dtype)

    with compiling_for(arch) as compiled:
        for rows in (1, 19, 64):
            kernel.forward(*inputs(make, (rows, 1, width), sizes, [rank] * 3, autocast, wide))
    assert compiled == compiled[:2] * 3
    assert max(each.shared_bytes for each in compiled) <= (64 if arch == 75 else 99) << 10
    for binary in map(inspect, compiled[:2]):
        assert binary.spilled_bytes <= (16 if (arch, rank) == (100, 128) else 0)  # there ptxas spills up to four words
        assert max(binary.load_bits | binary.prefetch_bits) >= (64 if arch == 75 else 128)
