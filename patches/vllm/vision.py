"""The vision tower, which vLLM runs eagerly. Each patch can go once vLLM compiles the tower by default.

The tower decides once per forward whether it is fused, and says so by a memo on its `cu_seqlens`, which
every block and its attention are given. Other models share some of these layers, and never have one.
"""

import sys
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._internal import SkippedCode, assign, has_kernel, why_not_readable
from accel.ops._linear_gelu import linear_gelu
from accel.ops._norm import add_layer_norm
from accel.ops._rotary import rotary_mul, rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm.cos_sin import has_memo, memo_of, with_memo
from accel.patches.vllm.engine import BATCH_INVARIANT, LAYERS, MODELS, is_batch_invariant, vllm_patch
from accel.patches.vllm.layers import full_width, rotates_halves, stock_rotation
from accel.plugin import (
    Bypassed,
    Refusal,
    is_capturing,
    is_offered,
    note_refusal,
    recognise,
    rewrite,
    splice,
    why_not_bare,
)

_OPTIONS = (
    "cu_seqlens=cu_seqlens, rotary_pos_emb_cos=rotary_pos_emb_cos, rotary_pos_emb_sin=rotary_pos_emb_sin, "
    "max_seqlen=max_seqlen, sequence_lengths=sequence_lengths"
)

_rotations: dict[FunctionType, SkippedCode] = {}  # the known methods among which `ApplyRotaryEmb` chooses


def _open_memo(module: ModuleType) -> None:
    """The encoder's graphs bring their own metadata, to their warm-up too, which has to run what will be captured."""
    rewrite(
        module,
        "Qwen3_VisionTransformer.forward",
        pattern="if encoder_metadata is None: ...",
        template="""
            _given = encoder_metadata
            ...
            encoder_metadata = mark_metadata(self, encoder_metadata, _given)
        """,
        helpers={"mark_metadata": _mark_metadata},
    )


def _mark_metadata(tower: Any, metadata: dict[str, Any], given: object) -> dict[str, Any]:
    return {**metadata, "cu_seqlens": _mark_if_fused(tower, metadata["cu_seqlens"], given is not None)}


def _open_omni_memo(module: ModuleType) -> None:
    rewrite(
        module,
        "Qwen3Omni_VisionTransformer.forward",
        pattern="for INDEX, BLOCK in enumerate(self.blocks): ...",
        template="""
            cu_seqlens = mark_if_fused(self, cu_seqlens, False)
            ...
        """,
        helpers={"mark_if_fused": _mark_if_fused},
    )


def _mark_if_fused(tower: Any, cu_seqlens: Tensor, for_a_graph: bool) -> Tensor:
    if is_dynamo_compiling() or not all(getattr(block, "do_not_compile", True) for block in tower.blocks):
        refusal = Refusal("no gain", "the compiler", "already fuses the vision encoder")
    elif for_a_graph or is_capturing(tower.device):
        refusal = Refusal(
            "no gain", "the encoder's graph", "already replays the vision encoder without launch overhead"
        )
    elif is_batch_invariant():
        refusal = BATCH_INVARIANT
    else:
        return with_memo(cu_seqlens)
    note_refusal("vllm_vision", refusal)
    return cu_seqlens


def is_fused(cu_seqlens: Tensor | None) -> bool:
    return not is_dynamo_compiling() and has_memo(cu_seqlens)


def know_rotation(module: ModuleType, path: str, known: Collection[str]) -> None:
    """Lets the tower go around a method of `ApplyRotaryEmb` or of a subclass."""
    method, (kind, name) = recognise(module, path, known), path.split(".")
    assign(_rotations, method, SkippedCode(module.__name__.partition(".")[0], (getattr(module, kind), name)))


