"""The vision tower. Each patch can go once transformers itself runs one kernel there on every device."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel._internal import (
    FLOATS,
    can_read,
    contains,
    definition,
    gathered,
    is_autocasting,
    locate,
    runs_a_replacement,
    safe_to_save,
    statements,
    why_not_float,
    why_not_readable,
)
from accel.ops._linear.matmul import project
from accel.ops._norm import add_layer_norm, add_rms_norm
from accel.ops._rotary import rotary_qk
from accel.ops._varlen_attention import varlen_attention
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.attention_guards import SdpaGuard, why_dropout
from accel.patches.transformers.layers.norms import stock_norm, why_not_its_dtype, why_not_norm
from accel.patches.transformers.layers.rotary import recognise_rotate_half
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Bypassed, Refusal, Unavailable, is_bare, is_offered, splice

_MLPS = {  # by the name of the first projection
    "linear_fc1": "return self.linear_fc2(self.act_fn(self.linear_fc1(X)))",
    "fc1": "return self.fc2(self.act(self.fc1(X)))",
}


def _embed_by_matmul(model: Modeling) -> None:
    """The convolution's window is its whole input, and libraries have no fast kernel for that."""
    splice(
        model.module,
        model.forward("patch_embed"),
        pattern="X = self.proj(X.to(dtype=DTYPE)).view(-1, self.embed_dim)",
        guard="_conv := gathered(self.proj)",
        refuses="why_not_one_window(_conv, stock_convolution, X)",
        fused="X = embed(_conv, X.to(dtype=DTYPE))",
        helpers={
            "gathered": gathered,
            "why_not_one_window": _why_not_one_window,
            "stock_convolution": Bypassed(nn.Conv3d),
            "embed": _embed,
        },
    )


def _why_not_one_window(conv: Any, stock: Bypassed, x: Tensor) -> Refusal | None:
    if type(conv) is not nn.Conv3d:
        return Refusal("unsupported", "the patch embedding", f"is a {type(conv).__name__}, not a plain Conv3d")
    if refusal := why_not_readable(conv, stock):
        return refusal
    is_one_window = conv.weight.shape[1:] == x.shape[1:] and conv.padding == (0, 0, 0) and conv.dilation == (1, 1, 1)
    return (
        None
        if is_one_window
        else Refusal(
            "unsupported", "the patch embedding", "has a convolution whose kernel does not cover exactly one patch"
        )
    )


