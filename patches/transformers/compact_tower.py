"""`compact=True`: equal images and videos go through the vision tower once, whatever text they stand in."""

import threading
from collections.abc import Mapping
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
from accel._splicing._patching import applied
from accel._splicing._skipped import stepped_aside
from accel._splicing._source import locate
from accel._splicing._splice import Splice, calls, prepend, reroute
from accel._support._log import has_run
from accel._support._runtime import send
from accel.patches.transformers.callees import text_model_call
from accel.patches.transformers.compact_guards import why_tower_is_stock
from accel.patches.transformers.grids import on_host, send_with_host_copy, with_host_copy
from accel.patches.transformers.splicers import Splicer, Undo, nothing_to_undo


class _Current(threading.local):
    features: list[Tensor] | None = None


_current = _Current()


def begin_recording() -> list[Tensor]:
    """The list gets a tensor for each call of the tower: for each of its tokens, the one that was computed for it."""
    _current.features = []
    return _current.features


def end_recording() -> None:
    _current.features = None


def _media(pixels: Tensor, grid_thw: Tensor) -> Media:
    return Media(pixels.detach(), list(map(tuple, on_host(grid_thw).tolist())))


def _compare_both(
    encoders: Mapping[str, object], body: Any, images: Any, image_grids: Any, videos: Any, video_grids: Any
) -> tuple[Any, Any]:
    """So that the host waits once for images and videos. Each result hangs on an alias of the grids."""
    if not all(map(can_read, (images, image_grids, videos, video_grids))) or images.device != videos.device:
        return image_grids, video_grids
    # A wrapper could change the pixels on their way, and `mixed_batches` joins the two for one call of the tower.
    is_wrapped = any(getattr(getattr(body, name), "__func__", None) is not stock for name, stock in encoders.items())
    if is_wrapped or any(patch.name == "mixed_batches" for patch in applied()):
        return image_grids, video_grids
    aliases = [with_host_copy(grids[...]) for grids in (image_grids, video_grids)]
    media = list(map(_media, (images, videos), aliases))
    if all(each.groups and len(each.pixels) == sum(each.patches) for each in media):
        for alias, firsts in zip(aliases, first_equals(*media), strict=True):
            alias.accel_firsts = firsts
    return aliases[0], aliases[1]


def _see_each_once(tower: Any, pixels: Tensor, *, grid_thw: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling() or not (can_read(pixels) and can_read(grid_thw)):
        return tower(pixels, grid_thw=grid_thw, **options)
    media = _media(pixels, grid_thw)
    grids, patches, firsts = media.grids, media.patches, list(range(len(media.grids)))
    if media.groups:
        if reason := why_tower_is_stock(tower, pixels, sum(patches), options):
            stepped_aside("compact", f"{reason}, so it sees every image")
        else:
            firsts = getattr(grid_thw, "accel_firsts", None) or first_equals(media)[0]
    distinct = sorted(set(firsts))
    totals.update(patches=sum(patches), shared_patches=sum(patches) - sum(patches[each] for each in distinct))
    of_tokens = rows_among_distinct(firsts, [count // tower.spatial_merge_size**2 for count in patches])
    if _current.features is not None:
        _current.features.append(of_tokens)
    if len(distinct) == len(grids):
        return tower(pixels, grid_thw=grid_thw, **options)

    has_run.add("compact")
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
    return reroute(module, path, {"self.visual": _see_each_once})


def _compare_on_entry(family: Family, module: ModuleType) -> Splice:
    body, names = family.name("body", module), ("get_image_features", "get_video_features")
    for name in names:
        locate(module, f"{body}.{name}")  # which raises unless it is upstream's
    encoders = {name: getattr(getattr(module, body), name) for name in names}
    return prepend(
        module,
        text_model_call(family, module)[0],
        "image_grid_thw, video_grid_thw = compare_both("
        "self, pixel_values, image_grid_thw, pixel_values_videos, video_grid_thw)",
        {"compare_both": partial(_compare_both, encoders)},
    )


SPLICERS: list[Splicer] = [partial(_reroute, "image"), partial(_reroute, "video"), _compare_on_entry]
