"""Equal images and videos go through the vision tower once, whatever text they stand in."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import _VF, Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from accel._internal import can_read, current, is_on, locate, note_on, note_run, record, send, with_note
from accel.patches.transformers.calls import Sources
from accel.patches.transformers.compact.guards import why_not_the_pixels, why_not_the_tower
from accel.patches.transformers.compact.images import Media, first_equals, rows_among_distinct
from accel.patches.transformers.compact.outputs import Name, Outputs
from accel.patches.transformers.compact.returned import Returned, Spread
from accel.patches.transformers.compact.rows import gather
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.vision.grids import on_host, send_with_host_copy, with_host_copy
from accel.plugin import note_refusal, reroute, rewrite


def _media(pixels: Tensor, grid_thw: Tensor) -> Media:
    return Media(pixels.detach(), list(map(tuple, on_host(grid_thw).tolist())))


def _compare_both(
    encoders: Mapping[str, object], body: Any, images: Any, image_grids: Any, videos: Any, video_grids: Any
) -> tuple[Any, Any]:
    """So that the host waits once for images and videos. Each result is a note on an alias of the grids."""
    if not all(map(can_read, (images, image_grids, videos, video_grids))) or images.device != videos.device:
        return image_grids, video_grids
    # A wrapper could change the pixels on their way, and `mixed_batches` joins the two for one call of the tower.
    is_wrapped = any(getattr(getattr(body, name), "__func__", None) is not stock for name, stock in encoders.items())
    if is_wrapped or is_on("mixed_batches"):
        return image_grids, video_grids
    aliases = [with_host_copy(grids[...]) for grids in (image_grids, video_grids)]
    media = list(map(_media, (images, videos), aliases))
    if all(each.groups and len(each.pixels) == sum(each.patches) for each in media):
        aliases = [with_note(alias, "firsts", each) for alias, each in zip(aliases, first_equals(*media), strict=True)]
    return aliases[0], aliases[1]


def call_once_for_each(tower: Any, pixels: Tensor, *, grid_thw: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling() or not (can_read(pixels) and can_read(grid_thw)):
        return tower(pixels, grid_thw=grid_thw, **options)
    media = _media(pixels, grid_thw)
    grids, patches, firsts = media.grids, media.patches, list(range(len(media.grids)))
    if media.groups:
        refusal = why_not_the_pixels(tower, pixels, sum(patches), options) or why_not_the_tower(tower)
        if not note_refusal("compact", refusal):
            firsts = note_on(grid_thw, "firsts") or first_equals(media)[0]
    distinct = sorted(set(firsts))
    shared = sum(patches) - sum(patches[each] for each in distinct)
    record.counters["compact"].update(patches=sum(patches), shared_patches=shared)
    of_tokens = rows_among_distinct(firsts, [count // tower.spatial_merge_size**2 for count in patches])
    if sources := current(Sources):
        sources.features.append(of_tokens)
    if len(distinct) == len(grids):
        return tower(pixels, grid_thw=grid_thw, **options)

    note_run("compact")
    items, kept_grids = pixels.split(patches), torch.tensor([grids[each] for each in distinct], device="cpu")
    kept = _VF.cat([items[each] for each in distinct])
    output = tower(kept, grid_thw=send_with_host_copy(grid_thw.device, kept_grids.to(grid_thw.dtype)), **options)
    # An output has a row for each patch, or else for each token.
    of_patches, of_tokens = (send(rows, pixels.device) for rows in (rows_among_distinct(firsts, patches), of_tokens))
    if isinstance(output, Tensor | tuple):  # transformers 4, which returns only what the text model takes
        return tree_map_only(Tensor, lambda t: gather(t, of_tokens), output)
    outputs = Outputs(output)
    spread: Spread = partial(_spread, of_patches, of_tokens, len(kept))
    if outputs.count_with_gradients():
        returned = Returned(tower, _run_as_stock, {"grid_thw": grid_thw, **options}, [pixels], pixels.device)
        spread = returned.linking(outputs.tensors, spread)
    outputs.replace(spread)
    return output


def _spread(of_patches: Tensor, of_tokens: Tensor, patches: int, _: Name, tensor: Tensor) -> Tensor:
    return gather(tensor, of_patches if len(tensor) == patches else of_tokens)


def _run_as_stock(tower: Any, options: Mapping[str, Any], pixels: Tensor) -> dict[Name, Tensor]:
    return Outputs(tower(pixels, **options)).tensors


def see_each_once(model: Modeling, _: str) -> None:
    body, helpers = model.name("body"), {"self.visual": call_once_for_each}
    reroute(model.module, f"{body}.get_image_features", helpers)
    # Some families hand their videos to the method for images.
    reroute(model.module, f"{body}.get_video_features", helpers, optional=True)


def compare_on_entry(model: Modeling, _: str) -> None:
    names = "get_image_features", "get_video_features"
    for name in names:
        locate(model.module, f"{model.name('body')}.{name}")  # which raises unless it is upstream's
    rewrite(
        model.module,
        model.text_model_call()[0],
        template="""
            image_grid_thw, video_grid_thw = compare_both(
                self, pixel_values, image_grid_thw, pixel_values_videos, video_grid_thw
            )
            ...
        """,
        helpers={"compare_both": partial(_compare_both, {name: getattr(model.kind("body"), name) for name in names})},
    )