def _embed(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    return project(patches.flatten(1), conv.weight.flatten(1), conv.bias)


def _fuse_rotary(model: Modeling) -> None:
    """Stock copies q and k to fp32 and back, around ten operators."""
    recognise_rotate_half(model)
    splice(
        model.module,
        "apply_rotary_pos_emb_vision",
        fingerprint=FINGERPRINTS["apply_rotary_pos_emb_vision"],
        refuses="why_not_float('the input', q)",
        fused="return rotate(q, k, cos, sin)",
        helpers={"why_not_float": why_not_float, "rotate": rotate},
    )


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if cos.dtype != torch.float32 or sin.dtype != torch.float32:  # of which stock saves fp32 copies
        cos, sin = safe_to_save(cos), safe_to_save(sin)
    return rotary_qk(q, k, cos.unsqueeze(-2), sin.unsqueeze(-2), True)


def _split_in_place(model: Modeling) -> None:
    """The same views. Stock's backward stacks their gradients in another order, and must then copy them."""
    splice(
        model.module,
        model.forward("vision_attention"),
        pattern="Q, K, V = self.qkv(X).reshape(LENGTH, 3, self.num_heads, -1).permute(1, 0, 2, 3).unbind(0)",
        guard="X.requires_grad",
        fused="Q, K, V = split_qkv(self.qkv(X), LENGTH, self.num_heads)",
        helpers={"split_qkv": _split_qkv},
    )


def _split_qkv(qkv: Tensor, tokens: int, heads: int) -> tuple[Tensor, ...]:
    return qkv.reshape(tokens, 3, heads, -1).unbind(1)


def _fuse_sum_and_layer_norm(model: Modeling) -> None:
    stock = Bypassed(nn.LayerNorm)
    add_and_norm = partial(_add_and_layer_norm, stock, _linear_guard(model))
    _fuse_first_sum(model, partial(_why_not_layer_norm, stock), add_and_norm)


def _fuse_sum_and_rms_norm(model: Modeling) -> None:
    stock = stock_norm(model)
    _fuse_first_sum(model, partial(_why_not_rms_norm, stock), partial(_add_and_rms_norm, stock))


def _fuse_first_sum(model: Modeling, why_not: Callable[[Any, Tensor], Refusal | None], add_and_norm: Any) -> None:
    """The first sum of a block, with the norm after it. The second is the block's result."""
    path = model.forward("vision_block")
    tables = "position_embeddings=position_embeddings"
    if "rotary_pos_emb" in model.variables(path):  # in older releases
        tables = f"rotary_pos_emb=rotary_pos_emb, {tables}"
    options = f"cu_seqlens=cu_seqlens, {tables}, **kwargs"
    splice(
        model.module,
        path,
        pattern=f"""
            X = X + self.attn(self.norm1(X), {options})
            X = X + self.mlp(self.norm2(X))
        """,
        guard="_norm := gathered(self.norm2)",
        refuses="why_not_norm(_norm, X)",
        fused=f"X = run_block(add_and_norm, self, _norm, X, {options})",
        helpers={"gathered": gathered, "why_not_norm": why_not, "add_and_norm": add_and_norm, "run_block": _run_block},
    )


def _run_block(add_and_norm: Any, block: Any, norm: Any, x: Tensor, /, **options: Any) -> Any:
    # The attention's output gets no name, so that it is freed before the MLP runs.
    normed, total = add_and_norm(block, norm, block.attn(block.norm1(x), **options), x)
    return total + block.mlp(normed)


def _why_not_rms_norm(stock: Bypassed, norm: Any, x: Tensor) -> Refusal | None:
    return why_not_float("the input", x) or why_not_norm(stock, norm, x.shape[-1])


def _why_not_layer_norm(stock: Bypassed, norm: Any, x: Tensor) -> Refusal | None:
    if refusal := _why_not_rms_norm(stock, norm, x):
        return refusal
    if norm.bias is None:
        return Refusal("unsupported", "a layer norm", "has no bias")
    is_alike = norm.weight.dtype == norm.bias.dtype
    return None if is_alike else Refusal("dtype", "a layer norm's weight and bias", "differ in dtype")


def _add_and_layer_norm(
    stock: Bypassed, starts_with_linear: Callable[[Any], bool], block: Any, norm: Any, x: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, residual.dtype)
    weight, bias = norm.weight, norm.bias
    autocasting = is_autocasting(x)
    # A hook on the attention can return anything.
    is_unlike = weight.dtype != dtype and (not autocasting or runs_a_replacement(norm, stock))
    if x.shape != residual.shape or dtype not in FLOATS or is_unlike:
        total = residual + x
        return norm(total), total
    if autocasting and _autocast_widens_layer_norm(x.device) and not runs_a_replacement(norm, stock):
        # Stock's result is then fp32, which the MLP's first projection rounds again. Rounding at once is the same.
        narrow = weight.dtype == dtype == torch.get_autocast_dtype(x.device.type) and starts_with_linear(block.mlp)
        if not narrow:
            weight, bias, dtype = weight.float(), bias.float(), torch.float32
    # A kernel may save the addends, where stock saves their sum.
    normed, total = add_layer_norm(safe_to_save(x), safe_to_save(residual), weight, bias, norm.eps)
    return normed.to(dtype), total


def _autocast_widens_layer_norm(device: torch.device) -> bool:
    key = f"Autocast{torch._C._dispatch_key_for_device(device.type)}"
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::layer_norm", key)


_autocast_widens_layer_norm._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _linear_guard(model: Modeling) -> Callable[[Any], bool]:
    """Tells whether an MLP's input goes to a bare linear layer, and nowhere else."""
    with contextlib.suppress(Unavailable):
        for first, body in _MLPS.items():
            module, path = model.module, model.forward("vision_mlp")
            if contains(module, path, body) and len(statements(definition(locate(module, path)))) == 1:
                return partial(_starts_with_linear, Bypassed(model.kind("vision_mlp")), first)
    return lambda _: False


def _starts_with_linear(stock: Bypassed, first: str, mlp: Any) -> bool:
    return is_bare(mlp, stock) and why_not_readable(getattr(mlp, first)) is None


def _add_and_rms_norm(stock: Bypassed, block: Any, norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, residual.dtype)
    if x.dtype in FLOATS and x.shape == residual.shape and not why_not_its_dtype(stock, norm, dtype):
        return add_rms_norm(x, residual, norm.weight, norm.variance_epsilon, True)
    total = residual + x
    return norm(total), total


def _attend_once(model: Modeling) -> None:
    """Stock attends to each image in turn and joins the results. Any implementation but SDPA is left to do so."""
    splice(
        model.module,
        model.forward("vision_attention"),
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
        guard="can_attend_once(attention_interface, kwargs, QUERY, cu_seqlens)",
        refuses="why_dropout(self)",
        fused="OUT = attend_to_each(QUERY, KEY, VALUE, cu_seqlens, lengths, self.scaling)",
        helpers={
            "can_attend_once": partial(_can_attend_once, SdpaGuard()),
            "why_dropout": why_dropout,
            "attend_to_each": _attend_to_each,
        },
    )


def _can_attend_once(
    sdpa: SdpaGuard, interface: Any, options: Mapping[str, Any], q: Tensor, cu_seqlens: Tensor
) -> bool:
    if not (can_read(cu_seqlens) and is_offered("varlen_attention", q.device)):
        return False
    return sdpa.is_plain("vision_attention", interface, options)


def _attend_to_each(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, lengths: Tensor, scale: float) -> Tensor:
    q, k, v = (t.squeeze(0).transpose(0, 1) for t in (q, k, v))
    return varlen_attention(q, k, v, cu_seqlens.to(q.device), lengths.tolist(), scale, False).unsqueeze(0)


PATCHES = [
    *per_family("vision_patch_embed", _embed_by_matmul),
    *per_family("vision_rotary", _fuse_rotary, _split_in_place, ops=("rotary_qk",)),
    *per_family("vision_add_norm", _fuse_sum_and_layer_norm, ops=("add_layer_norm",), label="norms"),
    *per_family("vision_add_rms_norm", _fuse_sum_and_rms_norm, ops=("add_rms_norm",)),
    *per_family("vision_attention", _attend_once, ops=("varlen_attention",), label="attention"),
]
