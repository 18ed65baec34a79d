"""Rotary, alone and with the q and k norms. This can go once transformers runs one kernel there on every device."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from accel._internal import current, project_together, safe_to_save, why_not_float
from accel.ops._linear import linear_qkv
from accel.ops._norm_rotary import norm_rotary_qk
from accel.ops._rotary import rotary_qk
from accel.ops._zero_centred import zero_centred_norm_rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.layers.matmul import call_layer, only_multiply
from accel.patches.transformers.layers.norms import stock_norm, why_not_norm
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, Refusal, is_offered, recognise, splice

_NORMS_AND_ROTARY = """
    K = self.k_norm(self.k_proj(X).view(SHAPE)).transpose(1, 2)
    V = self.v_proj(X).view(SHAPE).transpose(1, 2)
    COS, SIN = TABLES
    Q, K = apply_rotary_pos_emb(Q, K, COS, SIN)
"""
_PLAIN_Q = "    Q = self.q_norm(self.q_proj(X).view(SHAPE)).transpose(1, 2)"
# Here the projection of q holds a gate after each head, and only a part of each head turns.
_GATED_Q = """
    Q, GATE = torch.chunk(self.q_proj(X).view(*TOKENS, -1, self.head_dim * 2), 2, dim=-1)
    GATE = GATE.reshape(*TOKENS, -1)
    Q = self.q_norm(Q.view(SHAPE)).transpose(1, 2)"""
Tables = tuple[Tensor, Tensor]


def recognise_rotate_half(model: Modeling) -> None:
    recognise(model.module, "rotate_half", FINGERPRINTS["rotate_half"])


def _fuse_rotary(model: Modeling) -> None:
    """Stock takes ten operators. By then mRoPE is in cos and sin, and q and k are cut to the part that turns."""
    recognise_rotate_half(model)
    splice(
        model.module,
        model.name("rotary"),
        pattern="""
            Q_OUT = Q * COS + rotate_half(Q) * SIN
            K_OUT = K * COS + rotate_half(K) * SIN
        """,
        fused="Q_OUT, K_OUT = rotary_qk(Q, K, COS, SIN, False)",
        helpers={"rotary_qk": rotary_qk},
    )


def _fuse_norms_and_rotary(model: Modeling) -> None:
    """Stock writes q and k after their norms, and reads them again to rotate them."""
    if model.family.zero_centred:
        recognise(model.module, "apply_rotary_pos_emb", FINGERPRINTS["partial apply_rotary_pos_emb"])
        q, results, eps, fused = _GATED_Q, "Q, K, V, GATE", "eps", _gated_qkv
    else:
        recognise(model.module, "apply_rotary_pos_emb", FINGERPRINTS["apply_rotary_pos_emb"])
        q, results, eps, fused = _PLAIN_Q, "Q, K, V", "variance_epsilon", _plain_qkv
    recognise_rotate_half(model)
    splice(
        model.module,
        model.forward("attention"),
        pattern=q + _NORMS_AND_ROTARY,
        refuses=f"why_not_heads(stock_norm, self.q_norm, self.k_norm, {eps!r}, X, SHAPE[-1])",
        # Some releases go on to hand COS and SIN to the cache.
        fused=f"{results}, COS, SIN = rotated_qkv(self, X, SHAPE, TABLES)",
        helpers={"stock_norm": stock_norm(model), "why_not_heads": _why_not_heads, "rotated_qkv": fused},
    )


def _why_not_heads(stock: Bypassed, q_norm: Any, k_norm: Any, eps: str, x: Tensor, width: int) -> Refusal | None:
    if refusal := why_not_norm(stock, q_norm, width) or why_not_norm(stock, k_norm, width):
        return refusal
    if getattr(q_norm, eps) != getattr(k_norm, eps):
        return Refusal("unsupported", "the q and k norms", "have different epsilons")
    if x.dim() != 3:
        return Refusal("unsupported", "the input", "is not of [batch, length, width]")
    return why_not_float("the input", x)


def _project(attention: Any, x: Tensor) -> Sequence[Tensor]:
    q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
    if current(Step) and is_offered("linear_qkv", x.device) and only_multiply("generate", q, k, v):
        return linear_qkv(x, q.weight, k.weight, v.weight)
    queries, keys, values = project_together(x, q, k, v) or (call_layer(q, x), call_layer(k, x), call_layer(v, x))
    if is_grad_enabled():  # the fused norms save both, where stock's save copies or nothing
        queries, keys = safe_to_save(queries), safe_to_save(keys)
    return queries, keys, values


def _plain_qkv(attention: Any, x: Tensor, by_head: tuple[int, ...], tables: Tables) -> tuple[Tensor, ...]:
    """Each is [batch, heads, tokens, head_dim]."""
    q_norm, k_norm = attention.q_norm, attention.k_norm
    q, k, v = _project(attention, x)
    q, k = q.view(by_head), k.view(by_head)
    q, k = norm_rotary_qk(q, k, q_norm.weight, k_norm.weight, *tables, q_norm.variance_epsilon)
    return q.transpose(1, 2), k.transpose(1, 2), v.view(by_head).transpose(1, 2), *tables


def _gated_qkv(attention: Any, x: Tensor, by_head: tuple[int, ...], tables: Tables) -> tuple[Tensor, ...]:
    q_norm, k_norm = attention.q_norm, attention.k_norm
    q, k, v = _project(attention, x)
    q, gate = q.view(*by_head[:-1], 2 * by_head[-1]).chunk(2, -1)
    q, k = zero_centred_norm_rotary_qk(q, k.view(by_head), q_norm.weight, k_norm.weight, *tables, q_norm.eps)
    return q.transpose(1, 2), k.transpose(1, 2), v.view(by_head).transpose(1, 2), gate.flatten(-2), *tables


_WITH_NORMS = "norm_rotary_qk", "zero_centred_norm_rotary_qk"
PATCHES = [
    *per_family("text_rotary", _fuse_rotary, ops=("rotary_qk",), label="rotary"),
    *per_family("text_norm_rotary", _fuse_norms_and_rotary, ops=_WITH_NORMS, label="rotary"),
]
