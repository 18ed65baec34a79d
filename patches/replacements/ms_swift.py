"""ms-swift's patch for an NPU, which importing it applies by default."""

from functools import partial
from typing import Any

from torch import Tensor

from accel.ops._experts import experts
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.replacements import layers, parts
from accel.patches.replacements.experts import inputs_of_the_op, statements_from
from accel.patches.replacements.parts import Theirs

_known = partial(parts.known, "swift.model.npu_patch.model", helpers=FINGERPRINTS["ms-swift NPU helpers"])


def _fuse_experts(theirs: Theirs) -> None:
    """By then the routing is in one form, whichever release of transformers has called it."""
    theirs.splice(
        pattern=statements_from(theirs, "permuted_hidden_states, "),
        guard="_inputs := inputs_of(self, hidden_states, routing_weights, router_indices)",
        fused="return experts(*_inputs).view(*output_shape)",
        helpers={"inputs_of": partial(inputs_of_the_op, partial(_weights, theirs.module)), "experts": experts},
    )


def _weights(module: Any, layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """ms-swift tells the layout from the shapes, so its own function decides."""
    gate_up, down = module._normalize_packed_expert_weights(layer, x.dtype, x.shape[-1])
    return gate_up.mT, down.mT


PATCHES = [
    *_known(
        "NpuRMSNorm.forward",
        FINGERPRINTS["ms-swift norm"],
        parts.NORM,
        layers.fuse_norm,
        refuses=layers.why_no_rms_norm,
    ),
    *_known(
        "NpuQwen3_5RMSNorm.forward",
        FINGERPRINTS["ms-swift zero-centred norm"],
        parts.ZERO_CENTRED_NORM,
        partial(layers.fuse_zero_centred_norm, refuses=layers.why_no_zero_centred_norm),
        refuses=layers.why_no_zero_centred_norm,
    ),
    *_known("npu_swiglu_forward", FINGERPRINTS["ms-swift MLP"], parts.MLP, layers.fuse_mlp),
    *_known("npu_apply_rotary_pos_emb", FINGERPRINTS["ms-swift rotary"], parts.ROTARY, layers.fuse_npu_rotary),
    *_known(
        "npu_apply_rotary_pos_emb_qwen3_5",
        FINGERPRINTS["ms-swift partial rotary"],
        parts.PARTIAL_ROTARY,
        partial(layers.fuse_npu_rotary, results=("Q", "K")),
    ),
    *_known("npu_packed_moe_experts_forward", FINGERPRINTS["ms-swift experts"], parts.EXPERTS, _fuse_experts),
    # These call the experts.
    *_known("npu_qwen3_moe_sparse_block_forward", FINGERPRINTS["ms-swift MoE block"], parts.MOE_BLOCK),
    *_known("npu_qwen3_vl_moe_sparse_block_forward", FINGERPRINTS["ms-swift Qwen3-VL MoE block"], parts.MOE_BLOCK),
    *_known("npu_qwen3_5_moe_sparse_block_forward", FINGERPRINTS["ms-swift Qwen3.5 MoE block"], parts.MOE_BLOCK),
]