def _fuse_rotary(module: ModuleType) -> None:
    """Stock copies q and k out of qkv to rotate them, and vllm-ascend widens cos and sin again in every block."""
    common = sys.modules[f"{LAYERS}.rotary_embedding.common"]
    know_rotation(common, "ApplyRotaryEmb.forward_native", FINGERPRINTS["vllm ApplyRotaryEmb.forward_native"])
    know_rotation(common, "ApplyRotaryEmb.forward_cpu", FINGERPRINTS["vllm ApplyRotaryEmb.forward_cpu"])
    know_rotation(common, "ApplyRotaryEmb.forward_cuda", FINGERPRINTS["vllm ApplyRotaryEmb.forward_cuda"])
    why_not = partial(_why_not_rotation, Bypassed(common.ApplyRotaryEmb), stock_rotation(common))
    splice(
        module,
        "Qwen2_5_VisionAttention.forward",
        pattern="""
            QK, v = qkv[:, :, :2], qkv[:, :, 2]
            STACKED = einops.rearrange(QK, "b s two head head_dim -> (two b) s head head_dim", two=2)
            STACKED = STACKED.contiguous()
            ROTATED = self.apply_rotary_emb(STACKED, rotary_pos_emb_cos, rotary_pos_emb_sin)
            ROTATED = ROTATED.view(
                2, batch_size, seq_len, self.num_attention_heads_per_partition, self.hidden_size_per_attention_head
            )
            q, k = ROTATED.unbind(dim=0)
        """,
        guard="_rotated := rotate(self.apply_rotary_emb, qkv, rotary_pos_emb_cos, rotary_pos_emb_sin, cu_seqlens)",
        fused="q, k, v = _rotated",
        helpers={"rotate": partial(_rotate, why_not)},
    )


def _why_not_rotation(stock: Bypassed, static: Callable[..., Any], rotation: Any) -> Refusal | None:
    if refusal := why_not_bare(rotation, stock):
        return refusal
    if not rotates_halves(rotation, static):
        return Refusal("unsupported", "the rotary layer", "is not NeoX-style, computes in fp32, or has been changed")
    method = getattr(rotation._forward_method, "__func__", None)
    if method not in _rotations:
        return Refusal("replaced", "the rotary layer", "runs a kernel that accel does not know")
    return _rotations[method].why_not_stock(rotation)


