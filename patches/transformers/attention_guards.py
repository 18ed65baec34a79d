"""For the fast paths that go around transformers' attention functions and masks."""

import importlib
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from accel._internal import Policy, SkippedCode, has_forward_of, package_of
from accel.patches.transformers.caches import attending, why_not_a_plain_cache
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.module_guards import why_noisy
from accel.patches.transformers.packing.split import flash_call
from accel.plugin import Bypassed, Refusal, note_refusal

_MASKS, _SDPA = "transformers.masking_utils", "transformers.integrations.sdpa_attention"


class SdpaGuard:
    def __init__(self) -> None:
        self.home = sys.modules[_SDPA]
        self.code = SkippedCode("transformers", (self.home, "sdpa_attention_forward"))

    def is_plain(self, patch: str, interface: Any, options: Mapping[str, Any]) -> bool:
        """Whether an attention function is transformers' plain call of PyTorch's, and is asked for nothing more."""
        if interface is not self.home.sdpa_attention_forward or note_refusal(patch, self.code.why_not_stock()):
            return False
        return options.get("position_bias") is None and options.get("softcap") is None


class TextModelGuard:
    """For a fast path that gives the text model a mask of its own, and takes the place of the attention function.

    So those two must be stock, and so must the cache's `update` and all that would see the mask.
    """

    def __init__(self, model: Modeling, policy: Policy = "bypass") -> None:
        self.module = model.module
        parts = [part for part in ("text_model", "layer", "attention", "delta_net") if part in model.family.parts]
        self.kinds: dict[str, Bypassed] = {part: Bypassed(model.kind(part), policy=policy) for part in parts}
        masks, sdpa = sys.modules[_MASKS], sys.modules[_SDPA]
        self.functions = SkippedCode(
            "transformers", (sdpa, "sdpa_attention_forward"), (masks, "sdpa_mask"), (masks, "eager_mask")
        )
        caches = sys.modules["transformers.cache_utils"]
        self.cache_update = SkippedCode("transformers", (caches.Cache, "update"))
        self.layer_update = SkippedCode("transformers", (caches.DynamicLayer, "update"))

    def why_not_the_cache(self, cache: Any) -> Refusal | None:
        if refusal := why_not_a_plain_cache(cache):
            return refusal
        if any("update" in vars(each) for each in (type(cache), cache, *cache.layers)):
            return Refusal("replaced", "the cache's update", "has been replaced")
        layer = next(iter(attending(cache.layers)), None)
        return self.cache_update.why_not_stock(cache) or self.layer_update.why_not_stock(layer)

    def why_not_attention(self, config: Any) -> Refusal | None:
        name, masks = config._attn_implementation, sys.modules[_MASKS]
        attend, build_mask = self.module.ALL_ATTENTION_FUNCTIONS.get(name), masks.ALL_MASK_ATTENTION_FUNCTIONS.get(name)
        if name == "eager":
            is_stock = attend is None and build_mask is masks.eager_mask
        elif name == "sdpa":
            is_stock = attend is sys.modules[_SDPA].sdpa_attention_forward and build_mask is masks.sdpa_mask
        else:
            flash = importlib.import_module("transformers.integrations.flash_attention")
            if attend is not flash.flash_attention_forward:
                return Refusal(
                    "unsupported",
                    f"the attention implementation {name!r}",
                    "is not supported (use sdpa, eager or FlashAttention)",
                )
            # Libraries for sequence parallelism replace the second.
            packages = set(map(package_of, [attend, flash_call()[0], build_mask]))
            is_stock = build_mask is masks.flash_attention_mask and packages == {"transformers"}
        if not is_stock:
            return Refusal("replaced", f"the attention implementation {name!r}", "has been replaced")
        return self.functions.why_not_stock()

    def why_not_layers(self, model: Any, layers: Sequence[Any], parts: Collection[str]) -> Refusal | None:
        """`layers` are the model's, beneath any wrappers. `parts` are those whose code is relied on."""
        children = [layer._modules for layer in layers]  # far quicker than attributes, and this runs for each token
        attentions = [each.get("self_attn") for each in children if "linear_attn" not in each]
        delta_nets = [each["linear_attn"] for each in children if "linear_attn" in each]
        modules = {"text_model": [model], "layer": layers, "attention": attentions, "delta_net": delta_nets}
        for part in filter(modules.get, parts):
            stock = self.kinds[part]
            for kind in set(map(type, modules[part])):
                if not has_forward_of(kind, stock.kind):
                    return Refusal("replaced", kind.__name__, f"does not run the forward of {stock.kind.__name__}")
            if refusal := stock.code.why_not_stock(modules[part][0]):
                return refusal
        return next(filter(None, (_why_not_plain_attention(each, model.config) for each in attentions)), None)


def _why_not_plain_attention(attention: Any, config: Any) -> Refusal | None:
    if attention.config is not config:
        return Refusal("unsupported", "an attention module", "has a different config object from the text model")
    if getattr(attention, "sliding_window", None):
        return Refusal("unsupported", "attention", "has a sliding window")
    return why_dropout(attention)


def why_not_static_rope(model: Any) -> Refusal | None:
    if any(kind in getattr(model.rotary_emb, "rope_type", "") for kind in ("dynamic", "longrope")):
        return Refusal(
            "unsupported",
            "RoPE",
            "is of type dynamic or longrope, so it depends on the largest position in the whole batch",
        )
    return None


def why_no_cache_is_filled(model: Any) -> Refusal | None:
    if any(each.training and getattr(each, "gradient_checkpointing", False) for each in (model, *model.layers)):
        return Refusal(
            "unsupported",
            "gradient checkpointing",
            "turns off the KV cache while the model is in training mode (call model.eval() before you generate)",
        )
    return None


def why_dropout(attention: Any) -> Refusal | None:
    has_dropout = attention.training and getattr(attention, "attention_dropout", 0)
    return (
        Refusal("unsupported", "attention", "has dropout in training mode (set attention_dropout to 0)")
        if has_dropout
        else None
    )


def why_any_dropout(model: Any) -> Refusal | None:
    """In a module of its own, or in an attention."""
    return why_noisy(model) or next(filter(None, map(why_dropout, model.modules())), None)
