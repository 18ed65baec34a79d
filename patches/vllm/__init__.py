"""Qwen3-VL and Qwen3-Omni's thinker in vLLM and vllm-ascend."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

from accel._registry._hooks import Groundwork, Patch
from accel.patches.vllm import ascend, attention, cos_sin, engine, layers, vision

_MODELS, _LAYERS = "vllm.model_executor.models", "vllm.model_executor.layers"
_MROPE, _ASCEND = f"{_LAYERS}.rotary_embedding.mrope", "vllm_ascend.patch.worker.patch_qwen3vl"
_OMNI = f"{_MODELS}.qwen3_omni_moe_thinker"
Apply = Callable[[ModuleType], Callable[[], None]]

_GROUNDWORK: list[tuple[str, Apply]] = [
    ("vllm.envs", engine.join_cache_key),
    ("vllm.v1.worker.worker_base", engine.answer_status),
    ("vllm.model_executor.custom_op", engine.note_what_is_fused),
    ("vllm.model_executor.custom_op", engine.allow_force),
]
_PATCHES: list[tuple[str, str, Apply, tuple[str, ...]]] = [
    ("vllm_cos_sin", f"{_MODELS}.qwen3_vl", partial(cos_sin.open_memo, "Qwen3LLMModel"), ()),
    ("vllm_cos_sin", f"{_MODELS}.qwen3_vl_moe", partial(cos_sin.open_memo, "Qwen3MoeLLMModel"), ()),
    ("vllm_cos_sin", _OMNI, partial(cos_sin.open_memo, "Qwen3MoeLLMModel"), ()),
    ("vllm_cos_sin", _MROPE, cos_sin.hoist_native, ()),
    ("vllm_cos_sin", _MROPE, cos_sin.hoist_cuda, ()),
    ("vllm_cos_sin", _ASCEND, ascend.hoist_gather, ()),
    ("vllm_norm", f"{_LAYERS}.layernorm", layers.fuse_norm, ("rms_norm", "add_rms_norm")),
    ("vllm_mlp", f"{_LAYERS}.activation", layers.fuse_activation, ("swiglu",)),
    ("vllm_rotary", f"{_LAYERS}.rotary_embedding.common", layers.fuse_vision_rotary, ("rotary_mul",)),
    ("vllm_rotary", _MROPE, layers.fuse_text_rotary, ("rotary_qk",)),
    ("vllm_norm_rotary", f"{_MODELS}.qwen3", partial(attention.fuse, "Qwen3Attention"), ("norm_rotary_qk",)),
    ("vllm_norm_rotary", f"{_MODELS}.qwen3_moe", partial(attention.fuse, "Qwen3MoeAttention"), ("norm_rotary_qk",)),
    ("vllm_rotary", _ASCEND, ascend.reach_rotary, ("rotary_qk",)),
    ("vllm_vision", f"{_MODELS}.qwen3_vl", vision.open_memo, ()),
    ("vllm_vision", f"{_MODELS}.qwen3_vl", vision.fuse_block, ("add_layer_norm", "linear_gelu")),
    ("vllm_vision", _OMNI, vision.open_omni_memo, ()),
    ("vllm_vision", _OMNI, vision.fuse_block, ("add_layer_norm", "linear_gelu")),
    ("vllm_vision", f"{_MODELS}.qwen2_5_vl", vision.fuse_rotary, ("rotary_qk", "rotary_mul")),
    ("vllm_vision", "vllm_ascend.ops.rotary_embedding", ascend.know_vision_rotation, ()),
    ("vllm_vision", "vllm_ascend.ops.mm_encoder_attention", ascend.attend_unpadded, ("varlen_attention",)),
]


def patches() -> Iterator[Patch]:
    for module, apply in _GROUNDWORK:
        yield Groundwork("vllm_engine", module, apply)
    for name, module, apply, ops in _PATCHES:
        yield Patch(name, module, partial(_once_in_the_cache_key, apply), ops=ops)


def _once_in_the_cache_key(apply: Apply, module: ModuleType) -> Callable[[], None]:
    engine.require_cache_key()
    return apply(module)
