"""The text layer. Each patch can go once transformers itself runs one kernel there on every device."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from accel import ops
from accel._adapters import any_is_adapted, project_gated, project_together
from accel._decode._step import current_step
from accel._dispatch._select import is_offered
from accel._models._families import Family
from accel._registry._op import FLOATS
from accel._splicing._bare import Bypassed, is_bare, is_bare_linear
from accel._splicing._source import recognise
from accel._splicing._splice import Splice, contains, reroute, splice
from accel.ops._linear import linear_qkv, linear_swiglu
from accel.ops._norm import add_rms_norm
from accel.ops._norm_rotary import norm_rotary_qk
from accel.ops._rotary import rotary_qk
from accel.ops._zero_centred import add_zero_centred_rms_norm, zero_centred_norm_rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.callees import recognise_rotate_half, stock_silus
from accel.patches.transformers.matmul import call_layer
from accel.patches.transformers.norms import is_plain_norm, is_zero_centred, stock_norm
from accel.patches.transformers.splicers import Splicer, Together, Undo, nothing_to_undo

_AddAndNorm = Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]]


def _add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, residual, norm.weight, norm.variance_epsilon, True)


def _add_and_norm_zero_centred(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    return add_zero_centred_rms_norm(x, residual, norm.weight, norm.eps)


def _add_and_norm_of(family: Family, module: ModuleType) -> _AddAndNorm:
    return _add_and_norm_zero_centred if is_zero_centred(family.name("norm", module), module) else _add_and_norm


def _fuse_residual(family: Family, module: ModuleType) -> Splice:
    """Stock writes the sum and reads it again, and its backward adds two gradients in a pass of their own."""
    return splice(
        module,
        f"{family.name('layer', module)}.forward",
        pattern="""
            X = RESIDUAL + X
            RESIDUAL = X
            X = self.post_attention_layernorm(X)
        """,
        guard="sum_fits(_norm := self.post_attention_layernorm, stock_norm, X, RESIDUAL)",
        fused="X, RESIDUAL = add_and_norm(_norm, X, RESIDUAL)",
        otherwise="the norm is hooked or wrapped, or its input is not fp32, bf16 or fp16",
        helpers={
            "sum_fits": sum_fits,
            "stock_norm": stock_norm(family, module),
            "add_and_norm": _add_and_norm_of(family, module),
        },
    )


def _fuse_residual_with_next_layer(family: Family, module: ModuleType) -> Undo:
    """In a step of `generate`, where nothing comes between two layers, each runs the next one's first norm."""
    path, pattern = f"{family.name('layer', module)}.forward", "X = RESIDUAL + X\nreturn X"
    if not contains(module, path, pattern):  # Qwen2-VL's layer returns a tuple in older releases
        return nothing_to_undo
    return Together(
        lambda *_: reroute(module, path, {"self.input_layernorm": _unless_done}),
        lambda *_: splice(
            module,
            path,
            pattern=pattern,
            guard="(_next := next_norm(self)) is not None and sum_fits(_next, stock_norm, X, RESIDUAL)",
            fused="return add_and_norm_ahead(_next, X, RESIDUAL)",
            helpers={
                "next_norm": _next_norm,
                "sum_fits": sum_fits,
                "stock_norm": stock_norm(family, module),
                "add_and_norm_ahead": partial(_add_and_norm_ahead, _add_and_norm_of(family, module)),
            },
        ),
    )(family, module)


def _next_norm(layer: Any) -> Any:
    step = current_step()
    return step.next_layer[layer].input_layernorm if step and layer in step.next_layer else None


def _add_and_norm_ahead(add_and_norm: _AddAndNorm, norm: Any, x: Tensor, residual: Tensor) -> Tensor:
    step = current_step()
    assert step
    normed, total = add_and_norm(norm, x, residual)
    step.normed = {(norm, id(total)): normed}
    return total


def _unless_done(norm: Any, x: Tensor) -> Any:
    step = current_step()
    normed = step.normed.pop((norm, id(x)), None) if step else None
    return norm(x) if normed is None else normed


