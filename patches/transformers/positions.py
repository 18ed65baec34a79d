"""mRoPE's position ids with one read of the device. This can go once transformers stops looping over images."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel._dispatch._context import can_read
from accel._models import _mrope
from accel._models._families import Family
from accel._splicing._skipped import stepped_aside
from accel._splicing._source import locate, recognise
from accel._splicing._splice import Splice, contains, rewrite, splice
from accel._support._log import warn_once
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.splicers import Together, Undo

_TIMED = "Qwen3OmniMoePreTrainedModelForConditionalGeneration"
_NAME = "get_rope_index"  # among the fallbacks of `status()`
_UNPAIRED = "the placeholders and the grids do not pair off"
_HALVES = (torch.bfloat16, torch.float16)
# What tells the releases apart, among those whose code is known.
_PADS_WITH_ONES = """
    IDS = torch.ones(3, input_ids.shape[0], input_ids.shape[1], dtype=input_ids.dtype, device=input_ids.device)
"""
_PASSES_THE_WINDOW = """
    TOKENS = _get_feat_extract_output_lengths(audio_seqlens[INDEX], self.config.audio_config.n_window)
"""

Found = tuple[Tensor, Tensor] | None


def vectorise(family: Family, module: ModuleType) -> Undo:
    """Only working the ids out shows whether a batch is regular. So the guard does it, and None leaves it to stock."""
    if hasattr(module, _TIMED):
        return Together(_refuse_rounded_ids, _vectorise_timed)(family, module)
    return _vectorise_untimed(family, module)


def _vectorise_untimed(family: Family, module: ModuleType) -> Splice:
    path = f"{family.body}.get_rope_index"
    inputs = "input_ids, attention_mask, image_grid_thw, video_grid_thw"
    find: Callable[..., Found]
    if "mm_token_type_ids" in locate(module, path).__code__.co_varnames:
        recognise(module, f"{family.body}.get_vision_position_ids", FINGERPRINTS["get_vision_position_ids"])
        inputs += ", mm_token_type_ids"
        find = _by_token_types
    else:
        padding = 1 if contains(module, path, _PADS_WITH_ONES) else 0
        find = partial(_by_token_ids, padding)
    return splice(
        module,
        path,
        fingerprint=FINGERPRINTS["get_rope_index"],
        guard=f"_found := find_positions(self, {inputs})",
        fused="return _found",
        helpers={"find_positions": find},
    )


def _vectorise_timed(family: Family, module: ModuleType) -> Splice:
    path = f"{_TIMED}.get_rope_index"
    recognise(module, f"{_TIMED}.get_llm_pos_ids_for_vision", FINGERPRINTS["get_llm_pos_ids_for_vision"])
    windowed = contains(module, path, _PASSES_THE_WINDOW)
    inputs = "input_ids, attention_mask, image_grid_thw, video_grid_thw, second_per_grids, audio_seqlens"
    return splice(
        module,
        path,
        fingerprint=FINGERPRINTS["timed get_rope_index"],
        guard=f"_found := find_positions(self, {inputs}, use_audio_in_video)",
        fused="return _found",
        helpers={"find_positions": partial(_by_time, module, windowed)},
    )


def _refuse_rounded_ids(family: Family, module: ModuleType) -> Splice:
    """Qwen3-Omni's ids are floats, and must reach the rotary embedding unrounded."""
    return rewrite(
        module,
        f"{family.text}RotaryEmbedding.forward",
        template="""
            refuse_rounded(position_ids)
            ...
        """,
        helpers={"refuse_rounded": _refuse_rounded},
    )


def _refuse_rounded(ids: Tensor) -> None:
    if ids.dtype in _HALVES:
        raise ValueError(
            f"accel: position_ids arrived as {ids.dtype}, which has rounded them. FSDP2 and DeepSpeed cast every "
            "float input: take the ids from accel.batching, whose ids are exempt, or set cast_forward_inputs=False"
        )


