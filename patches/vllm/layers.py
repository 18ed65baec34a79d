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
from accel._splicing._patching import forces_vllm
from accel._splicing._source import recognise, require_known
from accel._splicing._splice import splice
from accel.ops._norm import add_rms_norm
from accel.ops._rotary import rotary_qk
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm import engine
from accel.patches.vllm.cos_sin import memo_of
from accel.patches.vllm.engine import is_ours


def _splice_native(module: ModuleType, layer: str, **how: Any) -> Callable[[], None]:
    function = splice(module, f"{layer}.forward_native", **how).function
    engine.leading_to_ops.add(function)
    return partial(engine.leading_to_ops.discard, function)


def stock_norm(module: ModuleType) -> Any:
    """The class, if it and all that it calls is known."""
    ir_ops = module.ir.ops
    require_known(ir_ops.rms_norm.impls["native"].impl_fn, FINGERPRINTS["vllm rms_norm"])
    require_known(ir_ops.fused_add_rms_norm.impls["native"].impl_fn, FINGERPRINTS["vllm fused_add_rms_norm"])
    recognise(module, "RMSNorm.forward_native", FINGERPRINTS["vllm RMSNorm.forward_native"])
    return module.RMSNorm


def fuse_norm(module: ModuleType) -> Callable[[], None]:
    stock_norm(module)
    return _splice_native(
        module,
        "RMSNorm",
        fingerprint=FINGERPRINTS["vllm RMSNorm.forward_native"],
        guard="norm_fits(self, x, ir.ops.rms_norm if residual is None else ir.ops.fused_add_rms_norm)",
        fused="return norm(x, residual, self.weight.data, self.variance_epsilon)",
        helpers={"norm_fits": _norm_fits, "norm": _norm},
    )


def _norm_fits(layer: Any, x: Tensor, stock: Any) -> bool:
    if not (is_ours(x) and layer.has_weight and layer.variance_size_override is None):
        return False
    providers = stock.get_priority()
    return (not providers or providers[0] == "native" or forces_vllm()) and x.dtype == layer.weight.dtype


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor | tuple[Tensor, Tensor]:
    if residual is None:
        return ops.rms_norm(x, weight, eps)
    y, total = add_rms_norm(x, residual, weight, eps, False)
    return y.to(x.dtype), total.to(x.dtype)


def fuse_activation(module: ModuleType) -> Callable[[], None]:
    return _splice_native(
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


def fuse_vision_rotary(module: ModuleType) -> Callable[[], None]:
    return _splice_native(
        module,
        "ApplyRotaryEmb",
        fingerprint=FINGERPRINTS["vllm ApplyRotaryEmb.forward_native"],
        guard="is_ours(x) and rotates_halves(self, stock_rotation)",
        fused="return rotary_mul(x, full_width(cos, x), full_width(sin, x))",
        helpers={
            "is_ours": is_ours,
            "rotates_halves": rotates_halves,
            "stock_rotation": stock_rotation(module),
            "rotary_mul": ops.rotary_mul,
            "full_width": full_width,
        },
    )


def fuse_text_rotary(module: ModuleType) -> Callable[[], None]:
    """All that follows the table: q and k in one launch."""
    return _splice_native(
        module,
        "MRotaryEmbedding",
        fingerprint=FINGERPRINTS["vllm MRotaryEmbedding.forward_native"],
        pattern="query_shape = query.shape",
        guard="is_ours(query) and self.rotary_dim == self.head_size"
        " and rotates_halves(self.apply_rotary_emb, stock_rotation)",
        fused="return rotate(self, positions, query, key, cos, sin)",
        helpers={
            "is_ours": is_ours,
            "rotates_halves": rotates_halves,
            "stock_rotation": stock_rotation(sys.modules[f"{module.__package__}.common"]),
            "rotate": _rotate,
        },
    )


def _rotate(rotary: Any, positions: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    memo = memo_of(positions, rotary, q)
    if "full width" not in memo:
        memo["full width"] = full_width(cos, q), full_width(sin, q)
    cos, sin = memo["full width"]
    by_head = positions.shape[-1], -1, rotary.head_size
    q_out, k_out = rotary_qk(q.view(by_head), k.view(by_head), cos, sin, False)
    return q_out.reshape(q.shape), k_out.reshape(k.shape)
