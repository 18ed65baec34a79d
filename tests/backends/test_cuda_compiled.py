"""The Triton kernels, compiled for real GPUs at the released models' shapes."""

import pytest
import torch

pytest.importorskip("triton")

from accel._op import FLOATS
from accel.backends import cuda
from rigs.triton_compiler import compiling_for, inspect

BOTH = (True, True)
each_arch = pytest.mark.parametrize("arch", [80, 90, 100])
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def launch(op, *args, needs=BOTH):
    kernel = next(kernel for kernel in cuda.kernels() if kernel.op == op)
    assert not kernel.refuses or kernel.refuses(*args) is None
    result = kernel.forward(*args)
    if op == "rotary_qk":
        kernel.backward(*result, *args[2:], needs=needs)
    else:
        kernel.backward(result, *args, needs=needs)


def text_rotary(batch, tokens, q_heads, k_heads, dtype):
    q, k = (torch.empty(batch, tokens, heads, 128, dtype=dtype).transpose(1, 2) for heads in (q_heads, k_heads))
    table = torch.empty(batch, 1, tokens, 128, dtype=dtype)
    return q, k, table, table, False


def assert_lean(compiled, loads=frozenset({128}), stores=frozenset({128})):
    assert len(compiled) == 2, "one launch forward and one backward"
    for binary in map(inspect, compiled):
        assert binary.spilled_bytes == 0
        assert binary.load_bits
        assert binary.load_bits <= loads
        assert binary.store_bits
        assert binary.store_bits <= stores


@each_arch
@each_dtype
@pytest.mark.parametrize("width", [128, 2048, 2560, 4096, 5120])
def test_rms_norm(arch, dtype, width):
    with compiling_for(arch) as compiled:
        launch("rms_norm", torch.empty(33, width, dtype=dtype), torch.empty(width, dtype=dtype), 1e-6)
    # A program's part of a weight gradient of 128 is one number for each thread.
    assert_lean(compiled, stores={128, 32} if width == 128 else {128})


@each_arch
@pytest.mark.parametrize("needs", [BOTH, (True, False)])
def test_rms_norm_at_its_widest_with_an_fp32_weight(arch, needs):
    with compiling_for(arch) as compiled:
        launch("rms_norm", torch.empty(33, 8192, dtype=torch.bfloat16), torch.empty(8192), 1e-6, needs=needs)
    assert_lean(compiled)


@each_arch
@each_dtype
def test_swiglu(arch, dtype):
    for width in (768, 1536, 6144, 9728, 12288, 25600):
        with compiling_for(arch) as compiled:
            launch("swiglu", *torch.empty(2, 33, width, dtype=dtype))
        if width == 768:
            assert_lean(compiled)
            first = compiled
        assert compiled == first, "one binary serves every width"


@each_arch
@each_dtype
def test_text_rotary(arch, dtype):
    with compiling_for(arch) as compiled:
        for heads in [(16, 8), (32, 8), (64, 8), (32, 4), (64, 4), (4, 2)]:  # the last are the first-use check's
            launch("rotary_qk", *text_rotary(2, 5, *heads, dtype))
    assert_lean(compiled[:2])
    assert compiled == compiled[:2] * 6, "the binary that was checked serves every model"


@each_arch
@each_dtype
@pytest.mark.parametrize("width", [64, 72])
def test_vision_rotary(arch, dtype, width):
    q, k, _ = torch.empty(7, 3, 16, width, dtype=dtype).unbind(1)
    with compiling_for(arch) as compiled:
        launch("rotary_qk", q, k, *torch.empty(2, 7, 1, width), True)
    # The second half of a head of 72 starts at byte 72, so 64 bits is all that its alignment allows.
    bits = {128, 64} if width == 72 and dtype != torch.float32 else {128}
    assert_lean(compiled, bits, bits)


def test_batch_and_length_compile_nothing_new():
    with compiling_for(90) as compiled:
        for batch, tokens in [(1, 1), (1, 16), (2, 1), (3, 7), (16, 33)]:
            x = torch.empty(batch, tokens, 2048, dtype=torch.bfloat16)
            launch("rms_norm", x, x[0, 0], 1e-6)
            launch("swiglu", x, x)
            launch("rotary_qk", *text_rotary(batch, tokens, 16, 8, torch.bfloat16))
    assert len({kernel.hash for kernel in compiled}) == 6
