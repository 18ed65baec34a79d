"""Differentiable functions that run the best checked kernel for their tensors' device."""

# Private ops, which patches call.
from accel.ops import _attention, _cross_entropy, _experts, _linear, _norm_rotary, _varlen_attention  # noqa: F401
from accel.ops._norm import rms_norm
from accel.ops._rotary import rotary_mul
from accel.ops._swiglu import swiglu

__all__ = ["rms_norm", "rotary_mul", "swiglu"]
