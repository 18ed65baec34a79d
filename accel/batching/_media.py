"""What a processor calls its images, videos and audio, and how many tokens each of them makes."""

from typing import Any

import torch
from torch import Tensor

from accel._models._families import FAMILIES
from accel.batching._values import Batch, integers

_FAMILIES = {family.config_type: family for family in FAMILIES if family.batching}

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
# The inputs that have a row for each item.
ITEMS = {
    "image": ("image_grid_thw",),
    "video": ("video_grid_thw", "video_second_per_grid"),
    "audio": ("input_features", "feature_attention_mask"),
}
_TOKENS_PER_WINDOW, _FRAMES_PER_TOKEN = 13, 8
_MOST_PATCHES = 1 << 24  # four million tokens, in one image or video


def supported(config: Any) -> Any:
    """The config of the model that takes the batch, which for the whole of Qwen3-Omni is its thinker."""
    config = getattr(config, "thinker_config", config)
    model_type = str(getattr(config, "model_type", type(config).__name__))
    if model_type not in _FAMILIES:
        raise ValueError(f"accel.batching takes the config of a {', '.join(_FAMILIES)} model, not {model_type}")
    return config


def takes_audio(config: Any) -> bool:
    return _FAMILIES[config.model_type].audio


def placeholders(config: Any) -> dict[str, int]:
    media = ITEMS if takes_audio(config) else PIXELS
    return {name: getattr(config, f"{name}_token_id") for name in media}


def grids(batch: Batch, medium: str) -> Tensor:
    key = f"{medium}_grid_thw"
    if (found := integers(batch, key)) is None or not found.numel():
        return torch.zeros(0, 3, dtype=torch.long, device="cpu")
    if found.numel() % 3 or (found.dim() > 1 and found.shape[-1] != 3):
        raise ValueError(f"{key} must be rows of frames, height and width, not of the shape {list(found.shape)}")
    found = found.cpu().reshape(-1, 3)
    if len(absurd := found[(found < 0).any(1) | (found.clamp(min=1).double().prod(1) > _MOST_PATCHES)]):
        raise ValueError(f"{key} has {absurd[0].tolist()}, which is not a possible {medium} grid")
    return found


def token_counts(config: Any, batch: Batch, medium: str) -> Tensor:
    """For each item of the medium."""
    if medium in PIXELS:
        return grids(batch, medium).prod(1) // int(config.vision_config.spatial_merge_size**2)
    if (mask := integers(batch, "feature_attention_mask")) is None:
        return torch.zeros(0, dtype=torch.long, device="cpu")
    frames, window = mask.cpu().sum(1), 2 * int(config.audio_config.n_window)
    return frames // window * _TOKENS_PER_WINDOW + (frames % window + _FRAMES_PER_TOKEN - 1) // _FRAMES_PER_TOKEN
