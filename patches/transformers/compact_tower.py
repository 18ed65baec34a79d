"""`compact=True`: equal images and videos go through the vision tower once, whatever text they stand in."""

import math
import threading
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from accel._compact._images import Grid, first_equals, rows_among_distinct
from accel._compact._record import totals
from accel._compact._rows import gather
from accel._dispatch._context import can_read
from accel._models._families import Family
from accel._splicing._skipped import stepped_aside
from accel._splicing._splice import calls, reroute
from accel._support._runtime import send
from accel.patches.transformers.compact_guards import why_tower_is_stock
from accel.patches.transformers.grids import on_host, send_with_host_copy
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


def _see_each_once(tower: Any, pixels: Tensor, *, grid_thw: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling() or not (can_read(pixels) and can_read(grid_thw)):
        return tower(pixels, grid_thw=grid_thw, **options)
    grids: list[Grid] = list(map(tuple, on_host(grid_thw).tolist()))
    patches, firsts = list(map(math.prod, grids)), list(range(len(grids)))
    if len(set(grids)) < len(grids):
        if reason := why_tower_is_stock(tower, pixels, sum(patches), options):
            stepped_aside("compact", f"{reason}, so it sees every image")
        else:
            firsts = first_equals(pixels, grids)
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
    return reroute(module, path, {"self.visual": _see_each_once})


SPLICERS: list[Splicer] = [partial(_reroute, "image"), partial(_reroute, "video")]
