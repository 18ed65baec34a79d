"""vllm-ascend's own layers: the text attention, which fuses q/k norm and mRoPE, and those of the vision tower."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel._internal import has_kernel
from accel.ops._varlen_attention import varlen_attention
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.vllm.cos_sin import memo_of
from accel.patches.vllm.engine import forces_vllm, vllm_patch
from accel.patches.vllm.vision import is_fused, know_rotation
from accel.plugin import Refusal, note_refusal, recognise, rewrite, splice

_ATTENTION = "forward_with_split_qkv_rmsnorm_mrope"
_KERNEL = "triton_split_qkv_rmsnorm_mrope"


def _hoist_gather(path: str, module: ModuleType) -> None:
    """Each layer gathers the kernel's table again. This can go once vllm-ascend has the kernel gather it."""
    splice(
        module,
        path,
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


def _reach_rotary(module: ModuleType) -> None:
    """When forced, or without Triton to build the kernel, take the branch that calls the norms and the rotary."""
    fused_for = (module.AscendMRotaryEmbedding,) if hasattr(torch.ops.vllm, _KERNEL) else ()
    rewrite(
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
        note_refusal(
            "q/k norm and mRoPE", Refusal("no gain", f"vllm_ascend's {_KERNEL}", "already fuses the q/k norm and mRoPE")
        )


def _left_to_the_kernel(fused_for: tuple[type, ...]) -> tuple[type, ...]:
    return () if forces_vllm() else fused_for


def _know_vision_rotation(module: ModuleType) -> None:
    know_rotation(module, "AscendApplyRotaryEmb.forward_oot", FINGERPRINTS["vllm-ascend vision rotary"])


def _attend_unpadded(module: ModuleType) -> None:
    """When forced, `npu_fusion_attention` takes heads of 72 as they are, where stock pads them to 128.

    vllm-ascend left that operator for speed, so its own stays the default until a card shows that this one wins.
    """
    recognise(module, "AscendMMEncoderAttention._run_vit_fia", FINGERPRINTS["vllm-ascend vision operator"])
    splice(
        module,
        "AscendMMEncoderAttention._forward_eager_fia",
        fingerprint=FINGERPRINTS["vllm-ascend vision attention"],
        guard="_attended := attend(self, query, key, value, cu_seqlens)",
        fused="return self._restore_batch_layout(*_attended, bsz=bsz, q_len=q_len, is_reshaped=is_reshaped)",
        helpers={"attend": _attend},
    )


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> list[Tensor]:
    """Empty if it is left to stock. The lengths are read once per forward, where stock reads them in every block."""
    if not (is_fused(cu_seqlens) and layer.enable_pad):
        return []
    if not forces_vllm():
        left = Refusal("no gain", "vllm_ascend's npu_fused_infer_attention_score", "already runs the vision attention")
        note_refusal("vision attention", left)
        return []
    memo = memo_of(cu_seqlens, None, q)
    if "bounds" not in memo:
        # Detached, or a memo on the device would hold the tensor that holds it.
        memo["bounds"] = cu_seqlens.to(q.device, non_blocking=True).detach(), cu_seqlens.cpu().diff().tolist()
    on_device, lengths = memo["bounds"]
    args = q, k, v, on_device, lengths, layer.scale, False
    return [varlen_attention(*args)] if sum(lengths) == len(q) and has_kernel("varlen_attention", args) else []


_TEXT, _QWEN3_5 = "vllm_ascend.patch.worker.patch_qwen3vl", "vllm_ascend.patch.worker.patch_qwen3_5"
PATCHES = [
    vllm_patch("vllm_cos_sin", _TEXT, partial(_hoist_gather, _ATTENTION)),
    vllm_patch("vllm_cos_sin", _QWEN3_5, partial(_hoist_gather, "AscendQwen3NextAttention.forward")),
    vllm_patch("vllm_rotary", _TEXT, _reach_rotary, "rotary_qk"),
    vllm_patch("vllm_vision", "vllm_ascend.ops.rotary_embedding", _know_vision_rotation),
    vllm_patch("vllm_vision", "vllm_ascend.ops.mm_encoder_attention", _attend_unpadded, "varlen_attention"),
]
