"""The vendor's documented limits, from CANN's pages and docs/zh/custom_APIs/torch_npu in Ascend/op-plugin.

torch_npu checks none of them, so each function here says why a call would go beyond them. A small check cannot find an
unlisted chip's limits, so that is held to those of the A2, the A3 and the 950 together.
"""

from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor

from accel.backends.npu.chips import chip
from accel.ops.layouts import RotaryLayout
from accel.plugin import NoGain

CROSS_ENTROPY_ROWS = 200_000
_HEADS_ON_CHIP = 76  # 2560 bytes for each, and 2048 more, in a buffer of 192 KiB
_POSITIONS_ON_CHIP = 24548  # 8 bytes for each, and 224 more, in the same buffer


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)


def _family(x: Tensor) -> str:
    return chip(x.device).family


def _unsupported(operator: str, *tensors: Tensor) -> str | None:
    found = chip(tensors[0].device)
    if not found.has(operator):
        return f"the vendor does not list {operator} for {found.name}"
    if found.family in ("310P", "910A") and any(t.dtype == torch.bfloat16 for t in tensors):
        return f"{found.name} does not support bf16"
    if found.family == "310P" and needs_gradient(*tensors):
        return f"{found.name} supports only inference, but a gradient is needed"
    return None


def _row_bytes(width: int, *tensors: Tensor) -> int:
    """Once the tensors are promoted to one dtype."""
    return width * max(t.element_size() for t in tensors)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> str | None:
    return _unsupported("npu_rms_norm", x, weight) or _short_rows(x, weight)


def _short_rows(x: Tensor, weight: Tensor) -> str | None:
    if _family(x) == "310P" and _row_bytes(x.shape[-1], x, weight) < 32:
        return "on a 310P, the last dimension of a norm must take at least 32 bytes"
    return None


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> str | None:
    if not 2 <= x.dim() <= 8:
        return "npu_add_rms_norm takes 2 to 8 dimensions"
    if weight.dtype != torch.promote_types(x.dtype, residual.dtype):
        return "npu_add_rms_norm needs a weight of the same dtype as the sum"
    return _unsupported("npu_add_rms_norm", x, residual, weight) or _short_rows(x, weight)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    if not 2 <= x.dim() <= 8:
        return "npu_add_layer_norm takes 2 to 8 dimensions"
    if weight.dtype != torch.promote_types(x.dtype, residual.dtype):
        return "npu_add_layer_norm needs a weight of the same dtype as the sum"
    return _unsupported("npu_add_layer_norm", x, residual, weight, bias) or _short_rows(x, weight)


def swiglu(gate: Tensor, up: Tensor) -> str | None:
    if gate.dim() > 8:
        return "npu_swiglu takes at most 8 dimensions"
    return _swiglu(gate.shape[-1], gate, up)


