"""The vendor's documented limits, from docs/zh/custom_APIs/torch_npu in Ascend/op-plugin.

torch_npu checks none of them, so each function here says why a call would go beyond them.
"""

import functools
import re
from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor

from accel._layouts import rotary

CROSS_ENTROPY_ROWS = 200_000
_PRODUCTS = {
    r"Ascend910B\d": "A2",
    r"Ascend910_93": "A3",
    r"Ascend950": "950",
    r"Ascend310P": "310P",
    r"Ascend910(A|B|Pro[AB]|PremiumA)?$": "910A",  # a bare 910B is of the first generation too
}


@functools.cache
def _chip(device: torch.device) -> tuple[str, str | None]:
    name = torch_npu.npu.get_device_name(device)
    return name, next((product for pattern, product in _PRODUCTS.items() if re.match(pattern, name)), None)


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def _unsupported(operator: str, products: set[str], *tensors: Tensor) -> str | None:
    name, product = _chip(tensors[0].device)
    if product not in products:
        return f"the vendor does not list {operator} for {name}"
    if product in ("310P", "910A") and any(t.dtype == torch.bfloat16 for t in tensors):
        return f"{name} has no bf16"
    if product == "310P" and needs_gradient(*tensors):
        return f"{name} is for inference, and a gradient is needed"
    return None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> str | None:
    return _unsupported("npu_rms_norm", {"A2", "A3", "310P", "910A"}, x, weight) or _short_rows(x, weight)


def _short_rows(x: Tensor, weight: Tensor) -> str | None:
    if _chip(x.device)[1] == "310P" and x.shape[-1] * max(x.element_size(), weight.element_size()) < 32:
        return "the norms need rows of 32 bytes on a 310P"
    return None


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> str | None:
    if not 2 <= x.dim() <= 8:
        return "npu_add_rms_norm takes 2 to 8 dimensions"
    if weight.dtype != torch.promote_types(x.dtype, residual.dtype):
        return "npu_add_rms_norm needs a weight of the sum's dtype"
    # Training also needs the plain norm's backward, which is not listed for the 950.
    products = {"A2", "A3", "310P"} | (set() if needs_gradient(x, residual, weight) else {"950"})
    return _unsupported("npu_add_rms_norm", products, x, residual, weight) or _short_rows(x, weight)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    if not 2 <= x.dim() <= 8:
        return "npu_add_layer_norm takes 2 to 8 dimensions"
    return _unsupported("npu_add_layer_norm", {"A2"}, x, residual, weight, bias)


def swiglu(*tensors: Tensor) -> str | None:
    if tensors[0].dim() > 8:
        return "npu_swiglu takes at most 8 dimensions"
    return _unsupported("npu_swiglu", {"A2"}, *tensors)


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if reason := _unsupported("npu_rotary_mul", {"A2", "A3", "310P", "910A"}, x, cos, sin):
        return reason
    if reason := rotary.refuses(x, cos, sin):
        return reason
    order = rotary.axes(x.shape, x.shape, cos.shape)
    assert order is not None
    batch, _, heads = (rotary.padded(x.shape, 1)[axis] for axis in order)
    product = _chip(x.device)[1]
    if batch >= 1000 or heads >= 1000:
        return "npu_rotary_mul needs a batch and a head count below 1000"
    if product in ("A2", "A3") and torch_npu.npu.is_jit_compile_false():
        return "npu_rotary_mul needs heads narrower than 896" if x.shape[-1] >= 896 else None
    if product == "A3":
        return "the vendor does not list npu_rotary_mul with JIT compilation for Atlas A3"
    if x.shape[-1] != 128 or batch * heads > 1024 or rotary.padded(cos.shape, 1)[order[0]] != 1:
        return (
            "with JIT compilation, npu_rotary_mul needs heads of 128, at most 1024 of them in the batch, "
            "and positions that the batch shares"
        )
    return None


def apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if needs_gradient(q, k) or type(q) is not Tensor:
        return "npu_apply_rotary_pos_emb has no backward, and does not tell the compiler that it works in place"
    if q.dim() != 4 or q.shape[3] not in (64, 128) or not q.shape[:2] == k.shape[:2] == cos.shape[:2] == sin.shape[:2]:
        return "npu_apply_rotary_pos_emb needs heads of 64 or 128, and positions for each row of the batch"
    if not q.dtype == k.dtype == cos.dtype == sin.dtype:
        return "npu_apply_rotary_pos_emb needs one dtype"
    return _unsupported("npu_apply_rotary_pos_emb", {"A2", "A3", "310P"}, q)


def norm_rotary_qk(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> str | None:
    tables = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return rms_norm(q, q_weight, eps) or rms_norm(k, k_weight, eps) or rotary_mul(q, *tables) or rotary_mul(k, *tables)


def attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], *_: object) -> str | None:
    tokens, heads, width = q.shape
    if len(lengths) > 1024 or tokens > 1_000_000 or min(lengths) == 0:
        return "npu_fusion_attention takes up to 1024 sequences, none of them empty, and a million tokens"
    if heads > 256 or width > 768:
        return "npu_fusion_attention takes up to 256 heads of up to 768"
    return _unsupported("npu_fusion_attention", {"A2", "950"}, q, k, v)


def cross_entropy(logits: Tensor, *_: object) -> str | None:
    return _unsupported("npu_cross_entropy_loss", {"A2", "A3", "950"}, logits)


def experts(x: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor) -> str | None:
    if len(down) > 1024 or max(gate_up.shape[1:]) >= 65536 or chosen.numel() >= 2**24 - 1:
        return "the operators take up to 1024 experts, widths below 65536, and 16 million choices of expert"
    return _unsupported("npu_grouped_matmul", {"A2", "A3"}, x, shares, gate_up, down)


def permutes(chosen: Tensor, *values: Tensor) -> bool:
    """Whether npu_moe_token_permute and its inverse take these. Indexing does the same, in more passes."""
    return chosen.shape[1] <= 512 and all(t.dtype == torch.bfloat16 for t in values)
