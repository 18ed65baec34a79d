"""vllm-ascend's own layers: the text attention, which fuses q/k norm and mRoPE, and those of the vision tower."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel._dispatch._route import has_kernel
from accel._splicing._patching import forces_vllm
from accel._splicing._skipped import stepped_aside
from accel._splicing._source import recognise
from accel._splicing._splice import Splice, rewrite, splice
from accel._support._log import note_fallback
from accel.ops._varlen_attention import varlen_attention
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm import vision
from accel.patches.vllm.cos_sin import memo_of

_ATTENTION = "forward_with_split_qkv_rmsnorm_mrope"
_KERNEL = "triton_split_qkv_rmsnorm_mrope"


def hoist_gather(module: ModuleType) -> Splice:
    """Each layer gathers the kernel's table again. This can go once vllm-ascend has the kernel gather it."""
    return splice(
        module,
        _ATTENTION,
        pattern="ROWS = self.rotary_emb.cos_sin_cache[positions]",
        fused="ROWS = gather_once(positions, self.rotary_emb)",
        helpers={"gather_once": _gather_once},
    )


def _gather_once(positions: Tensor, rotary: Any) -> Tensor:
    memo = memo_of(positions, rotary, rotary.cos_sin_cache)
    if "rows" not in memo:
        memo["rows"] = rotary.cos_sin_cache[positions]
    rows: Tensor = memo["rows"]
    return rows


def reach_rotary(module: ModuleType) -> Splice:
    """When forced, or without Triton to build the kernel, take the branch that calls the norms and the rotary."""
    fused_for = (module.AscendMRotaryEmbedding,) if hasattr(torch.ops.vllm, _KERNEL) else ()
    done = rewrite(
        module,
        _ATTENTION,
        fingerprint=FINGERPRINTS["vllm-ascend attention"],
        pattern="qkv, _ = self.qkv_proj(hidden_states)",
        # The branch is chosen by `isinstance` of this name, and nothing is an instance of ().
        template="""
            AscendMRotaryEmbedding = left_to_the_kernel()
            ...
        """,
        helpers={"left_to_the_kernel": partial(_left_to_the_kernel, fused_for)},
    )
    if fused_for and not forces_vllm():
        note_fallback("q/k norm and mRoPE", "", f"left to vllm_ascend's {_KERNEL}")
    return done


def _left_to_the_kernel(fused_for: tuple[type, ...]) -> tuple[type, ...]:
    return () if forces_vllm() else fused_for


def know_vision_rotation(module: ModuleType) -> Callable[[], None]:
    return vision.know_rotation(module, "AscendApplyRotaryEmb.forward_oot", FINGERPRINTS["vllm-ascend vision rotary"])


def attend_unpadded(module: ModuleType) -> Splice:
    """When forced, `npu_fusion_attention` takes heads of 72 as they are, where stock pads them to 128.

    vllm-ascend left that operator for speed, so its own stays the default until a card shows that this one wins.
    """
    recognise(module, "AscendMMEncoderAttention._run_vit_fia", FINGERPRINTS["vllm-ascend vision operator"])
    return splice(
        module,
        "AscendMMEncoderAttention._forward_eager_fia",
        fingerprint=FINGERPRINTS["vllm-ascend vision attention"],
        guard="is_fused(cu_seqlens) and self.enable_pad and is_forced()"
        " and (_attended := attend(query, key, value, cu_seqlens, self.scale)) is not None",
        fused="return self._restore_batch_layout(_attended, bsz=bsz, q_len=q_len, is_reshaped=is_reshaped)",
        helpers={"is_fused": vision.is_fused, "is_forced": _is_attention_forced, "attend": _attend},
    )


def _is_attention_forced() -> bool:
    return forces_vllm() or stepped_aside("vision attention", "left to vllm_ascend's npu_fused_infer_attention_score")


def _attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float) -> Tensor | None:
    """None without a kernel. The lengths are read once per forward, where stock reads them in every block."""
    memo = memo_of(cu_seqlens, None, q)
    if "bounds" not in memo:
        # Detached, or a memo on the device would hold the tensor that holds it.
        memo["bounds"] = cu_seqlens.to(q.device, non_blocking=True).detach(), cu_seqlens.cpu().diff().tolist()
    on_device, lengths = memo["bounds"]
    args = q, k, v, on_device, lengths, scale, False
    return varlen_attention(*args) if sum(lengths) == len(q) and has_kernel("varlen_attention", args) else None
