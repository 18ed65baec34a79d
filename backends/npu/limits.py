"""The vendor's documented limits, from docs/zh/custom_APIs/torch_npu in Ascend/op-plugin.

torch_npu checks none of them, so each function here says why a call would go beyond them.
"""

import functools
import re

import torch
import torch_npu
from torch import Tensor

from accel import _rotary_layout

_PRODUCTS = {
    r"Ascend910B\d": "A2",
    r"Ascend910_93": "A3",
    r"Ascend310P": "310P",
    r"Ascend910(A|B|Pro[AB]|PremiumA)?$": "910A",  # a bare 910B is of the first generation too
}


@functools.cache
def _chip(device: torch.device) -> tuple[str, str | None]:
    name = torch_npu.npu.get_device_name(device)
    return name, next((product for pattern, product in _PRODUCTS.items() if re.match(pattern, name)), None)


def _unsupported(operator: str, products: set[str], *tensors: Tensor) -> str | None:
    name, product = _chip(tensors[0].device)
    if product not in products:
        return f"the vendor does not list {operator} for {name}"
    if product in ("310P", "910A") and any(t.dtype == torch.bfloat16 for t in tensors):
        return f"{name} has no bf16"
    if product == "310P" and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        return f"{name} is for inference, and a gradient is needed"
    return None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> str | None:
    if reason := _unsupported("npu_rms_norm", {"A2", "A3", "310P", "910A"}, x, weight):
        return reason
    if _chip(x.device)[1] == "310P" and x.shape[-1] * max(x.element_size(), weight.element_size()) < 32:
        return "npu_rms_norm needs rows of 32 bytes on a 310P"
    return None


def swiglu(gate: Tensor, up: Tensor) -> str | None:
    if gate.dim() > 8:
        return "npu_swiglu takes at most 8 dimensions"
    return _unsupported("npu_swiglu", {"A2"}, gate, up)


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if reason := _unsupported("npu_rotary_mul", {"A2", "A3", "310P", "910A"}, x, cos, sin):
        return reason
    if reason := _rotary_layout.refuses(x, cos, sin):
        return reason
    order = _rotary_layout.axes(x.shape, x.shape, cos.shape)
    assert order is not None
    batch, _, heads = (_rotary_layout.padded(x.shape, 1)[axis] for axis in order)
    product = _chip(x.device)[1]
    if batch >= 1000 or heads >= 1000:
        return "npu_rotary_mul needs a batch and a head count below 1000"
    if product in ("A2", "A3") and torch_npu.npu.is_jit_compile_false():
        return "npu_rotary_mul needs heads narrower than 896" if x.shape[-1] >= 896 else None
    if product == "A3":
        return "the vendor does not list npu_rotary_mul with JIT compilation for Atlas A3"
    if x.shape[-1] != 128 or batch * heads > 1024 or _rotary_layout.padded(cos.shape, 1)[order[0]] != 1:
        return (
            "with JIT compilation, npu_rotary_mul needs heads of 128, at most 1024 of them in the batch, "
            "and positions that the batch shares"
        )
    return None
