"""The image grids cross to the host once, and upstream's own index code then runs there.

Each read of a device tensor makes the host wait, and stock makes three in every vision block. The copy hangs on
an alias of the grids that ends with the forward. This can go once transformers keeps the grids on the host.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from accel._context import can_read
from accel._splice import Splice, reroute, rewrite
from accel.patches.families import Family

# What makes indices from the grids, in one release or another. Each takes them first.
_READERS = [
    "get_vision_interpolation_indices_and_weights",
    "get_vision_bilinear_indices_and_weights",
    "get_vision_position_ids",
    "get_vision_attention_seqlens",
    "get_vision_cu_seqlens",
    "self.fast_pos_embed_interpolate",
    "self.rot_pos_emb",
]


def _with_host_copy(tensor: Any) -> Any:
    if not can_read(tensor) or hasattr(tensor, "accel_host_copy"):
        return tensor
    alias = tensor[...]  # the caller may refill the original
    alias.accel_host_copy = tensor.cpu()
    return alias


def _on_host(tensor: Any) -> Any:
    """The copy, or else the tensor itself, for stock to read."""
    return getattr(tensor, "accel_host_copy", tensor) if can_read(tensor) else tensor


def _read_on_host(reader: Callable[..., Any], grids: Tensor, *args: Any, **options: Any) -> Any:
    if not can_read(grids):
        return reader(grids, *args, **options)

    def send(result: Tensor) -> Tensor:
        if not result.is_cpu or result.requires_grad:
            return result
        # From memory that is not pinned, the copy would wait for the device after all.
        pin = torch.accelerator.current_accelerator() == torch.device(grids.device.type) and not grids.is_cpu
        sent: Any = (result.pin_memory() if pin else result).to(grids.device, non_blocking=True)[...]
        sent.accel_host_copy = result
        return sent  # type: ignore[no-any-return]

    return tree_map_only(Tensor, send, reader(_on_host(_with_host_copy(grids)), *args, **options))


def _copy_on_entry(family: Family, module: ModuleType) -> Splice:
    return rewrite(
        module,
        f"{family.body}.get_image_features",
        pattern="pixel_values = pixel_values.type(self.visual.dtype)",
        template="image_grid_thw = with_host_copy(image_grid_thw); ...",
        helpers={"with_host_copy": _with_host_copy},
    )


def _split_by_the_copy(family: Family, module: ModuleType) -> Splice:
    return rewrite(
        module,
        f"{family.body}.get_image_features",
        pattern="SIZES = (GRIDS.prod(-1) // self.visual.spatial_merge_size ** 2).tolist()",
        template="_grids, GRIDS = GRIDS, on_host(GRIDS); ...; GRIDS = _grids",
        helpers={"on_host": _on_host},
    )


def _index_on_host(family: Family, module: ModuleType) -> Splice:
    return reroute(module, f"{family.vision}Model.forward", dict.fromkeys(_READERS, _read_on_host))


def _copy_offsets(family: Family, module: ModuleType) -> Splice:
    """For the releases that work them out in line, on the device."""
    return rewrite(
        module,
        f"{family.vision}Model.forward",
        pattern="deepstack_feature_lists = []",
        template="cu_seqlens = with_host_copy(cu_seqlens); ...",
        helpers={"with_host_copy": _with_host_copy},
    )


def _lengths_from_the_copy(family: Family, module: ModuleType) -> Splice:
    return rewrite(
        module,
        f"{family.vision}Attention.forward",
        pattern="lengths = OFFSETS[1:] - OFFSETS[:-1]",
        template="_offsets, OFFSETS = OFFSETS, on_host(OFFSETS); ...; OFFSETS = _offsets",
        helpers={"on_host": _on_host},
    )


SPLICERS = [_copy_on_entry, _split_by_the_copy, _index_on_host, _copy_offsets, _lengths_from_the_copy]
