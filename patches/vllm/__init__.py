"""Qwen3-VL in vLLM and vllm-ascend."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

from accel._registry._hooks import Groundwork, Patch
from accel.patches.vllm import ascend, attention, cos_sin, engine, layers

_MODELS, _LAYERS = "vllm.model_executor.models", "vllm.model_executor.layers"
_MROPE, _ASCEND = f"{_LAYERS}.rotary_embedding.mrope", "vllm_ascend.patch.worker.patch_qwen3vl"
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
]


def patches() -> Iterator[Patch]:
    for module, apply in _GROUNDWORK:
        yield Groundwork("vllm_engine", module, apply)
    for name, module, apply, ops in _PATCHES:
        yield Patch(name, module, partial(_once_in_the_cache_key, apply), ops=ops)


def _once_in_the_cache_key(apply: Apply, module: ModuleType) -> Callable[[], None]:
    engine.require_cache_key()
    return apply(module)
