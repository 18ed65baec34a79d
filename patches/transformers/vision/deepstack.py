"""DeepStack by row numbers. Stock indexes by a mask, which makes the host wait each time for its count.

This can go once transformers finds the rows once per forward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import _VF, Tensor
from torch.autograd.graph import saved_tensors_hooks

from accel._internal import PLAIN_TYPES, can_read, note_on, with_note
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import rewrite, splice

_MERGE = """
    LEVELS = {empty}
    IMAGE_ROWS = image_mask[visual_pos_masks]
    VIDEO_ROWS = video_mask[visual_pos_masks]
    for IMAGE, VIDEO in zip(IMAGES, VIDEOS):
        {join}
        JOINT = IMAGE.new_zeros(visual_pos_masks.sum(), IMAGE.shape[-1]){move}
        JOINT[IMAGE_ROWS, :] = IMAGE
        JOINT[VIDEO_ROWS, :] = VIDEO
        {append}
"""
_JOIN = """
        IMAGE = torch.cat(IMAGE, dim=0)
        VIDEO = torch.cat(VIDEO, dim=0)
"""
# As the families and the releases spell it.
_MERGES = [
    _MERGE.format(empty=empty, append=append, join=join, move=move)
    for empty, append in [("[]", "LEVELS.append(JOINT)"), ("()", "LEVELS = LEVELS + (JOINT,)")]
    for join in ["", _JOIN]
    for move in ["", ".to(IMAGE.device)"]
]
_ADD = """
    SUM = HIDDEN[MASK, :]{copy} + EMBEDS
    HIDDEN[MASK, :] = SUM
"""


def _rows(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero().squeeze(1)


def _with_rows(mask: Any) -> Any:
    if not (can_read(mask) and mask.dtype == torch.bool):
        return mask
    return with_note(mask, "rows", _rows(mask[..., 0] if mask.dim() == 3 else mask))


def _find_rows_once(model: Modeling) -> None:
    rewrite(
        model.module,
        model.forward("text_model"),
        pattern="hidden_states = inputs_embeds",
        template="visual_pos_masks = with_rows(visual_pos_masks)\n...",
        helpers={"with_rows": _with_rows},
    )


def _has_rows(mask: Any, dims: int) -> bool:
    return can_read(mask) and note_on(mask, "rows") is not None and mask.dim() == dims


def _narrowed(wide: Tensor) -> Tensor:
    return with_note(wide[..., 0], "rows", note_on(wide, "rows"))


def _keep_rows(model: Modeling) -> None:
    """In transformers 4.57, Omni's mask is as wide as the hidden states until it gets here."""
    splice(
        model.module,
        f"{model.name('text_model')}._deepstack_process",
        pattern="MASK = MASK[..., 0]",
        guard="has_rows(MASK, 3)",
        fused="MASK = narrowed(MASK)",
        helpers={"has_rows": _has_rows, "narrowed": _narrowed},
        optional=True,
    )


def _rows_fit(hidden: Tensor, mask: Any, embeds: Tensor) -> bool:
    if not (_has_rows(mask, 2) and type(hidden) in PLAIN_TYPES and hidden.is_contiguous()):
        return False
    return hidden.shape[:-1] == mask.shape and embeds.shape == (len(note_on(mask, "rows")), hidden.shape[-1])


def _add_in_place(hidden: Tensor, mask: Tensor, embeds: Tensor) -> None:
    with saved_tensors_hooks(_without_values, lambda saved: saved):
        hidden.view(-1, hidden.shape[-1]).index_add_(0, note_on(mask, "rows"), embeds)


def _without_values(saved: Tensor) -> Tensor:
    """Autograd would keep the features, which stock lets their owner change. It reads only their shape."""
    return saved.new_empty(()).expand(saved.shape) if saved.is_floating_point() else saved


def _add_by_rows(model: Modeling) -> None:
    splice(
        model.module,
        f"{model.name('text_model')}._deepstack_process",
        pattern=[_ADD.format(copy=copy) for copy in ("", ".clone()")],
        guard="rows_fit(HIDDEN, MASK, EMBEDS)",
        fused="add_in_place(HIDDEN, MASK, EMBEDS)",
        helpers={"rows_fit": _rows_fit, "add_in_place": _add_in_place},
    )


def _interleaved(image_mask: Tensor, video_mask: Tensor, images: Sequence[Any], videos: Sequence[Any]) -> list[Tensor]:
    """For each level, the features of the images and the videos in the order of their tokens."""
    image_count, video_count = image_mask.flatten().cumsum(0), video_mask.flatten().cumsum(0)
    source = torch.where(image_mask.flatten(), image_count, image_count[-1] + video_count) - 1
    order = source[_rows(image_mask | video_mask)]
    levels = ([*_pieces(image), *_pieces(video)] for image, video in zip(images, videos, strict=False))
    return [_VF.cat(pieces).index_select(0, order.to(pieces[0].device)) for pieces in levels]


def _pieces(features: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [features] if isinstance(features, Tensor) else features


def _is_by_token(mask: Any) -> bool:
    return can_read(mask) and mask.dim() == 2


def _merge_by_rows(model: Modeling) -> None:
    splice(
        model.module,
        model.forward("body"),
        pattern=_MERGES,
        guard="is_by_token(image_mask)",
        fused="LEVELS = interleaved(image_mask, video_mask, IMAGES, VIDEOS)",
        helpers={"is_by_token": _is_by_token, "interleaved": _interleaved},
    )


PATCHES = [*per_family("deepstack", _find_rows_once, _keep_rows, _add_by_rows, _merge_by_rows)]
