"""The attention that vllm-ascend puts in place at worker start. It fuses q/k norm and mRoPE in one kernel."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel._splicing._patching import forces_vllm
from accel._splicing._splice import Splice, rewrite, splice
from accel._support._log import note_fallback
from accel.patches.fingerprints import FINGERPRINTS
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
