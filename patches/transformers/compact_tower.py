"""`compact=True`: equal images and videos go through the vision tower once, whatever text they stand in."""

import threading
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from accel._compact._images import Media, first_equals, rows_among_distinct
from accel._compact._record import totals
from accel._compact._rows import gather
from accel._dispatch._context import can_read
from accel._models._families import Family
from accel._splicing._skipped import stepped_aside
from accel._splicing._splice import Splice, calls, prepend, reroute
from accel._support._runtime import send
from accel.patches.transformers.callees import text_model_call
from accel.patches.transformers.compact_guards import why_tower_is_stock
from accel.patches.transformers.grids import on_host, send_with_host_copy, with_host_copy
from accel.patches.transformers.splicers import Splicer, Undo, nothing_to_undo


@dataclass
class _Videos:
    """Those of a forward that has images too. The two are compared in one go, so that the host waits once."""

    given: Media
    version: int
    firsts: list[int] | None = None
    cast: Tensor | None = None
    """What the tower is about to get, if that is the given pixels in its dtype."""


class _Current(threading.local):
    features: list[Tensor] | None = None
    videos: _Videos | None = None


_current = _Current()


def begin_recording() -> list[Tensor]:
    """The list gets a tensor for each call of the tower: for each of its tokens, the one that was computed for it."""
    _current.features = []
    return _current.features


def end_recording() -> None:
    _current.features = _current.videos = None


def _media(pixels: Tensor, grid_thw: Tensor) -> Media:
    return Media(pixels, list(map(tuple, on_host(grid_thw).tolist())))


def _note_videos(images: Any, pixels: Any, grid_thw: Any) -> Any:
    """Returns the grids with their host copy, which is then not made again."""
    if is_dynamo_compiling():
        return grid_thw
    _current.videos = None
    # An inference tensor keeps no count of writes.
    if can_read(images) and can_read(pixels) and can_read(grid_thw) and not pixels.is_inference():
        videos = _media(pixels, grid_thw := with_host_copy(grid_thw))
        if videos.groups and len(pixels) == sum(videos.patches) and pixels.device == images.device:
            _current.videos = _Videos(videos, pixels._version)
    return grid_thw


def _follow_cast(cast: Any, dtype: torch.dtype) -> Any:
    """Only pixels that nothing has replaced or written to since can go by the earlier comparison."""
    pixels = cast(dtype)
    if not is_dynamo_compiling() and (videos := _current.videos):
        is_same = cast.__self__ is videos.given.pixels and videos.given.pixels._version == videos.version
        videos.cast = pixels if is_same else None
    return pixels


def _compare(media: Media) -> list[int]:
    videos = _current.videos
    if videos and videos.firsts is None and videos.cast is None:
        firsts, videos.firsts = first_equals(media, videos.given)
        return firsts
    if videos and videos.firsts and videos.cast is media.pixels and videos.given.grids == media.grids:
        return videos.firsts
    return first_equals(media)[0]


def _see_each_once(tower: Any, pixels: Tensor, *, grid_thw: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling() or not (can_read(pixels) and can_read(grid_thw)):
        return tower(pixels, grid_thw=grid_thw, **options)
    media = _media(pixels, grid_thw)
    grids, patches, firsts = media.grids, media.patches, list(range(len(media.grids)))
    if media.groups:
        if reason := why_tower_is_stock(tower, pixels, sum(patches), options):
            stepped_aside("compact", f"{reason}, so it sees every image")
        else:
            firsts = _compare(media)
    distinct = sorted(set(firsts))
    totals.update(patches=sum(patches), shared_patches=sum(patches) - sum(patches[each] for each in distinct))
    of_tokens = rows_among_distinct(firsts, [count // tower.spatial_merge_size**2 for count in patches])
    if _current.features is not None:
        _current.features.append(of_tokens)
    if len(distinct) == len(grids):
        return tower(pixels, grid_thw=grid_thw, **options)

    items, kept_grids = pixels.split(patches), torch.tensor([grids[each] for each in distinct], device="cpu")
    kept = torch.cat([items[each] for each in distinct])
    output = tower(kept, grid_thw=send_with_host_copy(grid_thw.device, kept_grids.to(grid_thw.dtype)), **options)
    # An output has a row for each patch, or else for each token.
    of_patches, of_tokens = (send(rows, pixels.device) for rows in (rows_among_distinct(firsts, patches), of_tokens))
    spread = partial(tree_map_only, Tensor, lambda t: gather(t, of_patches if len(t) == len(kept) else of_tokens))
    if isinstance(output, tuple):  # transformers 4
        return spread(output)
    for name, value in list(output.items()):
        output[name] = spread(value)
    return output


def _reroute(medium: str, family: Family, module: ModuleType) -> Undo:
    path = f"{family.name('body', module)}.get_{medium}_features"
    if medium == "video" and not calls(module, path, "self.visual"):
        return nothing_to_undo  # this family hands its videos to the method for images
    casts = dict.fromkeys(["pixel_values.type", "pixel_values_videos.type"], _follow_cast)
    return reroute(module, path, {"self.visual": _see_each_once, **casts})


def _watch_the_videos(family: Family, module: ModuleType) -> Splice:
    path, _ = text_model_call(family, module)
    statement = "video_grid_thw = note_videos(pixel_values, pixel_values_videos, video_grid_thw)"
    return prepend(module, path, statement, {"note_videos": _note_videos})


SPLICERS: list[Splicer] = [partial(_reroute, "image"), partial(_reroute, "video"), _watch_the_videos]
