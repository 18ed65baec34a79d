"""FlashAttention on a packed row, with the samples' lengths found once for each forward.

Stock finds them from the position ids in every layer, and on an NPU also copies them to the host there: four
host-device syncs. Its own functions find them here too, and its own kernel attends. This can go once it does so once.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import SkippedCode, can_read, note_on, note_run, package_of, replaced_by, with_note
from accel.patches.transformers.modeling import Modeling, per_family
from accel.patches.transformers.packing.split import Split, flash_call, is_flash
from accel.patches.transformers.vision.grids import has_host_copy, on_host, send_with_host_copy, with_host_copy
from accel.plugin import Patch, note_refusal, rewrite, splice

_UTILS = "transformers.modeling_flash_attention_utils"
_FINDERS = "_is_packed_sequence", "prepare_fa_kwargs_from_position_ids", "_prepare_from_posids"
_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k"


@dataclass(frozen=True)
class _Found:
    """A note on the position ids. A layer that is given others, or changed ones, finds the samples as in stock."""

    version: int
    ranks: int
    options: dict[str, Any]


def _ranks(split: Split | None) -> int:
    return split.size if split else 1


def _find_once(code: SkippedCode, model: Any, embeds: Tensor, mask: Any, positions: Any, options: Any) -> Any:
    """Returns the position ids for the layers. `options` are their keywords, which it may change."""
    if mask is not None or not is_flash(model.config) or not can_read(embeds) or embeds.shape[1] < 2:
        return positions
    if given := [name for name in _BOUNDS if options.get(name) is not None]:
        if embeds.device.type == "npu":
            options.update({name: with_host_copy(options[name]) for name in given})
        return positions
    if len(embeds) != 1 or not can_read(positions) or positions.shape != embeds.shape[:2]:
        return positions
    function, split = flash_call()
    whole = split.whole(positions, 1) if split else positions  # before any rank can refuse
    unknown = None if package_of(function) == "transformers" else replaced_by("_flash_attention_forward", function)
    if note_refusal("flash_lengths", unknown or code.why_not_stock()):
        return positions
    if positions.is_inference():  # which would not count a change in place
        with torch.inference_mode(False):
            positions = positions.clone()
    found = _as_options(whole.cpu(), embeds, split)
    return with_note(positions, "samples", _Found(positions._version, _ranks(split), found))


def _as_options(positions: Tensor, embeds: Tensor, split: Split | None) -> dict[str, Any]:
    """Without position ids, stock looks for no samples. Ulysses needs them, since it takes them to mark the text."""
    utils = sys.modules[_UTILS]
    options: dict[str, Any] = {} if split else {"position_ids": None}
    if utils._is_packed_sequence(positions, 1):
        (bounds, _), (longest, _) = utils.prepare_fa_kwargs_from_position_ids(positions)
    elif split:
        bounds, longest = positions.new_tensor([0, positions.shape[1]]).int(), positions.shape[1]
    else:
        return options
    options |= dict.fromkeys(_BOUNDS, send_with_host_copy(embeds.device, bounds))
    return options | dict.fromkeys(["max_length_q", "max_length_k"], int(longest))


def _with_lengths(q: Tensor, k: Tensor, mask: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    positions: Any = options.get("position_ids")
    found = None if is_dynamo_compiling() else note_on(positions, "samples")
    if found is None or mask is not None or any(options.get(name) is not None for name in _BOUNDS):
        return options
    is_as_found = (found.version, found.ranks) == (positions._version, _ranks(flash_call()[1]))
    if not (is_as_found and (len(q), q.shape[2]) == (len(k), k.shape[2]) == positions.shape):
        return options
    note_run("flash_lengths")
    return {**options, **found.options}


def _find_before_the_layers(model: Modeling) -> None:
    path = model.forward("text_model")
    positions = "text_position_ids" if "text_position_ids" in model.variables(path) else "position_ids"
    code = SkippedCode("transformers", *((sys.modules[_UTILS], name) for name in _FINDERS))
    rewrite(
        model.module,
        path,
        pattern="hidden_states = inputs_embeds",
        template=f"{positions} = find_once(self, inputs_embeds, attention_mask, {positions}, kwargs)\n...",
        helpers={"find_once": partial(_find_once, code)},
    )
    rewrite(
        sys.modules["transformers.integrations.flash_attention"],
        "flash_attention_forward",
        template="kwargs = with_lengths(query, key, attention_mask, kwargs)\n...",
        helpers={"with_lengths": _with_lengths},
    )


def _longest_from_the_copy(model: Modeling, _: str) -> None:
    splice(
        model.module,
        model.forward("vision_attention"),
        pattern="LONGEST = (CU_SEQLENS[1:] - CU_SEQLENS[:-1]).max()",
        guard="has_host_copy(CU_SEQLENS)",
        fused="LONGEST = longest(CU_SEQLENS)",
        helpers={"has_host_copy": has_host_copy, "longest": _longest},
        optional=True,  # later releases find it before the blocks
    )


def _longest(cu_seqlens: Tensor) -> int:
    return int(on_host(cu_seqlens).diff().max())


def _give_the_npu_the_copies(module: ModuleType) -> None:
    """Its operator takes the bounds as numbers on the host."""
    rewrite(
        module,
        "npu_flash_attn_varlen_func",
        template="cu_seqlens_q, cu_seqlens_k = both_on_host(cu_seqlens_q, cu_seqlens_k)\n...",
        helpers={"both_on_host": lambda *bounds: map(on_host, bounds)},
    )


PATCHES = [
    *per_family("flash_lengths", _find_before_the_layers),
    *per_family("flash_lengths", _longest_from_the_copy, parts=["vision_attention"]),
    Patch("flash_lengths", "transformers.integrations.npu_flash_attention", _give_the_npu_the_copies),
]
