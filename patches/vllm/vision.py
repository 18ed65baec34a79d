"""The vision tower, which vLLM runs eagerly. Each patch can go once vLLM compiles the tower by default.

The tower decides once per forward whether it is fused, and says so by hanging a memo on its `cu_seqlens`, which
every block and its attention are given. Other models share some of these layers, and never have one.
"""

import sys
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from accel._dispatch._context import is_capturing
from accel._dispatch._route import has_kernel
from accel._dispatch._select import is_offered
from accel._splicing._bare import Bypassed, has_bare_weights, is_bare
from accel._splicing._skipped import Skipped, stepped_aside
from accel._splicing._source import recognise
from accel._splicing._splice import Splice, rewrite, splice
from accel.ops._linear_gelu import linear_gelu
from accel.ops._norm import add_layer_norm
from accel.ops._rotary import rotary_mul, rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm import engine, layers
from accel.patches.vllm.cos_sin import has_memo, memo_of, with_memo

_LAYERS = "vllm.model_executor.layers"
_ATTENDED = """self.attn(
    self.norm1(X), cu_seqlens=cu_seqlens, rotary_pos_emb_cos=rotary_pos_emb_cos,
    rotary_pos_emb_sin=rotary_pos_emb_sin, max_seqlen=max_seqlen, sequence_lengths=sequence_lengths,
)"""

_rotations: dict[FunctionType, Skipped] = {}  # the known methods among which `ApplyRotaryEmb` chooses


def open_memo(module: ModuleType) -> Splice:
    """The encoder's graphs bring their own metadata, to their warm-up too, which has to run what will be captured."""
    return rewrite(
        module,
        "Qwen3_VisionTransformer.forward",
        pattern="if encoder_metadata is None: ...",
        template="""
            _for_a_graph = encoder_metadata is not None
            ...
            _cu_seqlens = mark_if_fused(self, encoder_metadata["cu_seqlens"], _for_a_graph)
            encoder_metadata = {**encoder_metadata, "cu_seqlens": _cu_seqlens}
        """,
        helpers={"mark_if_fused": _mark_if_fused},
    )


