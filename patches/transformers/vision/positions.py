"""mRoPE's position ids with one read of the device. This can go once transformers stops looping over images."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import _VF, Tensor
from torch.nn.functional import pad

from accel._internal import can_read, contains, mrope, warn_once
from accel.patches.fingerprints import FINGERPRINTS
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Refusal, note_refusal, recognise, rewrite, splice

_TIMED = "Qwen3OmniMoePreTrainedModelForConditionalGeneration"
_NAME = "position_ids"
_UNPAIRED = Refusal("unsupported", "the placeholders and the grids", "of the images and videos do not match")
_HALVES = (torch.bfloat16, torch.float16)
# What tells the releases apart, among those whose code is known.
_PADS_WITH_ONES = """
    IDS = torch.ones(3, input_ids.shape[0], input_ids.shape[1], dtype=input_ids.dtype, device=input_ids.device)
"""
_PASSES_THE_WINDOW = """
    TOKENS = _get_feat_extract_output_lengths(audio_seqlens[INDEX], self.config.audio_config.n_window)
"""

Found = tuple[Tensor, Tensor] | None


def _vectorise(model: Modeling) -> None:
    """Only working the ids out shows whether a batch is regular. So the guard does it, and None leaves it to stock."""
    if model.family.audio:
        _refuse_rounded_ids(model)
        _vectorise_timed(model.module)
    else:
        _vectorise_untimed(model)


def _vectorise_untimed(model: Modeling) -> None:
    module, body = model.module, model.name("body")
    path = f"{body}.get_rope_index"
    inputs = "input_ids, attention_mask, image_grid_thw, video_grid_thw"
    find: Callable[..., Found]
    if "mm_token_type_ids" in model.variables(path):
        recognise(module, f"{body}.get_vision_position_ids", FINGERPRINTS["get_vision_position_ids"])
        inputs += ", mm_token_type_ids"
        find = _by_token_types
    else:
        padding = 1 if contains(module, path, _PADS_WITH_ONES) else 0
        find = partial(_by_token_ids, padding)
    splice(
        module,
        path,
        fingerprint=FINGERPRINTS["get_rope_index"],
        guard=f"_found := find_positions(self, {inputs})",
        fused="return _found",
        helpers={"find_positions": find},
    )


def _vectorise_timed(module: ModuleType) -> None:
    path = f"{_TIMED}.get_rope_index"
    recognise(module, f"{_TIMED}.get_llm_pos_ids_for_vision", FINGERPRINTS["get_llm_pos_ids_for_vision"])
    windowed = contains(module, path, _PASSES_THE_WINDOW)
    inputs = "input_ids, attention_mask, image_grid_thw, video_grid_thw, second_per_grids, audio_seqlens"
    splice(
        module,
        path,
        fingerprint=FINGERPRINTS["timed get_rope_index"],
        guard=f"_found := find_positions(self, {inputs}, use_audio_in_video)",
        fused="return _found",
        helpers={"find_positions": partial(_by_time, module, windowed)},
    )


def _refuse_rounded_ids(model: Modeling) -> None:
    """Qwen3-Omni's ids are floats, and must reach the rotary embedding unrounded."""
    rewrite(
        model.module,
        model.forward("rotary_embedding"),
        template="refuse_rounded(position_ids)\n...",
        helpers={"refuse_rounded": _refuse_rounded},
    )


def _refuse_rounded(ids: Tensor) -> None:
    if ids.dtype in _HALVES:
        raise ValueError(
            f"accel: position_ids arrived as {ids.dtype}, which has rounded them. FSDP2 and DeepSpeed cast every "
            "floating-point input. Use the position ids from accel.batching, which are not cast, or set "
            "cast_forward_inputs=False in FSDP2"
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
        return counted.expand(3, -1, -1).as_subclass(mrope.Unrounded), deltas
    if getattr(seconds, "dtype", None) in _HALVES:  # not an error, as casting all the inputs is common practice
        warn_once(
            f"video_second_per_grid arrived as {seconds.dtype}, which may have rounded the positions of the videos. "
            "Keep it in fp32, or under FSDP2 pass the position ids from accel.batching.position_ids"
        )

    config = model.config
    tokens = ids.cpu()
    real = mask.cpu() == 1
    has_sound = (tokens[:, :-1] == config.vision_start_token_id) & (tokens[:, 1:] == config.audio_start_token_id)
    image_grids, video_grids, seconds_per_grid = _as_list(images), _as_list(videos), _as_list(seconds)
    with_sound = len(video_grids) if audio_in_video else 0
    if not real.any(1).all():
        note_refusal(_NAME, Refusal("unsupported", "a sequence of the batch", "contains only padding"))
        return None
    if has_sound.sum() != with_sound or len(seconds_per_grid) != len(video_grids):
        note_refusal(
            _NAME, Refusal("unsupported", "the videos", "do not match use_audio_in_video or video_second_per_grid")
        )
        return None
    audios = []
    if frames is not None:
        window = [config.audio_config.n_window] if windowed else []
        audios = upstream._get_feat_extract_output_lengths(_VF.as_tensor(frames).cpu(), *window).tolist()
    try:
        found = mrope.timed_positions(config, tokens, real, image_grids, video_grids, seconds_per_grid, audios)
    except mrope.Irregular:
        note_refusal(_NAME, _UNPAIRED)
        return None
    deltas = (found.amax((0, 2)) + 1 - real.sum(1)).unsqueeze(1)
    return found.to(ids.device).as_subclass(mrope.Unrounded), deltas.to(ids.device)


def _as_list(values: Any) -> list[Any]:
    return [] if values is None else _VF.as_tensor(values).tolist()


def _applies(ids: Any, mask: Any, *grids: Tensor | None) -> bool:
    given = [grid for grid in grids if grid is not None]
    if not (given and can_read(ids) and ids.dim() == 2 and ids.numel()):
        return False
    if not all(isinstance(each, Tensor) for each in (*given, ids if mask is None else mask)):
        note_refusal(_NAME, Refusal("unsupported", "an argument of get_rope_index", "is not a tensor"))
        return False
    return mask is None or mask.shape == ids.shape


def _by_token_types(
    model: Any, ids: Tensor, mask: Tensor | None, images: Tensor, videos: Tensor, types: Tensor
) -> Found:
    if not (_applies(ids, mask, images, videos) and can_read(types) and types.shape == ids.shape):
        return None
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
    found = mrope.positions(types.to(ids), real, images, videos, model.config.vision_config.spatial_merge_size)
    position_ids = found.ids.to(ids.dtype)
    deltas = found.following - real.sum(1, keepdim=True)
    if not found.is_regular:  # the one read, after all the launches
        note_refusal(_NAME, _UNPAIRED)
        return None
    return position_ids, deltas


def _by_token_ids(padding: int, model: Any, ids: Tensor, mask: Tensor | None, images: Tensor, videos: Tensor) -> Found:
    if not _applies(ids, mask, images, videos):
        return None
    config = model.config
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) == 1
    types = mrope.IMAGE * (ids == config.image_token_id) + mrope.VIDEO * (ids == config.video_token_id)
    found = mrope.positions(types, real, images, videos, config.vision_config.spatial_merge_size)
    announced = pad(((ids == config.vision_start_token_id) & real)[:, :-1], (1, 0))
    is_regular = found.is_regular & (announced == found.starts).all()
    position_ids = found.ids.masked_fill(~real, padding).to(ids.dtype)
    deltas = found.following - ids.shape[1]
    if not is_regular:
        note_refusal(_NAME, _UNPAIRED)
        return None
    return position_ids, deltas


PATCHES = [*per_family(_NAME, _vectorise)]