def _rotate(
    why_not: Callable[[Any], Refusal | None], rotation: Any, qkv: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor, Tensor] | None:
    """None without a kernel, since stock has one. `qkv` is [batch, tokens, 3, heads, width]."""
    if not is_fused(cu_seqlens) or note_refusal("vllm_vision", why_not(rotation)):
        return None
    if cos.dtype != qkv.dtype or cos.shape != (qkv.shape[1], qkv.shape[-1] // 2):
        return None
    memo = memo_of(cu_seqlens, cos, qkv)
    if "full width" not in memo:
        memo["full width"] = full_width(cos, qkv), full_width(sin, qkv)
    cos, sin = memo["full width"]
    q, k, v = qkv.unbind(2)
    if has_kernel("rotary_qk", (q, k, cos, sin, True)):
        q, k = rotary_qk(q, k, cos, sin, True)  # in fp32, as vLLM's CUDA kernel
    elif has_kernel("rotary_mul", (q, cos, sin)):
        q, k = rotary_mul(q, cos, sin), rotary_mul(k, cos, sin)  # in their own dtype, as vllm-ascend
    else:
        return None
    return q.contiguous(), k.contiguous(), v  # as they are already, in a batch of one


def _fuse_block(module: ModuleType) -> None:
    """The first sum with the norm after it, and GELU with the matmul before it. The second sum is the result."""
    splice(
        module,
        "Qwen3_VisionBlock.forward",
        pattern=f"X = X + self.attn(self.norm1(X), {_OPTIONS})\nX = X + self.mlp(self.norm2(X))",
        guard="is_fused(cu_seqlens)",
        fused=f"X = run_block(self, X, {_OPTIONS})",
        helpers={"is_fused": is_fused, "run_block": partial(_run_block, Bypassed(nn.LayerNorm), _MlpGuard(module))},
    )


def _run_block(stock_norm: Bypassed, guard: "_MlpGuard", block: Any, x: Tensor, **options: Any) -> Any:
    # The attention's output gets no name, so that it is freed before the MLP runs.
    normed, total = _add_and_norm(stock_norm, block.norm2, block.attn(block.norm1(x), **options), x)
    mlp = block.mlp
    if not is_offered("linear_gelu", x.device) or note_refusal("vllm_vision", guard.why_not(mlp)):
        return total + mlp(normed)
    return total + mlp.linear_fc2(linear_gelu(normed, mlp.linear_fc1.weight.data, mlp.linear_fc1.bias.data))


def _add_and_norm(stock: Bypassed, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if note_refusal("vllm_vision", why_not_readable(norm, stock) or _why_not_alike(norm, x, residual)):
        total = residual + x
        return norm(total), total
    return add_layer_norm(x, residual, norm.weight.data, norm.bias.data, norm.eps)


def _why_not_alike(norm: Any, x: Tensor, residual: Tensor) -> Refusal | None:
    """A hook on the attention can return anything."""
    if norm.bias is None or norm.weight.shape != x.shape[-1:] or x.shape != residual.shape:
        return Refusal(
            "unsupported",
            "the second norm",
            "of a vision block has no bias, or does not match the shape of the block's input",
        )
    is_alike = x.dtype == residual.dtype == norm.weight.dtype == norm.bias.dtype
    return None if is_alike else Refusal("dtype", "the second norm and its inputs", "differ in dtype")


class _MlpGuard:
    """An MLP must start with an unquantised matmul and GELU, and nothing else."""

    def __init__(self, module: ModuleType) -> None:
        linear = sys.modules[f"{LAYERS}.linear"]
        recognise(module, "Qwen3_VisionMLP.forward", FINGERPRINTS["vllm Qwen3_VisionMLP.forward"])
        recognise(linear, "ColumnParallelLinear.forward", FINGERPRINTS["vllm ColumnParallelLinear.forward"])
        recognise(linear, "UnquantizedLinearMethod.apply", FINGERPRINTS["vllm UnquantizedLinearMethod.apply"])
        self.mlp, self.gelu = Bypassed(module.Qwen3_VisionMLP), Bypassed(nn.GELU)
        self.linear = Bypassed(linear.ColumnParallelLinear)
        self.unquantised = linear.UnquantizedLinearMethod
        self.matmul = SkippedCode("vllm", (self.unquantised, "apply"))

    def why_not(self, mlp: Any) -> Refusal | None:
        refusal = why_not_bare(mlp, self.mlp)
        if refusal := refusal or why_not_bare(mlp.linear_fc1, self.linear) or why_not_bare(mlp.act_fn, self.gelu):
            return refusal
        fc1, method = mlp.linear_fc1, mlp.linear_fc1.quant_method
        if mlp.act_fn.approximate != "tanh":
            return Refusal("unsupported", "the MLP's GELU", "is not the tanh approximation")
        if type(method) is not self.unquantised:
            return Refusal("quantised", "the MLP", f"of the vision encoder is quantised with {type(method).__name__}")
        if "apply" in vars(method):
            return Refusal("replaced", "the MLP's matmul", "has been replaced")
        if fc1.weight.dim() != 2:
            return Refusal("no gain", "the MLP's weight", "is packed for vLLM's own CPU kernel")
        if fc1.bias is None or fc1.skip_bias_add or fc1.gather_output or fc1.return_bias:
            return Refusal(
                "unsupported",
                "the MLP's first layer",
                "has no bias, or has skip_bias_add, gather_output or return_bias set",
            )
        return self.matmul.why_not_stock(method)


_QWEN3_VL, _OMNI = f"{MODELS}.qwen3_vl", f"{MODELS}.qwen3_omni_moe_thinker"
PATCHES = [
    vllm_patch("vllm_vision", _QWEN3_VL, _open_memo),
    vllm_patch("vllm_vision", _QWEN3_VL, _fuse_block, "add_layer_norm", "linear_gelu"),
    vllm_patch("vllm_vision", _OMNI, _open_omni_memo),
    vllm_patch("vllm_vision", _OMNI, _fuse_block, "add_layer_norm", "linear_gelu"),
    vllm_patch("vllm_vision", f"{MODELS}.qwen2_5_vl", _fuse_rotary, "rotary_qk", "rotary_mul"),
]
