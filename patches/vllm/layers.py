"""vLLM's plain PyTorch, sent to the ops. Each patch can go once vLLM has a kernel there on every device.

They sit in `forward_native`, so a call that a vendor's kernel serves never reaches them.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel import ops
from accel._internal import assign, locate, require_known
from accel.ops._norm import add_rms_norm
from accel.ops._rotary import rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm.cos_sin import MROPE, memo_of
from accel.patches.vllm.engine import LAYERS, forces_vllm, is_ours, leading_to_ops, vllm_patch
from accel.plugin import recognise, splice


def _splice_native(module: ModuleType, layer: str, **how: Any) -> None:
    path = f"{layer}.forward_native"
    splice(module, path, **how)
    assign(leading_to_ops, locate(module, path), True)


def stock_norm(module: ModuleType) -> Any:
    """The class, if it and all that it calls is known."""
    ir_ops = module.ir.ops
    require_known(ir_ops.rms_norm.impls["native"].impl_fn, FINGERPRINTS["vllm rms_norm"])
    require_known(ir_ops.fused_add_rms_norm.impls["native"].impl_fn, FINGERPRINTS["vllm fused_add_rms_norm"])
    recognise(module, "RMSNorm.forward_native", FINGERPRINTS["vllm RMSNorm.forward_native"])
    return module.RMSNorm


def _fuse_norm(module: ModuleType) -> None:
    stock_norm(module)
    _splice_native(
        module,
        "RMSNorm",
        fingerprint=FINGERPRINTS["vllm RMSNorm.forward_native"],
        guard="norm_fits(self, x, residual, ir.ops)",
        fused="return norm(x, residual, self.weight.data, self.variance_epsilon)",
        helpers={"norm_fits": _norm_fits, "norm": _norm},
    )


def _norm_fits(layer: Any, x: Tensor, residual: Tensor | None, ir_ops: Any) -> bool:
    if not (is_ours(x) and layer.has_weight and layer.variance_size_override is None):
        return False
    providers = (ir_ops.rms_norm if residual is None else ir_ops.fused_add_rms_norm).get_priority()
    return (not providers or providers[0] == "native" or forces_vllm()) and x.dtype == layer.weight.dtype


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return ops.rms_norm(x, weight, eps)
    y, total = add_rms_norm(x, residual, weight, eps, False)
    return y.to(x.dtype), total.to(x.dtype)


def _fuse_activation(module: ModuleType) -> None:
    _splice_native(
        module,
        "SiluAndMul",
        fingerprint=FINGERPRINTS["vllm SiluAndMul.forward_native"],
        guard="is_ours(x)",
        fused="return swiglu(*x.chunk(2, -1))",
        helpers={"is_ours": is_ours, "swiglu": ops.swiglu},
    )


def stock_rotation(common: ModuleType) -> Callable[..., Any]:
    recognise(common, "ApplyRotaryEmb.forward_native", FINGERPRINTS["vllm ApplyRotaryEmb.forward_native"])
    return recognise(common, "ApplyRotaryEmb.forward_static", FINGERPRINTS["vllm ApplyRotaryEmb.forward_static"])


def rotates_halves(rotation: Any, stock: Callable[..., Any]) -> bool:
    return rotation.is_neox_style and not rotation.enable_fp32_compute and rotation.forward_static is stock


def full_width(half: Tensor, x: Tensor) -> Tensor:
    return torch.cat([half, half], -1).to(x.dtype).unsqueeze(-2)


def _fuse_vision_rotary(module: ModuleType) -> None:
    _splice_native(
        module,
        "ApplyRotaryEmb",
        fingerprint=FINGERPRINTS["vllm ApplyRotaryEmb.forward_native"],
        guard="can_rotate(self, x)",
        fused="return rotate_one(x, cos, sin)",
        helpers={"can_rotate": partial(_can_rotate, stock_rotation(module)), "rotate_one": _rotate_one},
    )


def _can_rotate(stock: Callable[..., Any], rotation: Any, x: Tensor) -> bool:
    return is_ours(x) and rotates_halves(rotation, stock)


def _rotate_one(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return ops.rotary_mul(x, full_width(cos, x), full_width(sin, x))


def _can_rotate_whole_heads(stock: Callable[..., Any], rotary: Any, q: Tensor) -> bool:
    return rotary.rotary_dim == rotary.head_size and _can_rotate(stock, rotary.apply_rotary_emb, q)


def _fuse_text_rotary(module: ModuleType) -> None:
    """All that follows the table: q and k in one launch."""
    stock = stock_rotation(sys.modules[f"{module.__package__}.common"])
    _splice_native(
        module,
        "MRotaryEmbedding",
        fingerprint=FINGERPRINTS["vllm MRotaryEmbedding.forward_native"],
        pattern="query_shape = query.shape",
        guard="can_rotate(self, query)",
        fused="return rotate(self, positions, query, key, cos, sin)",
        helpers={"can_rotate": partial(_can_rotate_whole_heads, stock), "rotate": _rotate},
    )


def _rotate(rotary: Any, positions: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    memo = memo_of(positions, rotary, q)
    if "full width" not in memo:
        memo["full width"] = full_width(cos, q), full_width(sin, q)
    cos, sin = memo["full width"]
    by_head = positions.shape[-1], -1, rotary.head_size
    q_out, k_out = rotary_qk(q.view(by_head), k.view(by_head), cos, sin, False)
    return q_out.reshape(q.shape), k_out.reshape(k.shape)


PATCHES = [
    vllm_patch("vllm_norm", f"{LAYERS}.layernorm", _fuse_norm, "rms_norm", "add_rms_norm"),
    vllm_patch("vllm_mlp", f"{LAYERS}.activation", _fuse_activation, "swiglu"),
    vllm_patch("vllm_rotary", f"{LAYERS}.rotary_embedding.common", _fuse_vision_rotary, "rotary_mul", label="rotary"),
    vllm_patch("vllm_rotary", MROPE, _fuse_text_rotary, "rotary_qk"),
]
