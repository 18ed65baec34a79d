"""The image grids cross to the host once, and upstream's own index code then runs there.

Each read of a device tensor makes the host wait, and stock makes three in every vision block. The copy hangs on
an alias of the grids that ends with the forward. This can go once transformers keeps the grids on the host.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from accel._dispatch._context import can_read
from accel._splicing._source import is_upstreams
from accel._splicing._splice import contains, reroute, rewrite, rewrite_if_present, splice
from accel._support._runtime import send
from accel.patches.transformers.splicers import On, Undo, nothing_to_undo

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
    if not can_read(tensor) or hasattr(tensor, "accel_host_copy"):
        return tensor
    alias = tensor[...]  # the caller may refill the original
    alias.accel_host_copy = tensor.cpu()
    return alias


def _has_host_copy(tensor: Any) -> bool:
    return can_read(tensor) and hasattr(tensor, "accel_host_copy")


def on_host(tensor: Any) -> Any:
    """The copy, or else the tensor itself, for stock to read."""
    return tensor.accel_host_copy if _has_host_copy(tensor) else tensor


def send_with_host_copy(device: torch.device, result: Tensor) -> Tensor:
    if not (can_read(result) and result.is_cpu) or result.requires_grad:
        return result
    sent: Any = send(result, device)[...]
    sent.accel_host_copy = result
    return sent  # type: ignore[no-any-return]


def _read_and_keep(reader: Callable[..., Any], grids: Tensor, *args: Any, **options: Any) -> Any:
    """For a reader whose results stock leaves on the host."""
    if can_read(grids) and not is_upstreams(getattr(reader, "__func__", reader), "transformers"):
        return reader(grids, *args, **options)  # verl's, for one, makes its tensors where the grids are
    return reader(on_host(with_host_copy(grids)), *args, **options)


def _read_and_send(reader: Callable[..., Any], grids: Tensor, *args: Any, **options: Any) -> Any:
    results = _read_and_keep(reader, grids, *args, **options)
    return tree_map_only(Tensor, partial(send_with_host_copy, grids.device), results) if can_read(grids) else results


def _copy_on_entry(medium: str, pixels: str, body: str, module: ModuleType) -> Undo:
    path = f"{body}.get_{medium}_features"
    pattern = f"{pixels} = {pixels}.type(self.visual.dtype)"
    if medium == "video" and not contains(module, path, pattern):
        return nothing_to_undo  # this family hands its videos to the method for images
    return rewrite(
        module,
        path,
        pattern=pattern,
        template=f"""
            {medium}_grid_thw = with_host_copy({medium}_grid_thw)
            ...
        """,
        helpers={"with_host_copy": with_host_copy},
    )


def _split_by_the_copy(medium: str, body: str, module: ModuleType) -> Undo:
    """For the releases that split the features by image."""
    path = f"{body}.get_{medium}_features"
    pattern = "SIZES = (GRIDS.prod(-1) // self.visual.spatial_merge_size ** 2).tolist()"
    if not contains(module, path, pattern):
        return nothing_to_undo
    return splice(
        module,
        path,
        pattern=pattern,
        guard="has_host_copy(GRIDS)",
        fused="SIZES = token_counts(GRIDS, self.visual.spatial_merge_size)",
        helpers={"has_host_copy": _has_host_copy, "token_counts": _token_counts},
    )


def _token_counts(grids: Tensor, merge_size: int) -> list[int]:
    patches: Tensor = on_host(grids).prod(-1)
    return (patches // merge_size**2).tolist()


def _index_on_host(tower: str, module: ModuleType) -> Undo:
    readers = dict.fromkeys(_READERS, _read_and_send) | {"self.get_window_index": _read_and_keep}
    return reroute(module, f"{tower}.forward", readers)


def _cu_seqlens_on_host(tower: str, module: ModuleType) -> Undo:
    """For the releases that work them out in line."""
    path = f"{tower}.forward"
    pattern = """
        CU_SEQLENS = torch.repeat_interleave(GRIDS[:, 1] * GRIDS[:, 2], GRIDS[:, 0]).cumsum(
            dim=0, dtype=GRIDS.dtype if torch.jit.is_tracing() else torch.int32
        )
        CU_SEQLENS = F.pad(CU_SEQLENS, (1, 0), value=0)
    """
    if not contains(module, path, pattern):
        return nothing_to_undo
    return splice(
        module,
        path,
        pattern=pattern,
        guard="can_read(GRIDS)",
        fused="CU_SEQLENS = cu_seqlens_of(GRIDS)",
        helpers={"can_read": can_read, "cu_seqlens_of": _cu_seqlens_of},
    )


def _cu_seqlens_of(grids: Tensor) -> Tensor:
    """Each frame is a sequence."""
    frames, height, width = on_host(with_host_copy(grids)).unbind(1)
    ends = torch.repeat_interleave(height * width, frames).cumsum(0, dtype=torch.int32)
    return send_with_host_copy(grids.device, pad(ends, (1, 0)))


def _copy_window_cu_seqlens(tower: str, module: ModuleType) -> Undo:
    return rewrite_if_present(
        module,
        f"{tower}.forward",
        pattern="CU_SEQLENS = torch.unique_consecutive(CU_SEQLENS)",
        template="""
            ...
            CU_SEQLENS = with_host_copy(CU_SEQLENS)
        """,
        helpers={"with_host_copy": with_host_copy},
    )


def _lengths_from_the_copy(attention: str, module: ModuleType) -> Undo:
    return splice(
        module,
        f"{attention}.forward",
        pattern="lengths = CU_SEQLENS[1:] - CU_SEQLENS[:-1]",
        guard="has_host_copy(CU_SEQLENS)",
        fused="lengths = lengths_on_host(CU_SEQLENS)",
        helpers={"has_host_copy": _has_host_copy, "lengths_on_host": _lengths_on_host},
    )


def _lengths_on_host(cu_seqlens: Tensor) -> Tensor:
    copy: Tensor = on_host(cu_seqlens)
    return copy[1:] - copy[:-1]


SPLICERS = [
    On("body", partial(_copy_on_entry, "image", "pixel_values")),
    On("body", partial(_copy_on_entry, "video", "pixel_values_videos")),
    On("body", partial(_split_by_the_copy, "image")),
    On("body", partial(_split_by_the_copy, "video")),
    On("tower", _index_on_host),
    On("tower", _cu_seqlens_on_host),
    On("tower", _copy_window_cu_seqlens),
    On("vision_attention", _lengths_from_the_copy),
]
