"""When a call of `generate`, or a step of it, is left to stock."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from accel._decode._baked import is_hooked
from accel._decode._cache import attending, cached_length
from accel._dispatch._context import is_plain, transform
from accel._models._families import Family
from accel._splicing._bare import Bypassed
from accel._splicing._skipped import Skipped
from accel.patches.transformers.callees import AttentionGuard

_CACHE_NAMES = ("cache", "past_key_values")
_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_HOOKED = "a layer or its attention is hooked or wrapped, as sharding and offloading do"
ATTENTION_OPTIONS = ("softcap", "position_bias", "head_mask", "s_aux", "sliding_window", "cu_seq_lens_q")


def cache_in(keywords: Mapping[str, Any]) -> Any:
    return next((keywords[name] for name in _CACHE_NAMES if keywords.get(name) is not None), None)


def cache_name(keywords: Mapping[str, Any]) -> str:
    """What the release calls it, given the keywords of one of its own calls."""
    return next(name for name in _CACHE_NAMES if name in keywords)


def why_call_is_stock(loop: Callable[..., Any], options: Mapping[str, Any]) -> str | None:
    name = "_assisted_decoding" if options["generation_config"].is_assistant else getattr(loop, "__name__", "")
    if name != "_sample":
        return f"{_LOOPS.get(name, 'a custom loop')} is left to stock, since it changes the cache between steps"
    if options.get("synced_gpus"):
        return "synced_gpus is set"
    if cache_in(options) is None or not options.get("use_cache", True):
        return "use_cache is off, or the model makes its own cache"
    return why_cache_is_stock(cache_in(options))


def why_cache_is_stock(cache: Any) -> str | None:
    caches = sys.modules["transformers.cache_utils"]
    if type(cache) is not caches.DynamicCache:
        return f"the cache is a {type(cache).__name__}"
    if cache.offloading:
        return "the cache is offloaded"
    for layer in cache.layers:
        if type(layer) not in (caches.DynamicLayer, getattr(caches, "LinearAttentionLayer", None)):
            return f"the cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "the cache records its past states"
    if cache.layers and not attending(cache.layers):
        return "no layer has keys and values"
    return None


def is_one_token(inputs: Mapping[str, Any], cache: Any) -> bool:
    """Whether the text model gets one token of text for each row of the cache. A chunk of a prefill may have more."""
    new = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    if new is None or not cached_length(cache) or inputs.get("visual_pos_masks") is not None:
        return False
    rows, _, length, _ = attending(cache.layers)[0].keys.shape
    mask = inputs.get("attention_mask")
    return new.shape[:2] == (rows, 1) and (mask is None or getattr(mask, "shape", None) == (rows, length + 1))


class StepGuard:
    """A step goes around the mask, the cache's `update` and the attention function, and hands on a stand-in mask.

    So those three must be stock, and so must all that would see the stand-in.
    """

    def __init__(self, family: Family, module: ModuleType) -> None:
        self.text_model, self.layer, self.attention = (
            Bypassed(getattr(module, family.name(part, module))) for part in ("text_model", "layer", "attention")
        )
        caches = sys.modules["transformers.cache_utils"]
        self.cache_update = Skipped("transformers", (caches.Cache, "update"))
        self.layer_update = Skipped("transformers", (caches.DynamicLayer, "update"))
        self.implementation = AttentionGuard(module)

    def objection(self, model: Any, cache: Any, inputs: Mapping[str, Any]) -> str | None:
        return (
            transform()
            or _why_inputs_are_stock(model.config, inputs)
            or self._why_layers_are_stock(model)
            or self.implementation.objection(model.config._attn_implementation, "generate")
            or self._why_update_is_stock(cache, len(model.layers))
        )

    def _why_layers_are_stock(self, model: Any) -> str | None:
        if not _only_runs(self.text_model, model):
            return "the text model is hooked or wrapped, as sharding and offloading do"
        for index, layer in enumerate(model.layers):
            if not _only_runs(self.layer, layer):
                return _HOOKED
            if not hasattr(layer, "self_attn"):  # a recurrent layer takes its step as ever
                continue
            if not _only_runs(self.attention, attention := layer.self_attn):
                return _HOOKED
            if attention.layer_idx != index or attention.config is not model.config:
                return "the layers are reordered or shared, or have configs of their own"
            if getattr(attention, "sliding_window", None) or (attention.training and attention.attention_dropout):
                return "attention has a sliding window or dropout"
        for stock, module in [(self.text_model, model), (self.layer, layer), (self.attention, attention)]:
            if stock.steps_aside(stock.name, module):
                return f"{stock.name} runs code that is not stock"
        return None

    def _why_update_is_stock(self, cache: Any, layers: int) -> str | None:
        if reason := why_cache_is_stock(cache):
            return reason
        if (
            any("update" in vars(each) for each in (type(cache), cache, *cache.layers))
            or self.cache_update.steps_aside("generate", cache)
            or self.layer_update.steps_aside("generate", attending(cache.layers)[0])
        ):
            return "the cache's update has been replaced"
        tensors = [states for layer in attending(cache.layers) for states in (layer.keys, layer.values)]
        if len(cache.layers) != layers or not all(isinstance(t, Tensor) and is_plain(t) for t in tensors):
            return "the cache does not have plain keys and values for each layer"
        if len({(t.shape, t.device) for t in tensors}) > 1:
            return "the layers of the cache differ in shape, or are on several devices"
        return None


def _only_runs(stock: Bypassed, module: Any) -> bool:
    return type(module).forward is stock.kind.forward and not is_hooked(module)


def _why_inputs_are_stock(config: Any, inputs: Mapping[str, Any]) -> str | None:
    for name in _OUTPUTS:
        if inputs.get(name) or (inputs.get(name) is None and getattr(config, name, False)):
            return f"{name} is set"
    if not inputs.get("return_dict", config.return_dict):
        return "return_dict is off"
    for name, value in inputs.items():
        is_simple = name in _CACHE_NAMES or isinstance(value, Tensor | bool | int | float)
        if value is not None and (name in ATTENTION_OPTIONS or not is_simple):
            return f"the text model is given {name}"
    return None
