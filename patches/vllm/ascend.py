"""The attention that vllm-ascend puts in place at worker start. It fuses q/k norm and mRoPE in one kernel."""

from types import ModuleType

import torch

from accel._splicing._patching import forces_vllm
from accel._splicing._splice import Splice, rewrite
from accel._support._log import note_fallback
from accel.patches.vllm.cos_sin import hoist

_ATTENTION = "forward_with_split_qkv_rmsnorm_mrope"
_KERNEL = "triton_split_qkv_rmsnorm_mrope"


def hoist_gather(module: ModuleType) -> Splice:
    """Each layer gathers the kernel's table again. This can go once vllm-ascend has the kernel gather it."""
    return hoist(
        module,
        _ATTENTION,
        pattern="ROWS = self.rotary_emb.cos_sin_cache[positions]",
        memo="positions, self.rotary_emb, self.rotary_emb.cos_sin_cache",
        names="ROWS",
    )


def reach_rotary(module: ModuleType) -> Splice:
    """When forced, or without Triton to build the kernel, take the branch that calls the norms and the rotary."""
    fused_for = module.AscendMRotaryEmbedding if hasattr(torch.ops.vllm, _KERNEL) else ()
    done = rewrite(
        module,
        _ATTENTION,
        fingerprint="8bd4672106e2 c15ac06b6bb9",
        pattern="qkv, _ = self.qkv_proj(hidden_states)",
        # The branch is chosen by `isinstance` of this name, and nothing is an instance of ().
        template="AscendMRotaryEmbedding = () if forced() else fused_for\n...",
        helpers={"forced": forces_vllm, "fused_for": fused_for},
    )
    if fused_for and not forces_vllm():
        note_fallback("q/k norm and mRoPE", "", f"left to vllm_ascend's {_KERNEL}")
    return done
