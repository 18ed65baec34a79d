"""The sizes in a model's config, which may be an object or its config.json as a dict."""

from collections.abc import Mapping
from typing import Any

_TEXT_ONLY = ("llama", "qwen2", "qwen3", "qwen3_moe")
_MULTIMODAL = ("qwen3_vl", "qwen3_vl_moe", "qwen3_omni_moe", "qwen3_omni_moe_thinker")


def get(config: Any, name: str, default: Any = ...) -> Any:
    value = config.get(name, default) if isinstance(config, Mapping) else getattr(config, name, default)
    if value is ...:
        raise ValueError(f"the config has no {name}")
    return value


def parts(config: Any) -> tuple[Any, Any, Any]:
    """The configs of the text model, and of the vision and audio towers or None. Omni's are its thinker's."""
    model_type = get(config, "model_type", None)
    if model_type in _TEXT_ONLY:
        if get(config, "use_sliding_window", False):
            raise ValueError("flops.count does not know sliding-window attention")
        return config, None, None
    if model_type not in _MULTIMODAL:
        known = ", ".join(_MULTIMODAL + _TEXT_ONLY)
        raise ValueError(f"flops.count takes the whole config of one of {known}; not of {model_type}")
    config = get(config, "thinker_config", config)
    audio = get(config, "audio_config") if "omni" in model_type else None
    return get(config, "text_config"), get(config, "vision_config"), audio