def linear_swiglu(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> str | None:
    return _swiglu(gate_weight.shape[0], x, gate_weight, up_weight)


def _swiglu(width: int, *tensors: Tensor) -> str | None:
    if _family(tensors[0]) == "310P" and _row_bytes(width, *tensors) % 64:
        return "on a 310P, npu_swiglu needs a last dimension that takes a multiple of 64 bytes"
    return _unsupported("npu_swiglu", *tensors)


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    return _rotary_mul(x, cos, sin, backward=needs_gradient(x))


def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> str | None:
    if reason := _unsupported("npu_rotary_mul", x, cos, sin) or RotaryLayout.why_not(x, x, cos, sin):
        return reason
    order = RotaryLayout.axes(x, x, cos)
    x_shape, cos_shape = ((1, 1, 1, *t.shape)[-4:] for t in (x, cos))
    batch, tokens, heads = (x_shape[axis] for axis in order)
    shared_positions = cos_shape[order[0]] == 1
    family, width = _family(x), x.shape[-1]
    if family != "950" and (batch >= 1000 or heads >= 1000):
        return "npu_rotary_mul needs a batch size and a head count below 1000"
    if family != "950" and backward and not shared_positions and batch >= tokens:
        return "with positions for each sequence, the backward of npu_rotary_mul needs fewer sequences than positions"
    if family not in ("310P", "910A") and torch_npu.npu.is_jit_compile_false():
        widest = 1024 if family == "950" else 894
        return f"npu_rotary_mul supports head dimensions up to {widest}" if width > widest else None
    if family not in ("A2", "310P", "910A"):
        return f"the vendor does not list npu_rotary_mul with JIT compilation for {chip(x.device).name}"
    if width != 128 or batch * heads > 1024 or not shared_positions:
        return (
            "with JIT compilation, npu_rotary_mul needs a head dimension of 128, at most 1024 heads in the batch, "
            "and the same positions for all sequences"
        )
    return None


def apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if needs_gradient(q, k) or type(q) is not Tensor:
        return "npu_apply_rotary_pos_emb supports neither gradients nor torch.compile"
    if q.dim() != 4 or q.shape[3] not in (64, 128) or not q.shape[:2] == k.shape[:2] == cos.shape[:2] == sin.shape[:2]:
        return "npu_apply_rotary_pos_emb needs a head dimension of 64 or 128, and positions for each sequence"
    if not q.dtype == k.dtype == cos.dtype == sin.dtype:
        return "npu_apply_rotary_pos_emb needs the same dtype for q, k, cos and sin"
    if _family(q) != "950" and q.shape[2] + k.shape[2] > _HEADS_ON_CHIP:
        return f"npu_apply_rotary_pos_emb supports up to {_HEADS_ON_CHIP} heads in q and k together"
    return _unsupported("npu_apply_rotary_pos_emb", q)


def norm_rotary_qk(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> str | None:
    tables = cos.unsqueeze(-2), sin.unsqueeze(-2)
    for x, weight in ((q, q_weight), (k, k_weight)):
        if reason := rms_norm(x, weight, eps) or _rotary_mul(x, *tables, backward=needs_gradient(x, weight)):
            return reason
    return None


def attention(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    batch, _, tokens, _ = q.shape
    if batch > 2_000_000 or tokens > 1_000_000:
        return "npu_fusion_attention supports up to two million sequences of a million tokens each"
    return _fusion_attention(q, k, v)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> str | None:
    if len(lengths) > 1024 or max(q.shape[0], k.shape[0]) > 1_000_000 or min(lengths) == 0:
        return "npu_fusion_attention supports up to 1024 sequences, none of them empty, and a million tokens in all"
    return _fusion_attention(q, k, v)


def _fusion_attention(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if q.shape[1] > 256 or q.shape[-1] > 512:
        return "npu_fusion_attention supports up to 256 heads, and head dimensions up to 512"
    return _unsupported("npu_fusion_attention", q, k, v)


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    key_padding_mask: Tensor,
    starts: Tensor,
    position: Tensor,
    scale: float,
) -> str | None:
    operator, (rows, *_, heads, head_dim) = "npu_fused_infer_attention_score", q.shape
    if reason := _unsupported(operator, q, k, v):
        return reason
    if q.dtype == torch.float32:
        return f"{operator} supports only bf16 and fp16"
    if heads > 256 or heads > 64 * k.shape[-2] or head_dim > 512 or head_dim % 16:
        return (
            f"{operator} supports up to 256 heads, up to 64 for each KV head, "
            "and head dimensions that are multiples of 16 up to 512"
        )
    if rows > 65536 or key_cache.shape[2] > 262144:
        return f"{operator} supports up to 65536 sequences of 262144 keys each"
    if len(position) > _POSITIONS_ON_CHIP:
        return f"scatter_update_ supports separate positions for up to {_POSITIONS_ON_CHIP} sequences"
    return None


def cross_entropy(logits: Tensor, *_: object) -> str | None:
    return _unsupported("npu_cross_entropy_loss", logits)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, *_: object) -> str | None:
    operator = "npu_fused_linear_online_max_sum"
    if reason := _unsupported(operator, hidden, weight):
        return reason
    if hidden.dtype != weight.dtype or hidden.dtype == torch.float32:
        return NoGain(f"{operator} supports only bf16 and fp16, and would save no copy in fp32")
    if not hasattr(torch.ops.npu, operator):
        return f"torch_npu {torch_npu.__version__} has no {operator}"
    return f"{operator} supports hidden sizes up to 65534" if hidden.shape[1] > 65534 else None


def experts(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor) -> str | None:
    if len(down) > 1024 or max(gate_up.shape[1:]) >= 65536 or topk_ids.numel() >= 2**24 - 1:
        return "the operators support up to 1024 experts, widths below 65536, and 16 million token-expert pairs"
    if x.dtype == torch.float32 and _family(x) in ("950", "unlisted"):
        return f"the vendor does not list npu_grouped_matmul in fp32 for {chip(x.device).name}"
    return _unsupported("npu_grouped_matmul", x, topk_weights, gate_up, down)


def permutes(topk_ids: Tensor, *values: Tensor) -> bool:
    """Whether npu_moe_token_permute and its inverse take these. Indexing does the same, in more passes."""
    return topk_ids.shape[1] <= 512 and all(t.dtype == torch.bfloat16 for t in values)
