"""Qwen3-VL, Qwen3.5 and Qwen3-Omni's thinker in vLLM and vllm-ascend. Each module declares its own patches."""

from accel._internal import declare_dependencies
from accel.patches.vllm import ascend, attention, cos_sin, engine, layers, pixels, vision

_MODULES = [engine, cos_sin, layers, attention, vision, pixels, ascend]
PATCHES = [patch for module in _MODULES for patch in module.PATCHES]

declare_dependencies("vllm", "einops", "triton")
declare_dependencies("vllm_ascend", "einops", "vllm")