def _by_time(
    upstream: Any,
    windowed: bool,
    model: Any,
    ids: Tensor,
    mask: Tensor | None,
    images: Tensor | None,
    videos: Tensor | None,
    seconds: Any,
    frames: Tensor | None,
    audio_in_video: bool,
) -> Found:
    if mask is None or not _applies(ids, mask, ids):
        return None
    if images is None and videos is None:  # text and audio simply count up
        counted = (mask.float().cumsum(-1) - 1).masked_fill(mask == 0, 1)
        deltas = counted.amax(-1, keepdim=True) + 1 - mask.sum(-1, keepdim=True)
        return counted.expand(3, -1, -1).as_subclass(_mrope.Unrounded), deltas
    if getattr(seconds, "dtype", None) in _HALVES:  # not an error, as casting all the inputs is common practice
        warn_once(
            f"video_second_per_grid arrived as {seconds.dtype}, which may have rounded the videos' positions. "
            "Keep it in fp32, or under FSDP2 pass the ids of accel.batching.position_ids"
        )

    config = model.config
    tokens = ids.cpu()
    real = mask.cpu() == 1
    has_sound = (tokens[:, :-1] == config.vision_start_token_id) & (tokens[:, 1:] == config.audio_start_token_id)
    image_grids, video_grids, seconds_per_grid = _as_list(images), _as_list(videos), _as_list(seconds)
    with_sound = len(video_grids) if audio_in_video else 0
    if has_sound.sum() != with_sound or len(seconds_per_grid) != len(video_grids) or not real.any(1).all():
        stepped_aside(_NAME, "a row is empty, or the videos disagree with use_audio_in_video or with their timing")
        return None
    audios = []
    if frames is not None:
        window = [config.audio_config.n_window] if windowed else []
        audios = upstream._get_feat_extract_output_lengths(torch.as_tensor(frames).cpu(), *window).tolist()
    try:
        found = _mrope.timed_positions(config, tokens, real, image_grids, video_grids, seconds_per_grid, audios)
    except _mrope.Irregular:
        stepped_aside(_NAME, _UNPAIRED)
        return None
    deltas = (found.amax((0, 2)) + 1 - real.sum(1)).unsqueeze(1)
    return found.to(ids.device).as_subclass(_mrope.Unrounded), deltas.to(ids.device)


def _as_list(values: Any) -> list[Any]:
    return [] if values is None else torch.as_tensor(values).tolist()


def _applies(ids: Any, mask: Any, *grids: Tensor | None) -> bool:
    given = [grid for grid in grids if grid is not None]
    if not (given and can_read(ids) and ids.dim() == 2 and ids.numel()):
        return False
    if not all(isinstance(each, Tensor) for each in (*given, ids if mask is None else mask)):
        return stepped_aside(_NAME, "the grids or the mask are not tensors")
    return mask is None or mask.shape == ids.shape


def _by_token_types(
    model: Any, ids: Tensor, mask: Tensor | None, images: Tensor, videos: Tensor, types: Tensor
) -> Found:
    if not (_applies(ids, mask, images, videos) and can_read(types) and types.shape == ids.shape):
        return None
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
    found = _mrope.positions(types.to(ids), real, images, videos, model.config.vision_config.spatial_merge_size)
    position_ids = found.ids.to(ids.dtype)
    deltas = found.following - real.sum(1, keepdim=True)
    if not found.is_regular:  # the one read, after all the launches
        stepped_aside(_NAME, _UNPAIRED)
        return None
    return position_ids, deltas


def _by_token_ids(padding: int, model: Any, ids: Tensor, mask: Tensor | None, images: Tensor, videos: Tensor) -> Found:
    if not _applies(ids, mask, images, videos):
        return None
    config = model.config
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) == 1
    types = _mrope.IMAGE * (ids == config.image_token_id) + _mrope.VIDEO * (ids == config.video_token_id)
    found = _mrope.positions(types, real, images, videos, config.vision_config.spatial_merge_size)
    announced = pad(((ids == config.vision_start_token_id) & real)[:, :-1], (1, 0))
    is_regular = found.is_regular & (announced == found.starts).all()
    position_ids = found.ids.masked_fill(~real, padding).to(ids.dtype)
    deltas = found.following - ids.shape[1]
    if not is_regular:
        stepped_aside(_NAME, _UNPAIRED)
        return None
    return position_ids, deltas
