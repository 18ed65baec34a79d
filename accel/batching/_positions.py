import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._models import _mrope
from accel._models._mrope import Irregular
from accel.batching._media import PIXELS, grids, placeholders, supported, takes_audio, token_counts
from accel.batching._values import Batch, integers, numbers


def position_ids(config: Any, batch: Batch) -> Tensor:
    """Computes the multimodal RoPE (mRoPE) position ids of a batch, without the model.

    Args:
        config: The model's config object.
        batch: The processor's output, with `input_ids` of shape `[batch, length]` and any attention mask and grids.

    Returns:
        The time, height and width positions, of shape `[3, batch, length]`, on the device of `input_ids`. Padding gets
        0. The dtype is int64, except for Qwen3-Omni. Its positions are fp32, and they ignore a cast to half precision
        such as FSDP2 applies to inputs.

    Raises:
        ValueError: If the model is not supported, `input_ids` is missing or has the wrong shape, or the placeholder
            tokens do not match the grids.
    """
    ids, mask = integers(batch, "input_ids"), integers(batch, "attention_mask")
    if ids is None:
        raise ValueError("the batch has no input_ids: it must be the processor's output")
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    if ids.dim() != 2 or not ids.numel() or real.shape != ids.shape:
        shapes = f"{list(ids.shape)} and {list(real.shape)}"
        raise ValueError(f"input_ids and attention_mask must both be [samples, tokens], not {shapes}")
    try:
        return protected(on_host(supported(config), batch, ids.cpu(), real.cpu()).to(ids.device))
    except Irregular as error:
        raise ValueError(f"sample {error.row} {error.problem}") from None


def protected(ids: Tensor) -> Tensor:
    return ids.as_subclass(_mrope.Unrounded) if ids.is_floating_point() else ids


def on_host(config: Any, batch: Batch, ids: Tensor, real: Tensor) -> Tensor:
    if empty := (~real.any(1)).nonzero().flatten().tolist():
        raise Irregular(empty[0], "has no tokens")
    images, videos = grids(batch, "image"), grids(batch, "video")
    if takes_audio(config):
        given = numbers(batch, "video_second_per_grid")
        seconds = [] if given is None else given.flatten().tolist()
        if len(seconds) != len(videos):
            raise ValueError(f"there are {len(videos)} videos, but video_second_per_grid has {len(seconds)} entries")
        if not all(0 <= apart < math.inf for apart in seconds):
            raise ValueError(f"video_second_per_grid must be times in seconds, not {seconds}")
        audios = token_counts(config, batch, "audio").tolist()
        return _mrope.timed_positions(config, ids, real, images.tolist(), videos.tolist(), seconds, audios)
    types = _mrope.IMAGE * (ids == config.image_token_id) + _mrope.VIDEO * (ids == config.video_token_id)
    found = _mrope.positions(types, real, images, videos, config.vision_config.spatial_merge_size)
    if not found.is_regular:
        raise _first_mismatch(config, batch, ids, real)
    return found.ids


def _first_mismatch(config: Any, batch: Batch, ids: Tensor, real: Tensor) -> Irregular:
    """Each image, and each frame of a video, must be one run of placeholders."""
    for medium in PIXELS:
        frames = grids(batch, medium)[:, 0]
        sizes = token_counts(config, batch, medium)
        sizes = sizes if medium == "image" else (sizes // frames.clamp(min=1)).repeat_interleave(frames)
        edges = pad((ids == placeholders(config)[medium]) & real, (1, 1)).diff().nonzero().reshape(-1, 4).tolist()
        for edge, size in zip_longest(edges, sizes.tolist()):
            row, first, _, end = edge or (len(ids) - 1, 0, 0, 0)
            if end - first != (size or 0):
                return Irregular(row, f"has {end - first} {medium} placeholders, but its grid makes {size or 0}")
    return Irregular(0, "is in a batch that has an empty grid, or an image of several frames")