def open_omni_memo(module: ModuleType) -> Splice:
    return rewrite(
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
        reason = "left to the compiler"
    elif for_a_graph or is_capturing(tower.device):
        reason = "left to the encoder's graphs"
    elif engine.is_batch_invariant():
        reason = "VLLM_BATCH_INVARIANT is set"
    else:
        return with_memo(cu_seqlens)
    stepped_aside("vllm_vision", reason)
    return cu_seqlens


def is_fused(cu_seqlens: Tensor | None) -> bool:
    return not is_dynamo_compiling() and has_memo(cu_seqlens)


def know_rotation(module: ModuleType, path: str, known: Collection[str]) -> Callable[[], None]:
    """Lets the tower go around a method of `ApplyRotaryEmb` or of a subclass, until the result is called."""
    method, (kind, name) = recognise(module, path, known), path.split(".")
    _rotations[method] = Skipped(module.__name__.partition(".")[0], (getattr(module, kind), name))

    def forget() -> None:
        _rotations.pop(method, None)

    return forget


def fuse_rotary(module: ModuleType) -> Splice:
    """Stock copies q and k out of qkv to rotate them, and vllm-ascend widens cos and sin again in every block."""
    common = sys.modules[f"{_LAYERS}.rotary_embedding.common"]
    know_rotation(common, "ApplyRotaryEmb.forward_native", FINGERPRINTS["vllm ApplyRotaryEmb.forward_native"])
    know_rotation(common, "ApplyRotaryEmb.forward_cpu", FINGERPRINTS["vllm ApplyRotaryEmb.forward_cpu"])
    know_rotation(common, "ApplyRotaryEmb.forward_cuda", FINGERPRINTS["vllm ApplyRotaryEmb.forward_cuda"])
    is_plain = partial(_is_plain_rotation, Bypassed(common.ApplyRotaryEmb), layers.stock_rotation(common))
    return splice(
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
        guard="is_fused(cu_seqlens) and is_plain_rotation(self.apply_rotary_emb)"
        " and (_rotated := rotate(qkv, rotary_pos_emb_cos, rotary_pos_emb_sin, cu_seqlens))",
        fused="q, k, v = _rotated",
        helpers={"is_fused": is_fused, "is_plain_rotation": is_plain, "rotate": _rotate},
    )


def _is_plain_rotation(stock: Bypassed, static: Callable[..., Any], rotation: Any) -> bool:
    if not (is_bare(rotation, stock) and layers.rotates_halves(rotation, static)):
        return stepped_aside("vllm_vision", "the rotary layer is hooked or wrapped, or of another kind")
    method = getattr(rotation._forward_method, "__func__", None)
    if method not in _rotations:
        return stepped_aside("vllm_vision", "the rotary layer runs a kernel that accel does not know")
    return not _rotations[method].steps_aside("vllm_vision", rotation)


def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """None without a kernel, since stock has one. `qkv` is [batch, tokens, 3, heads, width]."""
    if cos.dtype != qkv.dtype or cos.shape != (qkv.shape[1], qkv.shape[-1] // 2):
        return None
    memo = memo_of(cu_seqlens, cos, qkv)
    if "full width" not in memo:
        memo["full width"] = layers.full_width(cos, qkv), layers.full_width(sin, qkv)
    cos, sin = memo["full width"]
    q, k, v = qkv.unbind(2)
    if has_kernel("rotary_qk", (q, k, cos, sin, True)):
        q, k = rotary_qk(q, k, cos, sin, True)  # in fp32, as vLLM's CUDA kernel
    elif has_kernel("rotary_mul", (q, cos, sin)):
        q, k = rotary_mul(q, cos, sin), rotary_mul(k, cos, sin)  # in their own dtype, as vllm-ascend
    else:
        return None
    return q.contiguous(), k.contiguous(), v  # as they are already, in a batch of one


def fuse_block(module: ModuleType) -> Splice:
    """The first sum with the norm after it, and GELU with the matmul before it. The second sum is the result."""
    return splice(
        module,
        "Qwen3_VisionBlock.forward",
        pattern=f"X = X + {_ATTENDED}\nX = X + self.mlp(self.norm2(X))",
        guard="is_fused(cu_seqlens)",
        # Two functions, so that the attention's output is freed before the MLP runs.
        fused=f"X = add_mlp(self.mlp, *add_and_norm(self.norm2, {_ATTENDED}, X))",
        helpers={
            "is_fused": is_fused,
            "add_and_norm": partial(_add_and_norm, Bypassed(nn.LayerNorm)),
            "add_mlp": partial(_add_mlp, _PlainMlp(module)),
        },
    )


def _add_and_norm(stock: Bypassed, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    is_plain = has_bare_weights(norm, stock) and norm.bias is not None and norm.weight.shape == x.shape[-1:]
    # A hook on the attention can return anything.
    if is_plain and x.shape == residual.shape and x.dtype == residual.dtype == norm.weight.dtype == norm.bias.dtype:
        return add_layer_norm(x, residual, norm.weight.data, norm.bias.data, norm.eps)
    stepped_aside("vllm_vision", "the second norm is hooked or wrapped, or of another kind")
    total = residual + x
    return norm(total), total


class _PlainMlp:
    """Tells whether an MLP starts with an unquantised matmul and GELU, and nothing else."""

    def __init__(self, module: ModuleType) -> None:
        linear = sys.modules[f"{_LAYERS}.linear"]
        recognise(module, "Qwen3_VisionMLP.forward", FINGERPRINTS["vllm Qwen3_VisionMLP.forward"])
        recognise(linear, "ColumnParallelLinear.forward", FINGERPRINTS["vllm ColumnParallelLinear.forward"])
        recognise(linear, "UnquantizedLinearMethod.apply", FINGERPRINTS["vllm UnquantizedLinearMethod.apply"])
        self.mlp, self.gelu = Bypassed(module.Qwen3_VisionMLP), Bypassed(nn.GELU)
        self.linear = Bypassed(linear.ColumnParallelLinear)
        self.unquantised = linear.UnquantizedLinearMethod
        self.matmul = Skipped("vllm", (self.unquantised, "apply"))

    def __call__(self, mlp: Any) -> bool:
        if not (is_bare(mlp, self.mlp) and is_bare(mlp.linear_fc1, self.linear) and is_bare(mlp.act_fn, self.gelu)):
            return False
        fc1, method = mlp.linear_fc1, mlp.linear_fc1.quant_method
        return (
            mlp.act_fn.approximate == "tanh"
            and type(method) is self.unquantised
            and "apply" not in vars(method)
            and not self.matmul.steps_aside("vllm_vision", method)
            and fc1.weight.dim() == 2  # on a CPU, vLLM may keep only a packed copy
            and fc1.bias is not None
            and not (fc1.skip_bias_add or fc1.gather_output or fc1.return_bias)
        )


def _add_mlp(is_plain: _PlainMlp, mlp: Any, normed: Tensor, residual: Tensor) -> Tensor:
    if is_offered("linear_gelu", normed.device) and (
        is_plain(mlp) or stepped_aside("vllm_vision", "the MLP is hooked, quantised or adapted, or has no tanh GELU")
    ):
        update = mlp.linear_fc2(linear_gelu(normed, mlp.linear_fc1.weight.data, mlp.linear_fc1.bias.data))
    else:
        update = mlp(normed)
    total: Tensor = residual + update
    return total
