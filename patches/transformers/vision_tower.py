"""The vision tower. Each patch can go once transformers itself runs one kernel there on every device."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from accel._dispatch._context import can_read
from accel._dispatch._select import is_offered
from accel._models._families import Family
from accel._registry._op import FLOATS, is_autocasting
from accel._splicing._bare import Bypassed, has_bare_weights, is_bare, is_bare_linear
from accel._splicing._source import definition, locate, statements
from accel._splicing._splice import Splice, contains, splice
from accel._support._log import Unavailable
from accel.ops._linear.matmul import project
from accel.ops._norm import add_layer_norm, add_rms_norm
from accel.ops._rotary import rotary_qk
from accel.ops._varlen_attention import varlen_attention
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.callees import IsSdpa, recognise_rotate_half, sdpa_guard
from accel.patches.transformers.norms import stock_norm
from accel.patches.transformers.text_layer import sum_fits

_MLPS = {  # by the name of the first projection
    "linear_fc1": "return self.linear_fc2(self.act_fn(self.linear_fc1(X)))",
    "fc1": "return self.fc2(self.act(self.fc1(X)))",
}


def embed_by_matmul(embedding: str, module: ModuleType) -> Splice:
    """The convolution's window is its whole input, and libraries have no fast kernel for that."""
    return splice(
        module,
        f"{embedding}.forward",
        pattern="X = self.proj(X.to(dtype=DTYPE)).view(-1, self.embed_dim)",
        guard="is_one_window(self.proj, stock_convolution, X)",
        fused="X = embed(self.proj, X.to(dtype=DTYPE))",
        otherwise="the convolution is hooked or wrapped, or has several windows",
        helpers={"is_one_window": _is_one_window, "stock_convolution": Bypassed(nn.Conv3d), "embed": _embed},
    )


def _is_one_window(conv: Any, stock: Bypassed, x: Tensor) -> bool:
    if not (type(conv) is nn.Conv3d and has_bare_weights(conv, stock)):
        return False
    return conv.weight.shape[1:] == x.shape[1:] and conv.padding == (0, 0, 0) and conv.dilation == (1, 1, 1)