def sum_fits(norm: Any, stock: Bypassed, x: Tensor, residual: Tensor) -> bool:
    alike = x.shape == residual.shape and x.dtype in FLOATS and residual.dtype in FLOATS
    return alike and is_plain_norm(norm, stock, x.shape[-1])


RESIDUAL_SPLICERS: list[Splicer] = [_fuse_residual, _fuse_residual_with_next_layer]


def fuse_mlp(mlp: str, module: ModuleType) -> Splice:
    """Stock writes and saves the activation. Projections with adapters or hooks are still called."""
    path = f"{mlp}.forward"
    stock = "self.down_proj(self.act_fn(self.gate_proj(X)) * self.up_proj(X))"
    result = "return" if contains(module, path, f"return {stock}") else "OUT ="
    at_once = "linear_swiglu(X, self.gate_proj.weight, self.up_proj.weight)"
    in_turn = "swiglu(self.gate_proj(X), self.up_proj(X))"
    return splice(
        module,
        path,
        pattern=f"{result} {stock}",
        guard="is_bare(self.act_fn, *silus)",
        fused=f"{result} adapted_mlp(self, X) if any_is_adapted(self.gate_proj, self.up_proj, self.down_proj) "
        f"else self.down_proj({at_once} if projects_together(self, X) else {in_turn})",
        otherwise="the activation is not SiLU, or is hooked or wrapped",
        helpers={
            "is_bare": is_bare,
            "silus": stock_silus(),
            "swiglu": ops.swiglu,
            "linear_swiglu": linear_swiglu,
            "projects_together": _projects_together,
            "any_is_adapted": any_is_adapted,
            "adapted_mlp": _adapted_mlp,
        },
    )


def _adapted_mlp(mlp: Any, x: Tensor) -> Any:
    first = mlp.gate_proj, mlp.up_proj
    gate, up = project_together(x, *first) or [call_layer(layer, x) for layer in first]
    output = project_gated(gate, up, mlp.down_proj)
    return call_layer(mlp.down_proj, ops.swiglu(gate, up)) if output is None else output


def _projects_together(mlp: Any, x: Tensor) -> bool:
    return is_offered("linear_swiglu", x.device) and _only_multiply(mlp.gate_proj, mlp.up_proj)


def _only_multiply(*projections: Any) -> bool:
    return all([is_bare_linear(each) and each.bias is None for each in projections])  # noqa: C419


def fuse_rotary(rotary: str, module: ModuleType) -> Splice:
    """Stock takes ten operators. By then mRoPE is in cos and sin, and q and k are cut to the part that turns."""
    recognise_rotate_half(module)
    return splice(
        module,
        rotary,
        pattern="""
            Q_OUT = Q * COS + rotate_half(Q) * SIN
            K_OUT = K * COS + rotate_half(K) * SIN
        """,
        fused="Q_OUT, K_OUT = rotary_qk(Q, K, COS, SIN, False)",
        helpers={"rotary_qk": rotary_qk},
    )


def fuse_norm_and_rotary(family: Family, module: ModuleType) -> Splice:
    """Stock writes q and k after their norms, and reads them again to rotate them."""
    if is_zero_centred(family.name("norm", module), module):
        return _fuse_gated_attention(family, module)
    recognise(module, "apply_rotary_pos_emb", FINGERPRINTS["apply_rotary_pos_emb"])
    recognise_rotate_half(module)
    return splice(
        module,
        f"{family.name('attention', module)}.forward",
        pattern="""
            Q = self.q_norm(self.q_proj(X).view(SHAPE)).transpose(1, 2)
            K = self.k_norm(self.k_proj(X).view(SHAPE)).transpose(1, 2)
            V = self.v_proj(X).view(SHAPE).transpose(1, 2)
            COS, SIN = TABLES
            Q, K = apply_rotary_pos_emb(Q, K, COS, SIN)
        """,
        guard="heads_fit(self.q_norm, self.k_norm, stock_norm, X, SHAPE[-1]) "
        "and self.q_norm.variance_epsilon == self.k_norm.variance_epsilon",
        # Some releases go on to hand COS and SIN to the cache.
        fused="Q, K, V, COS, SIN = norm_and_rotate("
        "self, *(qkv_at_once(self, X) or (self.q_proj(X), self.k_proj(X), self.v_proj(X))), SHAPE, TABLES)",
        otherwise="the q or k norm is hooked or wrapped, or the input is float64",
        helpers={
            "stock_norm": stock_norm(family, module),
            "heads_fit": _heads_fit,
            "qkv_at_once": _qkv_at_once,
            "norm_and_rotate": _norm_and_rotate,
        },
    )


