"""q/k norm and mRoPE in one launch, where eager vLLM takes three or more. This can go once vLLM fuses them."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel.ops._norm_rotary import norm_rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm.cos_sin import has_memo, memo_of
from accel.patches.vllm.engine import LAYERS, MODELS, is_ours, vllm_patch
from accel.patches.vllm.layers import rotates_halves, stock_norm, stock_rotation
from accel.plugin import Bypassed, Refusal, Unavailable, is_offered, note_refusal, recognise, splice, why_not_bare

_ROTATE = "q, k = self.rotary_emb(positions, q, k)"
_NORMS = """
Q_HEADS = q.view(*q.shape[:-1], q.shape[-1] // self.head_dim, self.head_dim)
Q_HEADS = self.q_norm(Q_HEADS)
q = Q_HEADS.view(q.shape)
K_HEADS = k.view(*k.shape[:-1], k.shape[-1] // self.head_dim, self.head_dim)
K_HEADS = self.k_norm(K_HEADS)
k = K_HEADS.view(k.shape)
"""
_OPTIONAL_NORMS = """
if self.qk_norm:
    Q_HEADS = self.q_norm(q.view(*q.shape[:-1], -1, self.head_dim))
    q = Q_HEADS.view(q.shape)
    K_HEADS = self.k_norm(k.view(*k.shape[:-1], -1, self.head_dim))
    k = K_HEADS.view(k.shape)
"""


def _fuse(layer: str, module: ModuleType) -> None:
    if getattr(module, layer).forward.__module__.startswith("vllm_ascend."):
        raise Unavailable(Refusal("absent", "vllm-ascend", "has its own fused attention"))  # see ascend.py
    mrope = sys.modules[f"{LAYERS}.rotary_embedding.mrope"]
    recognise(mrope, "MRotaryEmbedding.forward_native", FINGERPRINTS["vllm MRotaryEmbedding.forward_native"])
    norm = Bypassed(stock_norm(sys.modules[f"{LAYERS}.layernorm"]), "forward_native")
    rotation = stock_rotation(sys.modules[f"{LAYERS}.rotary_embedding.common"])
    splice(
        module,
        f"{layer}.forward",
        pattern=[norms + _ROTATE for norms in (_NORMS, _OPTIONAL_NORMS)],
        guard="can_fuse(self, positions, q)",
        fused="q, k = norm_and_rotate(self, positions, q, k)",
        helpers={
            "can_fuse": partial(_can_fuse, norm, Bypassed(mrope.MRotaryEmbedding, "forward_native"), rotation),
            "norm_and_rotate": _norm_and_rotate,
        },
    )


def _can_fuse(
    norm_class: Bypassed, rotary_class: Bypassed, rotation: Any, layer: Any, positions: Tensor, q: Tensor
) -> bool:
    if not (is_ours(q) and has_memo(positions) and getattr(layer, "qk_norm", True) and q.dim() == 2):
        return False
    rotary, q_norm, k_norm = layer.rotary_emb, layer.q_norm, layer.k_norm
    return (
        is_offered("norm_rotary_qk", q.device)
        and _is_exactly(rotary, rotary_class)
        and rotary.rotary_dim == rotary.head_size
        and rotates_halves(rotary.apply_rotary_emb, rotation)
        and _is_plain_norm(q_norm, norm_class, q)
        and _is_plain_norm(k_norm, norm_class, q)
        and q_norm.variance_epsilon == k_norm.variance_epsilon
    )


def _is_exactly(module: Any, stock: Bypassed) -> bool:
    return type(module) is stock.kind and not note_refusal("vllm_norm_rotary", why_not_bare(module, stock))


def _is_plain_norm(norm: Any, stock: Bypassed, q: Tensor) -> bool:
    return (
        _is_exactly(norm, stock)
        and norm.has_weight
        and not norm.variance_size_override
        and norm.weight.dtype == q.dtype
    )


def _norm_and_rotate(layer: Any, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    memo, width = memo_of(positions, layer.rotary_emb, q), layer.head_dim
    if "by token" not in memo:
        # vLLM's own code makes the table: it rotates (1, 0) to (cos, sin), exactly.
        unit = torch.cat([q.new_ones(q.shape[0], width // 2), q.new_zeros(q.shape[0], width // 2)], -1)
        table, _ = layer.rotary_emb.forward_native(positions, unit, unit)
        memo["by token"] = [torch.cat([half, half], -1) for half in table.chunk(2, -1)]
    cos, sin = memo["by token"]
    q_norm, k_norm = layer.q_norm, layer.k_norm
    by_head = q.shape[0], -1, width
    q, k = q.view(by_head), k.view(by_head)
    q, k = norm_rotary_qk(q, k, q_norm.weight.data, k_norm.weight.data, cos, sin, q_norm.variance_epsilon)
    return q.flatten(1), k.flatten(1)


PATCHES = [
    vllm_patch("vllm_norm_rotary", f"{MODELS}.qwen3", partial(_fuse, "Qwen3Attention"), "norm_rotary_qk"),
    vllm_patch("vllm_norm_rotary", f"{MODELS}.qwen3_moe", partial(_fuse, "Qwen3MoeAttention"), "norm_rotary_qk"),
]
