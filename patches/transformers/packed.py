"""Attention within each sample of a packed row. For SDPA, stock builds a mask and pays for the whole row squared.

This can go once transformers gives SDPA the samples' bounds, as it does FlashAttention.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn.modules import module as all_modules

from accel._dispatch._context import can_read
from accel._models._families import Family
from accel._splicing._recompute import as_in_forward
from accel._splicing._skipped import Entries, Name, stepped_aside
from accel._splicing._splice import Splice, rewrite, splice
from accel.patches.transformers.attention_cost import NOT_REPAID, packing_repays
from accel.patches.transformers.callees import IsSdpa, sdpa_guard
from accel.patches.transformers.packed_mask import Bounds, PackedMask, Tree
from accel.patches.transformers.splicers import Together

Guard = Callable[[Any, Any, Mapping[str, Any]], bool]
_MASKS = [
    f"MASK = create_causal_mask(config=self.config, {embeds}=EMBEDS, attention_mask=MASK, {position}{cache}=CACHE, "
    "position_ids=POSITIONS)"
    for embeds, position, cache in product(
        ("input_embeds", "inputs_embeds"), ("cache_position=cache_position, ", ""), ("past_key_values", "cache")
    )
]
_ATTENTIONS = [
    "OUT, WEIGHTS = attention_interface(self, Q, K, V, MASK, "
    f"dropout=0.0 if not self.training else self.attention_dropout, scaling=self.scaling, {window}**kwargs)"
    for window in ("", "sliding_window=self.sliding_window, ")
]


def attend_by_sample(family: Family, module: ModuleType) -> Splice:
    """Stock's call of the attention function stays, and the function changes."""
    return rewrite(
        module,
        f"{family.text}Attention.forward",
        pattern=_ATTENTIONS,
        template="""
            if MASK is not None:
                attention_interface = by_sample(attention_interface, self, MASK, kwargs)
            ...
        """,
        helpers={"by_sample": partial(_by_sample, sdpa_guard())},
    )


def _pass_bounds_as_the_mask(family: Family, module: ModuleType) -> Splice:
    return splice(
        module,
        f"{family.text}Model.forward",
        pattern=_MASKS,
        also_skips=[sdpa_mask_builder()],
        guard="MASK is None and CACHE is None and can_pass_bounds(self, POSITIONS, kwargs) "
        "and repays(self, EMBEDS, _mask := packed_mask(POSITIONS, EMBEDS))",
        fused="MASK = _mask",
        helpers={"can_pass_bounds": attention_guard(family, module), "packed_mask": packed_mask, "repays": repays},
    )


def sdpa_mask_builder() -> Name:
    return Entries(sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS), "sdpa"


def attention_guard(family: Family, module: ModuleType) -> Guard:
    """Takes the text model, its positions and its options, and tells whether its attention can do with the bounds."""
    return partial(_can_pass_bounds, module, sdpa_guard(), getattr(module, f"{family.text}Attention").forward)


def _can_pass_bounds(
    upstream: Any, is_sdpa: IsSdpa, forward: object, model: Any, positions: Any, options: Mapping[str, Any]
) -> bool:
    if not (can_read(positions) and model.config._attn_implementation == "sdpa"):
        return False
    is_causal = getattr(model.config, "is_causal", True) and options.get("is_causal") in (None, True)
    if not (is_causal and is_sdpa(upstream.ALL_ATTENTION_FUNCTIONS["sdpa"], options)):
        return False
    layers = [layer for layer in model.layers if not hasattr(layer, "linear_attn")]
    if all(takes_bounds(layer, getattr(layer, "self_attn", None), forward) for layer in layers):
        return True
    return stepped_aside("packed_attention", "a layer is compiled, or its attention is replaced, hooked or has dropout")


def takes_bounds(layer: Any, attention: Any, forward: object) -> bool:
    if layer._compiled_call_impl or hasattr(layer, "_orig_mod"):  # it would be compiled anew for each batch's lengths
        return False
    if _hooks_see_the_mask(layer):
        return False
    if attention is None or type(attention).forward is not forward or attention._forward_pre_hooks:
        return False
    is_wrapped = "forward" in vars(attention) and not hasattr(attention, "_hf_hook")  # accelerate's only moves tensors
    return not is_wrapped and not (attention.training and getattr(attention, "attention_dropout", 0))


def _hooks_see_the_mask(layer: Any) -> bool:
    """It is passed by keyword. PyTorch's own hooks, such as FSDP's, only hand it on."""
    hooks = [layer._forward_pre_hooks[key] for key in layer._forward_pre_hooks_with_kwargs]
    hooks += [layer._forward_hooks[key] for key in layer._forward_hooks_with_kwargs]
    return bool(all_modules._global_forward_hooks_with_kwargs) or any(
        not str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks
    )


def packed_mask(positions: Tensor, embeds: Tensor) -> PackedMask | None:
    """As in stock, a sample starts wherever the count does not go up by one. One to a row needs no mask at all."""
    counter = positions.cpu().expand(embeds.shape[:2])
    starts = (counter.diff(prepend=counter[:, :1]) != 1).flatten().nonzero().flatten()
    if len(starts) == len(counter):
        return None
    lengths = starts.diff(append=starts.new_tensor([counter.numel()])).tolist()
    return PackedMask(Bounds(lengths, len(counter), embeds.device))


def repays(model: Any, embeds: Tensor, mask: PackedMask | None) -> bool:
    """Asked before the layers, since selective checkpointing needs each to call the same operators in both its runs."""
    if mask is None:
        return True
    assert isinstance(mask.bounds, Bounds)
    return packing_repays(model.config, embeds, mask.bounds.lengths) or stepped_aside("packed_attention", NOT_REPAID)


def _by_sample(is_sdpa: IsSdpa, interface: Any, layer: Any, mask: Any, options: Mapping[str, Any]) -> Any:
    bounds = mask.bounds if type(mask) is PackedMask else None
    # `compact` has confirmed the attention function already.
    serves = isinstance(bounds, Tree) or (bounds is not None and bounds.dense is None and is_sdpa(interface, options))
    bounds = as_in_forward("bounds", layer, bounds if serves else None)
    return interface if bounds is None else partial(_attend_within, bounds)


def _attend_within(
    bounds: Bounds | Tree, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, **_: Any
) -> tuple[Tensor, None]:
    rows = len(q)
    q, k, v = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    return bounds.attend(q, k, v, layer.scaling).unflatten(0, (rows, -1)), None


PACKING = Together(attend_by_sample, _pass_bounds_as_the_mask)
