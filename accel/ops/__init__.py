"""Fused, differentiable functions that you can call in your own code, with or without `accel.patch_all()`.

Each function runs a kernel for the device of its tensors, and falls back to plain PyTorch if no kernel supports the
call. The kernels take fp32, bf16 and fp16. The functions accept any strides, and work under autocast and
`torch.compile`.
"""

# Each folder holds an op: its definition, its samples, and the layout that its kernels share.
#
# A fusion must not be affected by a replaced function that stock does not call. So what computes values is taken from
# `torch._VF` and `torch._C`, and not from `torch` or `torch.nn.functional`.

from accel.ops._norm import rms_norm
from accel.ops._rotary import rotary_mul
from accel.ops._swiglu import swiglu

# isort: split
# The other ops are reached by `accel.plugin.find_op`.
from accel.ops import (  # noqa: F401
    _cross_entropy,
    _decode_attention,
    _delta_step,
    _digest,
    _dropout_mask,
    _experts,
    _gated_norm,
    _linear,
    _linear_cross_entropy,
    _linear_gelu,
    _lora,
    _lora_add,
    _lora_down,
    _norm_rotary,
    _prefix_attention,
    _varlen_attention,
    _zero_centred,
    layouts,
)

__all__ = ["rms_norm", "rotary_mul", "swiglu"]