def _heads_fit(q_norm: Any, k_norm: Any, stock: Bypassed, x: Tensor, width: int) -> bool:
    plain = is_plain_norm(q_norm, stock, width) and is_plain_norm(k_norm, stock, width)
    return plain and x.dtype in FLOATS and x.dim() == 3


def _qkv_at_once(attention: Any, x: Tensor) -> Sequence[Tensor] | None:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    if current_step() and is_offered("linear_qkv", x.device) and _only_multiply(*projections):
        return linear_qkv(x, *(each.weight for each in projections))
    return project_together(x, *projections)


def _norm_and_rotate(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, by_head: tuple[int, ...], tables: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From the three projections to [batch, heads, tokens, head_dim]."""
    q_norm, k_norm = attention.q_norm, attention.k_norm
    cos, sin = tables
    q, k, v = q.view(by_head), k.view(by_head), v.view(by_head)
    q, k = norm_rotary_qk(q, k, q_norm.weight, k_norm.weight, cos, sin, q_norm.variance_epsilon)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), cos, sin


def _fuse_gated_attention(family: Family, module: ModuleType) -> Splice:
    """Here the projection of q holds a gate after each head, and only a part of each head turns."""
    recognise(module, "apply_rotary_pos_emb", FINGERPRINTS["partial apply_rotary_pos_emb"])
    recognise_rotate_half(module)
    return splice(
        module,
        f"{family.name('attention', module)}.forward",
        pattern="""
            Q, GATE = torch.chunk(self.q_proj(X).view(*TOKENS, -1, self.head_dim * 2), 2, dim=-1)
            GATE = GATE.reshape(*TOKENS, -1)
            Q = self.q_norm(Q.view(SHAPE)).transpose(1, 2)
            K = self.k_norm(self.k_proj(X).view(SHAPE)).transpose(1, 2)
            V = self.v_proj(X).view(SHAPE).transpose(1, 2)
            COS, SIN = TABLES
            Q, K = apply_rotary_pos_emb(Q, K, COS, SIN)
        """,
        guard="heads_fit(self.q_norm, self.k_norm, stock_norm, X, SHAPE[-1]) and self.q_norm.eps == self.k_norm.eps",
        fused="Q, K, V, GATE, COS, SIN = split_norm_and_rotate("
        "self, *(qkv_at_once(self, X) or (self.q_proj(X), self.k_proj(X), self.v_proj(X))), SHAPE, TABLES)",
        otherwise="the q or k norm is hooked or wrapped, or the input is float64",
        helpers={
            "stock_norm": stock_norm(family, module),
            "heads_fit": _heads_fit,
            "qkv_at_once": _qkv_at_once,
            "split_norm_and_rotate": _split_norm_and_rotate,
        },
    )


def _split_norm_and_rotate(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, by_head: tuple[int, ...], tables: tuple[Tensor, Tensor]
) -> tuple[Tensor, ...]:
    q_norm, k_norm = attention.q_norm, attention.k_norm
    cos, sin = tables
    q, gate = q.view(*by_head[:-1], 2 * by_head[-1]).chunk(2, -1)
    q, k = zero_centred_norm_rotary_qk(q, k.view(by_head), q_norm.weight, k_norm.weight, cos, sin, q_norm.eps)
    return q.transpose(1, 2), k.transpose(1, 2), v.view(by_head).transpose(1, 2), gate.flatten(-2), cos, sin
