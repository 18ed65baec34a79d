"""What a processor calls its images, videos and audio, and how many tokens each of them makes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Batch = Mapping[str, Any]

OMNI = "qwen3_omni_moe_thinker"
_MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", OMNI)

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
# The inputs that have a row for each item.
ITEMS = {
    "image": ("image_grid_thw",),
    "video": ("video_grid_thw", "video_second_per_grid"),
    "audio": ("input_features", "feature_attention_mask"),
}
_TOKENS_PER_WINDOW, _FRAMES_PER_TOKEN = 13, 8


def supported(config: Any) -> Any:
    """The config of the model that takes the batch, which for the whole of Qwen3-Omni is its thinker."""
    config = getattr(config, "thinker_config", config)
    if (found := getattr(config, "model_type", type(config).__name__)) not in _MODEL_TYPES:
        raise ValueError(f"accel.batching takes the config of a {', '.join(_MODEL_TYPES)} model, not {found}")
    return config


def placeholders(config: Any) -> dict[str, int]:
    return {name: getattr(config, f"{name}_token_id") for name in (ITEMS if config.model_type == OMNI else PIXELS)}


def as_tensor(value: Any) -> Tensor:
    """Also of a list of tensors or arrays, which torch refuses or is slow to read."""
    if isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) > 0:
        return torch.stack([torch.as_tensor(row) for row in value])
    return torch.as_tensor(value, device=value.device if isinstance(value, Tensor) else "cpu")


def grids(batch: Batch, medium: str) -> Tensor:
    found = batch.get(f"{medium}_grid_thw")
    return as_tensor([] if found is None else found).to("cpu", torch.long).reshape(-1, 3)


def token_counts(config: Any, batch: Batch, medium: str) -> Tensor:
    """For each item of the medium."""
    if medium in PIXELS:
        return grids(batch, medium).prod(1) // int(config.vision_config.spatial_merge_size**2)
    if (mask := batch.get("feature_attention_mask")) is None:
        return torch.zeros(0, dtype=torch.long, device="cpu")
    frames, window = as_tensor(mask).to("cpu", torch.long).sum(1), 2 * int(config.audio_config.n_window)
    return frames // window * _TOKENS_PER_WINDOW + (frames % window + _FRAMES_PER_TOKEN - 1) // _FRAMES_PER_TOKEN
