"""Rotary, alone and with the q and k norms. This can go once transformers runs one kernel there on every device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled

from accel._internal import (
    SkippedCode,
    any_is_adapted,
    current,
    gathered,
    project_together,
    runs_a_replacement,
    safe_to_save,
    why_not_float,
    why_not_plain_float,
)
from accel.ops._linear import linear_qkv
from accel.ops._norm_rotary import norm_rotary_qk
from accel.ops._rotary import rotary_qk
from accel.ops._zero_centred import zero_centred_norm_rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.layers.adapted import decode_projections, is_decoding, read_for_decoding
from accel.patches.transformers.layers.matmul import call_layer, only_multiply
from accel.patches.transformers.layers.norms import epsilon, stock_norm, why_not_norm
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, Refusal, is_offered, note_refusal, recognise, splice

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
_UNLIKE = Refusal("dtype", "a replaced norm or rotary", "receives tensors of different dtypes")
_LEARNT = Refusal(
    "unsupported",
    "a replaced rotary",
    "receives cos and sin that require gradients, which it may compute differently from accel",
)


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
        q, results, eps, fused = _GATED_Q, "Q, K, V, GATE", epsilon, _gated_qkv
    else:
        recognise(model.module, "apply_rotary_pos_emb", FINGERPRINTS["apply_rotary_pos_emb"])
        q, results, eps, fused = _PLAIN_Q, "Q, K, V", _variance_epsilon, _plain_qkv
    recognise_rotate_half(model)
    norm = stock_norm(model)
    splice(
        model.module,
        model.forward("attention"),
        pattern=q + _NORMS_AND_ROTARY,
        guard="_norms := norms_of(self)",
        refuses="why_not_heads(stock_norm, *_norms, eps_of, X, SHAPE[-1])",
        # Some releases go on to hand COS and SIN to the cache. In some, TABLES is a generator, to be read once.
        fused=f"{results}, COS, SIN = rotated_qkv(self, _norms, X, SHAPE, (*TABLES,))",
        helpers={
            "stock_norm": norm,
            "why_not_heads": _why_not_heads,
            "norms_of": _norms_of,
            "eps_of": eps,
            "rotated_qkv": partial(fused, _Replaced(model.module, norm)),
        },
    )


def _norms_of(attention: Any) -> tuple[Any, Any]:
    return gathered(attention.q_norm), gathered(attention.k_norm)


def _variance_epsilon(norm: Any) -> Any:
    return norm.variance_epsilon


def _why_not_heads(stock: Bypassed, q_norm: Any, k_norm: Any, eps_of: Any, x: Tensor, width: int) -> Refusal | None:
    if refusal := why_not_norm(stock, q_norm, width) or why_not_norm(stock, k_norm, width):
        return refusal
    if eps_of(q_norm) != eps_of(k_norm):
        return Refusal("unsupported", "the q and k norms", "have different epsilons")
    if x.dim() != 3:
        return Refusal("unsupported", "the input", "does not have the shape [batch, length, width]")
    return why_not_float("the input", x)


def why_not_alike(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Refusal | None:
    """Why a known replacement of the rotary may not give stock's result."""
    if not q.dtype == k.dtype == cos.dtype == sin.dtype:
        return _UNLIKE
    return _LEARNT if cos.requires_grad or sin.requires_grad else why_not_plain_float("the input", q)


class _Replaced:
    """Known replacements run where they differ from stock. That shows only once q and k are projected."""

    def __init__(self, module: Any, norm: Bypassed) -> None:
        self.module, self.norm = module, norm
        self.rotary = SkippedCode("transformers", (module, "apply_rotary_pos_emb"))

    def differ(self, q_norm: Any, k_norm: Any, q: Tensor, k: Tensor, weights: Tables, tables: Tables) -> bool:
        refusal = why_not_alike(q, k, *tables) if q.dtype == weights[0].dtype == weights[1].dtype else _UNLIKE
        if refusal is None:
            return False
        is_replaced = self.rotary.why_not_stock() or self.rotary.replacements
        if is_replaced or runs_a_replacement(q_norm, self.norm) or runs_a_replacement(k_norm, self.norm):
            return note_refusal("text_norm_rotary", refusal)
        return False

    def run(self, q_norm: Any, k_norm: Any, q: Tensor, k: Tensor, tables: Tables) -> Any:
        return self.module.apply_rotary_pos_emb(q_norm(q).transpose(1, 2), k_norm(k).transpose(1, 2), *tables)


def _project(attention: Any, x: Tensor) -> Sequence[Tensor]:
    q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
    if any_is_adapted(q, k, v) and is_decoding(x) and (layers := read_for_decoding(x, q, k, v)):
        return decode_projections(x, layers)
    if current(Step) and is_offered("linear_qkv", x.device) and only_multiply("generate", q, k, v):
        return linear_qkv(x, q.weight, k.weight, v.weight)
    queries, keys, values = project_together(x, q, k, v) or (call_layer(q, x), call_layer(k, x), call_layer(v, x))
    if is_grad_enabled():  # the fused norms save both, where stock's save copies or nothing
        queries, keys = safe_to_save(queries), safe_to_save(keys)
    return queries, keys, values


def _plain_qkv(
    replaced: _Replaced, attention: Any, norms: Any, x: Tensor, by_head: tuple[int, ...], tables: Tables
) -> tuple[Tensor, ...]:
    """Each is [batch, heads, tokens, head_dim]."""
    q, k, v = _project(attention, x)
    q, k = _rotated(replaced, norm_rotary_qk, _variance_epsilon, norms, q.view(by_head), k.view(by_head), tables)
    return q, k, v.view(by_head).transpose(1, 2), *tables


def _gated_qkv(
    replaced: _Replaced, attention: Any, norms: Any, x: Tensor, by_head: tuple[int, ...], tables: Tables
) -> tuple[Tensor, ...]:
    q, k, v = _project(attention, x)
    q, gate = q.view(*by_head[:-1], 2 * by_head[-1]).chunk(2, -1)
    q, k = _rotated(replaced, zero_centred_norm_rotary_qk, epsilon, norms, q, k.view(by_head), tables)
    return q, k, v.view(by_head).transpose(1, 2), gate.flatten(-2), *tables


def _rotated(replaced: _Replaced, op: Any, eps_of: Any, norms: Any, q: Tensor, k: Tensor, tables: Tables) -> Any:
    q_norm, k_norm = norms
    weights = q_norm.weight, k_norm.weight
    if replaced.differ(q_norm, k_norm, q, k, weights, tables):
        return replaced.run(q_norm, k_norm, q, k, tables)
    q, k = op(q, k, *weights, *tables, eps_of(q_norm))
    return q.transpose(1, 2), k.transpose(1, 2)


_WITH_NORMS = "norm_rotary_qk", "zero_centred_norm_rotary_qk"
PATCHES = [
    *per_family("text_rotary", _fuse_rotary, ops=("rotary_qk",), label="rotary"),
    *per_family("text_norm_rotary", _fuse_norms_and_rotary, ops=_WITH_NORMS, label="rotary"),
]
