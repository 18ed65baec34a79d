"""Attention within each sample of a packed row. For SDPA, stock builds a mask and pays for the whole row squared.

This can go once transformers gives SDPA the samples' bounds, as it does FlashAttention.
"""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate, product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from accel._dispatching._context import can_read
from accel._log import note_fallback
from accel._splicing._splice import Splice, rewrite, splice
from accel.ops._attention import varlen_attention
from accel.patches.callees import is_stock_sdpa
from accel.patches.families import Family, Splicer

_MASKS = [
    f"MASK = create_causal_mask(config=self.config, {embeds}=EMBEDS, attention_mask=MASK, {step}{cache}=CACHE, "
    "position_ids=POSITIONS)"
    for embeds, step, cache in product(
        ("input_embeds", "inputs_embeds"), ("cache_position=cache_position, ", ""), ("past_key_values", "cache")
    )
]
_ATTENTIONS = [
    "OUT, WEIGHTS = attention_interface(self, Q, K, V, MASK, "
    f"dropout=0.0 if not self.training else self.attention_dropout, scaling=self.scaling, {window}**kwargs)"
    for window in ("", "sliding_window=self.sliding_window, ")
]


class _Bounds:
    """Goes to the layers in the mask's place, so checkpointing keeps it, and code that expects a mask fails loudly."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _attend_by_sample(family: Family, module: ModuleType) -> Splice:
    """Two splices that come and go together."""
    consumer = rewrite(
        module,
        f"{family.text}Attention.forward",
        pattern=_ATTENTIONS,
        template="if isinstance(MASK, Bounds): attention_interface = attend_within\n...",
        helpers={"Bounds": _Bounds, "attend_within": _attend_within},
    )
    try:
        forward = getattr(module, f"{family.text}Attention").forward
        producer = splice(
            module,
            f"{family.text}Model.forward",
            pattern=_MASKS,
            guard="MASK is None and CACHE is None and can_pass_bounds(self, POSITIONS, kwargs)",
            fused="MASK = find_bounds(POSITIONS, EMBEDS)",
            helpers={"can_pass_bounds": partial(_can_pass_bounds, module, forward), "find_bounds": _find_bounds},
        )
    except BaseException:
        consumer()
        raise
    producer.on_undo.callback(consumer)
    return producer


def _can_pass_bounds(host: Any, forward: object, model: Any, positions: Any, options: Mapping[str, Any]) -> bool:
    if not (can_read(positions) and model.config._attn_implementation == "sdpa"):
        return False
    is_causal = getattr(model.config, "is_causal", True) and options.get("is_causal") in (None, True)
    if not (is_causal and is_stock_sdpa(host.ALL_ATTENTION_FUNCTIONS["sdpa"], options)):
        return False
    if all(_takes_bounds(layer, forward) for layer in model.layers):
        return True
    note_fallback("packed_attention", "", "a layer is compiled, or its attention is replaced, hooked or has dropout")
    return False


def _takes_bounds(layer: Any, forward: object) -> bool:
    if layer._compiled_call_impl or hasattr(layer, "_orig_mod"):  # it would be compiled anew for each batch's lengths
        return False
    attention = getattr(layer, "self_attn", None)
    if attention is None or type(attention).forward is not forward or attention._forward_pre_hooks:
        return False
    is_wrapped = "forward" in vars(attention) and not hasattr(attention, "_hf_hook")  # accelerate's only moves tensors
    return not is_wrapped and not (attention.training and attention.attention_dropout)


def _find_bounds(positions: Tensor, embeds: Tensor) -> _Bounds | None:
    """As in stock, a sample starts wherever the count does not go up by one. One to a row needs no mask at all."""
    counter = positions.cpu().expand(embeds.shape[:2])
    starts = (counter.diff(prepend=counter[:, :1]) != 1).flatten().nonzero().flatten()
    if len(starts) == len(counter):
        return None
    return _Bounds(starts.diff(append=starts.new_tensor([counter.numel()])).tolist(), embeds.device)


def _attend_within(layer: Any, q: Tensor, k: Tensor, v: Tensor, bounds: _Bounds, **_: Any) -> tuple[Tensor, None]:
    rows, dtype = len(q), v.dtype
    q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    result = varlen_attention(q, k, v, bounds.offsets.to(q.device), bounds.lengths, layer.scaling, True)
    return result.to(dtype).unflatten(0, (rows, -1)), None


SPLICERS: list[Splicer] = [_attend_by_sample]
