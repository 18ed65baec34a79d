"""mRoPE's position ids with one read of the device. This can go once transformers stops looping over pictures."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from accel import _mrope
from accel._context import can_read
from accel._log import note_fallback
from accel._source import definition, fingerprint, locate, recognise
from accel._splice import Splice, splice
from accel.patches.families import Family

# By fingerprint, the releases that find pictures by token ids, and the position that each gives to padding.
_BY_TOKEN_IDS = {"dd5aa93b1e50": 1, "a3a260bfef95": 0}
_BY_TOKEN_TYPES = "e202aced398c e3bc2bb7ba13 e45e854ca3c3"
_OF_ONE_PICTURE = "2ed00521c565 c81dafa49b9e 647424378473 4ff3fc64d90c"
Found = tuple[Tensor, Tensor] | None


def vectorise(family: Family, module: ModuleType) -> Splice:
    path = f"{family.body}.get_rope_index"
    inputs = "self, input_ids, attention_mask, image_grid_thw, video_grid_thw"
    if (padding := _BY_TOKEN_IDS.get(fingerprint(definition(locate(module, path))))) is not None:
        known, find = " ".join(_BY_TOKEN_IDS), partial(_by_token_ids, padding)
    else:
        stock = recognise(module, f"{family.body}.get_vision_position_ids", _OF_ONE_PICTURE)
        known, find, inputs = _BY_TOKEN_TYPES, partial(_by_token_types, stock), f"{inputs}, mm_token_type_ids"
    guard = f"_found := find_positions({inputs})"
    return splice(module, path, fingerprint=known, guard=guard, fused="return _found", helpers={"find_positions": find})


def _applies(ids: Any, mask: Any, *grids: Tensor | None) -> bool:
    fits = can_read(ids) and ids.dim() == 2 and ids.numel() and (mask is None or mask.shape == ids.shape)
    return bool(fits and any(grid is not None for grid in grids))


def _by_token_types(
    stock: object, model: Any, ids: Tensor, mask: Tensor | None, images: Tensor, videos: Tensor, types: Tensor
) -> Found:
    if not (_applies(ids, mask, images, videos) and can_read(types) and types.shape == ids.shape):
        return None
    if getattr(model.get_vision_position_ids, "__func__", None) is not stock:
        return _stepped_aside("get_vision_position_ids has been replaced")
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
    found = _mrope.positions(types.to(ids), real, images, videos, model.config.vision_config.spatial_merge_size)
    return _if_regular(found.is_regular, found.ids.to(ids.dtype), found.following - real.sum(1, keepdim=True))


def _by_token_ids(padding: int, model: Any, ids: Tensor, mask: Tensor | None, images: Tensor, videos: Tensor) -> Found:
    if not _applies(ids, mask, images, videos):
        return None
    config, real = model.config, torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) == 1
    types = _mrope.IMAGE * (ids == config.image_token_id) + _mrope.VIDEO * (ids == config.video_token_id)
    found = _mrope.positions(types, real, images, videos, config.vision_config.spatial_merge_size)
    announced = pad(((ids == config.vision_start_token_id) & real)[:, :-1], (1, 0))
    is_regular = found.is_regular & (announced == found.starts).all()
    return _if_regular(is_regular, found.ids.masked_fill(~real, padding).to(ids.dtype), found.following - ids.shape[1])


def _if_regular(is_regular: Tensor, ids: Tensor, deltas: Tensor) -> Found:
    return (ids, deltas) if is_regular else _stepped_aside("the placeholders and the grids do not pair off")


def _stepped_aside(reason: str) -> Found:
    note_fallback("get_rope_index", "", reason)
    return None
