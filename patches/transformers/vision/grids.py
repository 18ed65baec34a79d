"""The image grids cross to the host once, and upstream's own index code then runs there.

Each read of a device tensor makes the host wait, and stock makes three in every vision block. The copy is a note
on an alias of the grids that ends with the forward. This can go once transformers keeps the grids on the host.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from accel._internal import can_read, note_on, package_of, send, with_note
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import reroute, rewrite, splice

# What makes indices from the grids, in one release or another. Each takes them first.
_READERS = [
    "get_vision_interpolation_indices_and_weights",
    "get_vision_bilinear_indices_and_weights",
    "get_vision_position_ids",
    "get_vision_attention_seqlens",
    "get_vision_cu_seqlens",
    "get_vision_window_index",
    "self.fast_pos_embed_interpolate",
    "self.rot_pos_emb",
]


def with_host_copy(tensor: Any) -> Any:
    if not can_read(tensor) or note_on(tensor, "host copy") is not None:
        return tensor
    return with_note(tensor, "host copy", tensor.cpu())


def has_host_copy(tensor: Any) -> bool:
    return can_read(tensor) and note_on(tensor, "host copy") is not None


def on_host(tensor: Any) -> Any:
    """The copy, or else the tensor itself, for stock to read."""
    return note_on(tensor, "host copy") if has_host_copy(tensor) else tensor


def send_with_host_copy(device: torch.device, result: Tensor) -> Tensor:
    if not (can_read(result) and result.is_cpu) or result.requires_grad:
        return result
    return with_note(send(result, device), "host copy", result)


def _read_and_keep(reader: Callable[..., Any], grids: Tensor, *args: Any, **options: Any) -> Any:
    """For a reader whose results stock leaves on the host."""
    if can_read(grids) and package_of(getattr(reader, "__func__", reader)) != "transformers":
        return reader(grids, *args, **options)  # verl's, for one, makes its tensors where the grids are
    return reader(on_host(with_host_copy(grids)), *args, **options)


def _read_and_send(reader: Callable[..., Any], grids: Tensor, *args: Any, **options: Any) -> Any:
    results = _read_and_keep(reader, grids, *args, **options)
    return tree_map_only(Tensor, partial(send_with_host_copy, grids.device), results) if can_read(grids) else results


def _copy_on_entry(medium: str, pixels: str, model: Modeling) -> None:
    rewrite(
        model.module,
        f"{model.name('body')}.get_{medium}_features",
        pattern=f"{pixels} = {pixels}.type(self.visual.dtype)",
        template=f"{medium}_grid_thw = with_host_copy({medium}_grid_thw)\n...",
        helpers={"with_host_copy": with_host_copy},
        optional=medium == "video",  # some families hand their videos to the method for images
    )


def _split_by_the_copy(medium: str, model: Modeling) -> None:
    splice(
        model.module,
        f"{model.name('body')}.get_{medium}_features",
        pattern="SIZES = (GRIDS.prod(-1) // self.visual.spatial_merge_size ** 2).tolist()",
        guard="has_host_copy(GRIDS)",
        fused="SIZES = token_counts(GRIDS, self.visual.spatial_merge_size)",
        helpers={"has_host_copy": has_host_copy, "token_counts": _token_counts},
        optional=True,  # only some releases split the features by image
    )


def _token_counts(grids: Tensor, merge_size: int) -> list[int]:
    patches: Tensor = on_host(grids).prod(-1)
    return (patches // merge_size**2).tolist()


def _index_on_host(model: Modeling) -> None:
    readers = dict.fromkeys(_READERS, _read_and_send) | {"self.get_window_index": _read_and_keep}
    reroute(model.module, model.forward("tower"), readers)


def _cu_seqlens_on_host(model: Modeling) -> None:
    splice(
        model.module,
        model.forward("tower"),
        pattern="""
            CU_SEQLENS = torch.repeat_interleave(GRIDS[:, 1] * GRIDS[:, 2], GRIDS[:, 0]).cumsum(
                dim=0, dtype=GRIDS.dtype if torch.jit.is_tracing() else torch.int32
            )
            CU_SEQLENS = F.pad(CU_SEQLENS, (1, 0), value=0)
        """,
        guard="can_read(GRIDS)",
        fused="CU_SEQLENS = cu_seqlens_of(GRIDS)",
        helpers={"can_read": can_read, "cu_seqlens_of": _cu_seqlens_of},
        optional=True,  # only some releases work them out in line
    )


def _cu_seqlens_of(grids: Tensor) -> Tensor:
    """Each frame is a sequence."""
    frames, height, width = on_host(with_host_copy(grids)).unbind(1)
    ends = torch.repeat_interleave(height * width, frames).cumsum(0, dtype=torch.int32)
    return send_with_host_copy(grids.device, pad(ends, (1, 0)))


def _copy_window_cu_seqlens(model: Modeling) -> None:
    rewrite(
        model.module,
        model.forward("tower"),
        pattern="CU_SEQLENS = torch.unique_consecutive(CU_SEQLENS)",
        template="...\nCU_SEQLENS = with_host_copy(CU_SEQLENS)",
        helpers={"with_host_copy": with_host_copy},
        optional=True,
    )


def _lengths_from_the_copy(model: Modeling) -> None:
    splice(
        model.module,
        model.forward("vision_attention"),
        pattern="lengths = CU_SEQLENS[1:] - CU_SEQLENS[:-1]",
        guard="has_host_copy(CU_SEQLENS)",
        fused="lengths = lengths_on_host(CU_SEQLENS)",
        helpers={"has_host_copy": has_host_copy, "lengths_on_host": _lengths_on_host},
    )


def _lengths_on_host(cu_seqlens: Tensor) -> Tensor:
    copy: Tensor = on_host(cu_seqlens)
    return copy[1:] - copy[:-1]


_SPLICERS: list[Callable[[Modeling], None]] = [
    partial(_copy_on_entry, "image", "pixel_values"),
    partial(_copy_on_entry, "video", "pixel_values_videos"),
    partial(_split_by_the_copy, "image"),
    partial(_split_by_the_copy, "video"),
    _index_on_host,
    _cu_seqlens_on_host,
    _copy_window_cu_seqlens,
    _lengths_from_the_copy,
]
PATCHES = [*per_family("vision_grids", *_SPLICERS)]
