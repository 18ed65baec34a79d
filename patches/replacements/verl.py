"""verl's patch for an NPU, which its FSDP engine applies by default."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel._internal import is_autocasting, matmul_dtype
from accel.ops._experts import experts
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.replacements import layers, parts
from accel.patches.replacements.experts import fuse_experts, inputs_of_the_op, statements_from
from accel.patches.replacements.parts import Theirs
from accel.patches.transformers.layers.mlp import stock_silus
from accel.plugin import Bypassed, Refusal, note_refusal, why_not_bare

_known = partial(parts.known, "verl.models.transformers.npu_patch", helpers=FINGERPRINTS["verl NPU helpers"])


def _fuse_routed(block: Theirs) -> None:
    """This block reads the experts' weights itself. In transformers 4 it stacks them, which is left to it."""
    theirs = replace(block, path="_qwen3_sparse_moe_routed_forward_npu", fingerprint=FINGERPRINTS["verl routed"])
    theirs.splice(
        pattern=statements_from(theirs, "input_dtype ="),
        guard="_inputs := routed(self.experts, hidden_states, routing_weights, selected_experts)",
        fused="return hidden_states, experts(*_inputs), router_logits",
        helpers={"routed": _routed, "experts": experts},
    )


def _routed(layer: Any, *routing: Tensor) -> tuple[Tensor, ...] | None:
    return None if isinstance(layer, torch.nn.ModuleList) else inputs_of_the_op(_cast, layer, *routing)


def _cast(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    return layer.gate_up_proj.to(x.dtype), layer.down_proj.to(x.dtype)


def _fuse_transposed(theirs: Theirs) -> None:
    """Outside training, verl runs every expert on every token."""
    theirs.splice(
        guard="_inputs := transposed(silus, self, hidden_states, routing_weights, router_indices)",
        fused="return as_summed(self, _inputs, hidden_states)",
        helpers={"transposed": _transposed, "silus": stock_silus(), "as_summed": _as_summed},
    )


def _transposed(
    silus: Sequence[Bypassed], layer: Any, x: Tensor, routing_weights: Tensor, topk_ids: Tensor
) -> tuple[Tensor, ...] | None:
    if not x.dtype == matmul_dtype(x) == routing_weights.dtype:
        note_refusal(
            "experts",
            Refusal("dtype", "the experts' input", "has a different dtype from autocast or from the routing weights"),
        )
        return None
    if not layer.training and note_refusal("experts", why_not_bare(layer.act_fn, *silus)):
        return None
    return inputs_of_the_op(_with_outputs_first, layer, x, routing_weights.gather(1, topk_ids), topk_ids)


def _with_outputs_first(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    return layer.gate_up_proj.mT, layer.down_proj.mT


def _as_summed(layer: Any, inputs: tuple[Tensor, ...], x: Tensor) -> Tensor:
    """Outside training verl ends with a sum, which autocast takes in fp32 on most devices."""
    result = experts(*inputs).view(len(x), -1, x.shape[-1])
    if layer.training or not is_autocasting(x):
        return result
    key = f"Autocast{torch._C._dispatch_key_for_device(x.device.type)}"
    return result.float() if torch._C._dispatch_has_kernel_for_dispatch_key("aten::sum.dim_IntList", key) else result


PATCHES = [
    *_known(
        "rms_norm_forward_npu", FINGERPRINTS["verl norm"], parts.NORM, layers.fuse_norm, refuses=layers.why_no_rms_norm
    ),
    *_known(
        "qwen3_next_rms_norm_forward_npu",
        FINGERPRINTS["verl zero-centred norm"],
        parts.ZERO_CENTRED_NORM,
        layers.fuse_zero_centred_norm,
        refuses=layers.why_no_rms_norm,  # it makes the same fp32 copies as the op
    ),
    *_known(
        "qwen3_next_rms_norm_forward_gated_npu",
        FINGERPRINTS["verl gated norm"],
        parts.GATED_NORM,
        layers.fuse_gated_norm,
    ),
    *_known("silu_forward_npu", FINGERPRINTS["verl MLP"], parts.MLP, layers.fuse_mlp),
    *_known("apply_rotary_pos_emb_npu", FINGERPRINTS["verl rotary"], parts.ROTARY, layers.fuse_npu_rotary),
    *_known(
        "qwen3_next_apply_rotary_pos_emb_npu",
        FINGERPRINTS["verl partial rotary"],
        parts.PARTIAL_ROTARY,
        layers.fuse_npu_rotary,
    ),
    *_known("qwen3_5_moe_experts_forward_npu", FINGERPRINTS["verl experts"], parts.EXPERTS, fuse_experts),
    *_known("qwen3_moe_sparse_moe_block_forward_npu", FINGERPRINTS["verl MoE block"], parts.MOE_BLOCK, _fuse_routed),
    # Qwen3-VL's block is a class of verl's own, with the weights as transformers 4 lays them out.
    *_known("NPUQwen3VLMoeTextSparseMoeBlock.forward", FINGERPRINTS["verl Qwen3-VL MoE block"], parts.MOE_BLOCK),
    *_known(
        "NPUQwen3VLMoeTextExperts.forward",
        FINGERPRINTS["verl transposed experts"],
        replace(parts.EXPERTS, places=[]),
        _fuse_transposed,
    ),
]
