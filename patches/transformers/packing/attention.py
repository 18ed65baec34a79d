"""Attention within each sample of a packed row. For SDPA, stock builds a mask and pays for the whole row squared.

This can go once transformers gives SDPA the samples' bounds, as it does FlashAttention.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from accel._internal import Entries, Name, as_in_forward, can_read
from accel.patches.transformers.attention_guards import SdpaGuard, why_dropout
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.packing.cost import NOT_REPAID, packing_repays
from accel.patches.transformers.packing.mask import Bounds, Continued, PackedMask, Sequences, Tree, restored
from accel.patches.transformers.packing.split import is_flash
from accel.plugin import Refusal, note_refusal, rewrite, splice, why_not_tolerated

_MASKS = [
    f"MASK = create_causal_mask(config=self.config, {embeds}=EMBEDS, attention_mask=MASK, {position}{cache}=CACHE, "
    "position_ids=POSITIONS)"
    for embeds, position, cache in product(
        ("input_embeds", "inputs_embeds"), ("cache_position=cache_position, ", ""), ("past_key_values", "cache")
    )
]
_WINDOW = "sliding_window=self.sliding_window, "
_ATTENTIONS = [
    "OUT, WEIGHTS = attention_interface(self, Q, K, V, MASK, "
    f"dropout=0.0 if not self.training else self.attention_dropout, scaling=self.scaling, {more}**kwargs)"
    for more in ("", _WINDOW, f"{_WINDOW}position_ids=position_ids, ")
]


def attend_by_sample(model: Modeling) -> None:
    """Stock's call of the attention function stays, and the function changes."""
    rewrite(
        model.module,
        model.forward("attention"),
        pattern=_ATTENTIONS,
        template="attention_interface = by_sample(attention_interface, self, MASK, kwargs)\n...",
        helpers={"by_sample": partial(_by_sample, SdpaGuard())},
    )


def pass_bounds_as_the_mask(model: Modeling) -> None:
    splice(
        model.module,
        model.forward("text_model"),
        pattern=_MASKS,
        also_skips=[sdpa_mask_builder()],
        guard="_found := find_mask(self, EMBEDS, MASK, CACHE, POSITIONS, kwargs)",
        fused="[MASK] = _found",
        helpers={"find_mask": partial(_find_mask, BoundsGuard(model))},
    )


def _find_mask(
    guard: "BoundsGuard", model: Any, embeds: Tensor, mask: Any, cache: Any, positions: Any, options: Mapping[str, Any]
) -> list[PackedMask | None]:
    """In a list, since rows of one sample have None for their mask. It is empty if stock is to make the mask."""
    require_apart(model, mask, cache, options)
    if mask is not None or cache is not None or not guard.takes_bounds(model, positions, options):
        return []
    packed = packed_mask(positions, embeds)
    return [packed] if repays(model, embeds, packed) else []


def require_apart(model: Any, mask: Any, cache: Any, options: Mapping[str, Any]) -> None:
    """`seq_idx`, as from `pack`, says that a row has several samples. Beside a mask or a cache, stock mixes them."""
    samples = options.get("seq_idx")
    if samples is None or is_flash(model.config):
        return
    is_mixed = cache is not None if mask is None else isinstance(mask, Tensor) and mask.dim() == 2
    if is_mixed and can_read(samples) and samples.gt(samples[:, :1].clamp(min=0)).any():  # -1 is padding
        cause, remedy = (
            ("a cache", "Pass use_cache=False") if mask is None else ("an attention mask", "Leave the mask out")
        )
        raise ValueError(f"with {cause}, the packed sequences of this batch would attend to each other. {remedy}")


def sdpa_mask_builder() -> Name:
    return Entries(sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS), "sdpa"


class BoundsGuard:
    def __init__(self, model: Modeling) -> None:
        self.module, self.sdpa, self.attention = model.module, SdpaGuard(), model.kind("attention").forward

    def takes_bounds(self, model: Any, positions: Any, options: Mapping[str, Any]) -> bool:
        """Whether the text model's attention can do with the samples' bounds in place of a mask."""
        if not (can_read(positions) and model.config._attn_implementation == "sdpa"):
            return False
        is_causal = getattr(model.config, "is_causal", True) and options.get("is_causal") in (None, True)
        if not (
            is_causal and self.sdpa.is_plain("packed_attention", self.module.ALL_ATTENTION_FUNCTIONS["sdpa"], options)
        ):
            return False
        layers = [layer for layer in model.layers if not hasattr(layer, "linear_attn")]
        return not note_refusal("packed_attention", why_no_lazy_mask(layers, "self_attn", self.attention))


def why_no_lazy_mask(layers: Sequence[Any], name: str, forward: object) -> Refusal | None:
    """Each layer hands the mask on to its submodule of that name, which must run `forward`."""
    for layer in layers:
        mixer: Any = getattr(layer, name, None)
        if refusal := why_not_tolerated(layer, "relay"):
            return refusal
        if getattr(type(mixer), "forward", None) is not forward:
            return Refusal("replaced", f"a layer's {name}", "does not run the forward that accel knows")
        if refusal := why_not_tolerated(mixer, "lazy mask") or why_dropout(mixer):
            return refusal
    return None


def packed_mask(positions: Tensor, embeds: Tensor) -> PackedMask | None:
    """As in stock, a sample starts wherever the count does not go up by one. One to a row needs no mask at all."""
    counter = positions.cpu().expand(embeds.shape[:2])
    return mask_from_starts(counter.diff(prepend=counter[:, :1]) != 1, embeds.device)


def mask_from_starts(is_start: Tensor, device: torch.device) -> PackedMask | None:
    starts = is_start.flatten().nonzero().flatten()
    if len(starts) == len(is_start):
        return None
    lengths = starts.diff(append=starts.new_tensor([is_start.numel()])).tolist()
    return PackedMask(Bounds(lengths, len(is_start), device))


def repays(model: Any, embeds: Tensor, mask: PackedMask | None) -> bool:
    """Asked before the layers, since selective checkpointing needs each to call the same operators in both its runs."""
    if mask is None:
        return True
    assert isinstance(mask.bounds, Bounds)
    return packing_repays(model.config, embeds, mask.bounds.lengths) or not note_refusal("packed_attention", NOT_REPAID)


def _by_sample(sdpa: SdpaGuard, interface: Any, layer: Any, mask: Any, options: Mapping[str, Any]) -> Any:
    if mask is None:
        return interface
    original = restored(mask, options)
    bounds = original.bounds if type(original) is PackedMask else None
    # A tuple, since torch 2.7 cannot compile a union of classes.
    serves = isinstance(bounds, (Tree, Continued))  # whose makers have confirmed the attention function already
    if isinstance(bounds, Bounds) and original is mask:  # a spare one is the delta net's
        serves = bounds.dense is None and sdpa.is_plain("packed_attention", interface, options)
    bounds = as_in_forward("bounds", layer, bounds if serves else None)
    return interface if bounds is None else partial(_attend_within, bounds)


def _attend_within(
    bounds: Sequences, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **_: Any
) -> tuple[Tensor, None]:
    rows = len(q)
    q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    return bounds.attend(q, k, v, layer.scaling).unflatten(0, (rows, -1)), None
