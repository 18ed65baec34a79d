"""Kernels for testing the Triton rigs."""

import triton
import triton.language as tl


@triton.jit
def square_in_bf16(x_ptr, out_ptr, SIZE: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, SIZE)).to(tl.bfloat16)
    tl.store(out_ptr + tl.arange(0, SIZE), x * x)


@triton.jit
def copy_eight(source_ptr, target_ptr, loaded):
    index = tl.arange(0, 8)
    tl.store(target_ptr + index, tl.load(source_ptr + index, index < loaded))
