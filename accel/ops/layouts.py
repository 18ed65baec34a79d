"""Building blocks for backends: the sizes, strides, outputs and wrappers that an op's kernels share on every device.

A layout describes the tensors of a call without holding them. A launch is a backend's function that runs its device
code for one layout. `LORA_KERNEL` is a ready-made kernel for `lora_linear`. It consists of PyTorch matmuls, so any
backend can offer it.
"""

from accel.ops._attention.sdpa_kernels import with_second_derivative
from accel.ops._cross_entropy.kernels import cross_entropy_kernel
from accel.ops._decode_attention.layout import NewTokens
from accel.ops._delta_step.layout import delta_step_kernels
from accel.ops._digest.spans import DigestOfSpans
from accel.ops._experts.layout import GroupedMatmul, Routing, has_few_expert_rows
from accel.ops._linear.layout import row_bucket
from accel.ops._lora.projections import LORA_KERNEL
from accel.ops._lora_add.layout import AdaptedProjection, lora_add_kernels
from accel.ops._norm.kernels import NormKernels
from accel.ops._norm.layout import NormGradLayout, NormLayout
from accel.ops._norm_rotary.kernels import norm_rotary_kernel
from accel.ops._norm_rotary.layout import NormRotaryLayout
from accel.ops._rotary.kernels import rotary_kernels
from accel.ops._rotary.layout import RotaryLayout
from accel.ops._rows import Rows, allocator

__all__ = [
    "LORA_KERNEL",
    "AdaptedProjection",
    "DigestOfSpans",
    "GroupedMatmul",
    "NewTokens",
    "NormGradLayout",
    "NormKernels",
    "NormLayout",
    "NormRotaryLayout",
    "RotaryLayout",
    "Routing",
    "Rows",
    "allocator",
    "cross_entropy_kernel",
    "delta_step_kernels",
    "has_few_expert_rows",
    "lora_add_kernels",
    "norm_rotary_kernel",
    "rotary_kernels",
    "row_bucket",
    "with_second_derivative",
]
