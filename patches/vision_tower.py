"""The vision tower. Each patch can go once transformers itself runs one kernel there on every device."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from accel._dispatching._choice import is_offered
from accel._dispatching._context import can_read
from accel._dispatching._op import FLOATS, is_autocasting
from accel._products import product
from accel._splicing._bare import Function, has_bare_weights
from accel._splicing._source import locate
from accel._splicing._splice import Splice, splice
from accel.ops._add_norm import add_layer_norm, add_rms_norm
from accel.ops._attention import varlen_attention
from accel.ops._rotary import rotary_qk
from accel.patches.callees import is_stock_sdpa, stock_rotate_half, torch_forward
from accel.patches.families import Family
from accel.patches.norms import stock_norm
from accel.patches.text_layer import sum_fits


def embed_by_matmul(embedding: str, module: ModuleType) -> Splice:
    """The convolution's window is its whole input, and libraries have no fast kernel for that."""
    return splice(
        module,
        f"{embedding}.forward",
        pattern="X = self.proj(X.to(dtype=DTYPE)).view(-1, self.embed_dim)",
        guard="is_one_window(self.proj, stock_convolution, X)",
        fused="X = product(X.to(dtype=DTYPE).flatten(1), self.proj.weight.flatten(1), self.proj.bias)",
        otherwise="the convolution is hooked or wrapped, or has several windows",
        helpers={"is_one_window": _is_one_window, "stock_convolution": torch_forward(nn.Conv3d), "product": product},
    )


def _is_one_window(conv: Any, stock: Function, x: Tensor) -> bool:
    if not (type(conv) is nn.Conv3d and has_bare_weights(conv, (stock,))):
        return False
    return conv.weight.shape[1:] == x.shape[1:] and conv.padding == (0, 0, 0) and conv.dilation == (1, 1, 1)


def fuse_rotary(family: Family, module: ModuleType) -> Splice:
    """Stock copies q and k to fp32 and back, around ten operators."""
    return splice(
        module,
        "apply_rotary_pos_emb_vision",
        fingerprint="d583e2414ef5",
        guard="rotate_half is stock_rotate_half and q.dtype in floats",
        fused="return rotary_qk(q, k, cos.unsqueeze(-2), sin.unsqueeze(-2), True)",
        otherwise="rotate_half has been replaced, or the input is not fp32, bf16 or fp16",
        helpers={"stock_rotate_half": stock_rotate_half(module), "floats": FLOATS, "rotary_qk": rotary_qk},
    )


def split_in_place(attention: str, module: ModuleType) -> Splice:
    """The same views. Stock's backward stacks their gradients in another order, and must then copy them."""
    return splice(
        module,
        f"{attention}.forward",
        pattern="Q, K, V = self.qkv(X).reshape(LENGTH, 3, self.num_heads, -1).permute(1, 0, 2, 3).unbind(0)",
        guard="X.requires_grad",
        fused="Q, K, V = self.qkv(X).reshape(LENGTH, 3, self.num_heads, -1).unbind(1)",
        helpers={},
    )


def fuse_residual(block: str, module: ModuleType) -> Splice:
    return _fuse_first_sum(
        block,
        module,
        guard="is_plain_layer_norm(self.norm2, stock_layer_norm, X)",
        otherwise="the norm is hooked or wrapped, or autocast may widen it",
        helpers={
            "is_plain_layer_norm": _is_plain_layer_norm,
            "stock_layer_norm": torch_forward(nn.LayerNorm),
            "add_and_norm": _add_and_layer_norm,
        },
    )


def fuse_residual_with_rms_norm(family: Family, module: ModuleType) -> Splice:
    return _fuse_first_sum(
        family.name("vision_block", module),
        module,
        guard="sum_fits(self.norm2, stock_norm, X, X)",
        otherwise="the norm is hooked or wrapped, or its input is not fp32, bf16 or fp16",
        helpers={"sum_fits": sum_fits, "stock_norm": stock_norm(family, module), "add_and_norm": _add_and_rms_norm},
    )


def _fuse_first_sum(block: str, module: ModuleType, **details: Any) -> Splice:
    """The first sum of a block, with the norm after it. The second is the block's result."""
    path = f"{block}.forward"
    older = "rotary_pos_emb=rotary_pos_emb, " * ("rotary_pos_emb" in locate(module, path).__code__.co_varnames)
    call = f"self.attn(self.norm1(X), cu_seqlens=cu_seqlens, {older}position_embeddings=position_embeddings, **kwargs)"
    fused = f"_normed, X = add_and_norm(self.norm2, {call}, X); X = X + self.mlp(_normed)"
    return splice(module, path, pattern=f"X = X + {call}; X = X + self.mlp(self.norm2(X))", fused=fused, **details)


def _is_plain_layer_norm(norm: Any, stock: Function, x: Tensor) -> bool:
    if is_autocasting(x) or not has_bare_weights(norm, (stock,)) or norm.bias is None:
        return False
    return bool(norm.weight.shape == x.shape[-1:] and norm.weight.dtype == norm.bias.dtype == x.dtype)


def _add_and_layer_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if x.dtype == residual.dtype and x.shape == residual.shape:
        return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    total = residual + x  # a hook on the attention can return anything
    return norm(total), total


def _add_and_rms_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if x.dtype in FLOATS and x.shape == residual.shape:
        return add_rms_norm(x, residual, norm.weight, norm.variance_epsilon, True)
    total = residual + x
    return norm(total), total


def attend_once(attention: str, module: ModuleType) -> Splice:
    """Stock attends to each picture in turn and joins the results. Any implementation but SDPA is left to do so."""
    return splice(
        module,
        f"{attention}.forward",
        pattern="""
            PIECES = [torch.split(TENSOR, lengths.tolist(), dim=2) for TENSOR in (QUERY, KEY, VALUE)]
            RESULTS = [
                attention_interface(
                    self, Q, K, V, attention_mask=None, scaling=self.scaling,
                    dropout=0.0 if not self.training else self.attention_dropout, is_causal=False, **kwargs,
                )[0]
                for Q, K, V in zip(*PIECES)
            ]
            OUT = torch.cat(RESULTS, dim=1)
        """,
        guard="can_attend_once(self, attention_interface, kwargs, QUERY, cu_seqlens)",
        fused="OUT = attend_to_each(QUERY, KEY, VALUE, cu_seqlens, lengths, self.scaling)",
        helpers={"can_attend_once": _can_attend_once, "attend_to_each": _attend_to_each},
    )


def _can_attend_once(layer: Any, interface: Any, options: Mapping[str, Any], q: Tensor, offsets: Tensor) -> bool:
    if not (can_read(offsets) and is_offered("varlen_attention", q.device)):
        return False
    return is_stock_sdpa(interface, options) and not (layer.training and layer.attention_dropout)


def _attend_to_each(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Tensor, scale: float) -> Tensor:
    q, k, v = (t.squeeze(0).transpose(0, 1) for t in (q, k, v))
    return varlen_attention(q, k, v, offsets.to(q.device), lengths.tolist(), scale, False).unsqueeze(0)