def _embed(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    return project(patches.flatten(1), conv.weight.flatten(1), conv.bias)


def fuse_rotary(family: Family, module: ModuleType) -> Splice:
    """Stock copies q and k to fp32 and back, around ten operators."""
    recognise_rotate_half(module)
    return splice(
        module,
        "apply_rotary_pos_emb_vision",
        fingerprint=FINGERPRINTS["apply_rotary_pos_emb_vision"],
        guard="q.dtype in floats",
        fused="return rotary_qk(q, k, cos.unsqueeze(-2), sin.unsqueeze(-2), True)",
        otherwise="the input is not fp32, bf16 or fp16",
        helpers={"floats": FLOATS, "rotary_qk": rotary_qk},
    )


def split_in_place(attention: str, module: ModuleType) -> Splice:
    """The same views. Stock's backward stacks their gradients in another order, and must then copy them."""
    return splice(
        module,
        f"{attention}.forward",
        pattern="Q, K, V = self.qkv(X).reshape(LENGTH, 3, self.num_heads, -1).permute(1, 0, 2, 3).unbind(0)",
        guard="X.requires_grad",
        fused="Q, K, V = split_qkv(self.qkv(X), LENGTH, self.num_heads)",
        helpers={"split_qkv": _split_qkv},
    )


def _split_qkv(qkv: Tensor, tokens: int, heads: int) -> tuple[Tensor, ...]:
    return qkv.reshape(tokens, 3, heads, -1).unbind(1)


def fuse_residual(family: Family, module: ModuleType) -> Splice:
    return _fuse_first_sum(
        family.name("vision_block", module),
        module,
        guard="is_plain_layer_norm(self.norm2, stock_layer_norm, X)",
        helpers={
            "is_plain_layer_norm": _is_plain_layer_norm,
            "stock_layer_norm": Bypassed(nn.LayerNorm),
            "add_and_norm": partial(_add_and_layer_norm, _linear_guard(family.name("vision_mlp", module), module)),
        },
    )


def fuse_residual_with_rms_norm(family: Family, module: ModuleType) -> Splice:
    return _fuse_first_sum(
        family.name("vision_block", module),
        module,
        guard="sum_fits(self.norm2, stock_norm, X, X)",
        helpers={"sum_fits": sum_fits, "stock_norm": stock_norm(family, module), "add_and_norm": _add_and_rms_norm},
    )


def _fuse_first_sum(block: str, module: ModuleType, *, guard: str, helpers: Mapping[str, object]) -> Splice:
    """The first sum of a block, with the norm after it. The second is the block's result."""
    path = f"{block}.forward"
    tables = "position_embeddings=position_embeddings"
    if "rotary_pos_emb" in locate(module, path).__code__.co_varnames:  # in older releases
        tables = f"rotary_pos_emb=rotary_pos_emb, {tables}"
    attended = f"self.attn(self.norm1(X), cu_seqlens=cu_seqlens, {tables}, **kwargs)"
    return splice(
        module,
        path,
        pattern=f"""
            X = X + {attended}
            X = X + self.mlp(self.norm2(X))
        """,
        guard=guard,
        # Two functions, so that the attention's output is freed before the MLP runs.
        fused=f"X = add_mlp(self, *add_and_norm(self, {attended}, X))",
        otherwise="the norm is hooked or wrapped, or its input is not fp32, bf16 or fp16",
        helpers={**helpers, "add_mlp": _add_mlp},
    )


def _add_mlp(block: Any, normed: Tensor, residual: Tensor) -> Tensor:
    update: Tensor = block.mlp(normed)
    return residual + update


def _is_plain_layer_norm(norm: Any, stock: Bypassed, x: Tensor) -> bool:
    if not has_bare_weights(norm, stock) or norm.bias is None:
        return False
    return norm.weight.shape == x.shape[-1:] and x.dtype in FLOATS and norm.weight.dtype == norm.bias.dtype


def _add_and_layer_norm(
    starts_with_linear: Callable[[Any], bool], block: Any, x: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor]:
    norm = block.norm2
    dtype = torch.promote_types(x.dtype, residual.dtype)
    weight, bias = norm.weight, norm.bias
    autocasting = is_autocasting(x)
    # A hook on the attention can return anything.
    if x.shape != residual.shape or dtype not in FLOATS or (weight.dtype != dtype and not autocasting):
        total = residual + x
        return norm(total), total
    if autocasting and _autocast_widens_layer_norm(x.device):
        # Stock's result is then fp32, which the MLP's first projection rounds again. Rounding at once is the same.
        narrow = weight.dtype == dtype == torch.get_autocast_dtype(x.device.type) and starts_with_linear(block.mlp)
        if not narrow:
            weight, bias, dtype = weight.float(), bias.float(), torch.float32
    normed, total = add_layer_norm(x, residual, weight, bias, norm.eps)
    return normed.to(dtype), total


def _autocast_widens_layer_norm(device: torch.device) -> bool:
    key = f"Autocast{torch._C._dispatch_key_for_device(device.type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::layer_norm", key)


_autocast_widens_layer_norm._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _linear_guard(mlp: str, module: ModuleType) -> Callable[[Any], bool]:
    """Tells whether an MLP's input goes to a bare linear layer, and nowhere else."""
    with contextlib.suppress(Unavailable):
        for first, body in _MLPS.items():
            path = f"{mlp}.forward"
            if contains(module, path, body) and len(statements(definition(locate(module, path)))) == 1:
                return partial(_starts_with_linear, Bypassed(getattr(module, mlp)), first)
    return lambda _: False


def _starts_with_linear(stock: Bypassed, first: str, mlp: Any) -> bool:
    return is_bare(mlp, stock) and is_bare_linear(getattr(mlp, first))


def _add_and_rms_norm(block: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    norm = block.norm2
    if x.dtype in FLOATS and x.shape == residual.shape:
        return add_rms_norm(x, residual, norm.weight, norm.variance_epsilon, True)
    total = residual + x
    return norm(total), total


def attend_once(attention: str, module: ModuleType) -> Splice:
    """Stock attends to each image in turn and joins the results. Any implementation but SDPA is left to do so."""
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
        helpers={"can_attend_once": partial(_can_attend_once, sdpa_guard()), "attend_to_each": _attend_to_each},
    )


def _can_attend_once(
    is_sdpa: IsSdpa, layer: Any, interface: Any, options: Mapping[str, Any], q: Tensor, cu_seqlens: Tensor
) -> bool:
    if not (can_read(cu_seqlens) and is_offered("varlen_attention", q.device)):
        return False
    return is_sdpa(interface, options) and not (layer.training and layer.attention_dropout)


def _attend_to_each(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Tensor, scale: float) -> Tensor:
    q, k, v = (t.squeeze(0).transpose(0, 1) for t in (q, k, v))
    return varlen_attention(q, k, v, cu_seqlens.to(q.device), lengths.tolist(), scale, False).unsqueeze(0)
