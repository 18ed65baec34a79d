"""transformers' caches, and the arguments of its text models, across releases."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves

from accel.plugin import Refusal

CACHE_NAMES = ("cache", "past_key_values")
ATTENTION_OPTIONS = ("softcap", "position_bias", "head_mask", "s_aux", "sliding_window", "cu_seq_lens_q")


def cache_in(keywords: Mapping[str, Any]) -> Any:
    return next((keywords[name] for name in CACHE_NAMES if keywords.get(name) is not None), None)


def tokens_in(inputs: Mapping[str, Any]) -> Any:
    """What a text model is given: embeddings if a vision encoder comes before it, and else usually ids."""
    return inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def is_set(option: str, config: Any, keywords: Mapping[str, Any]) -> bool:
    """By the call, or else by the config."""
    return bool(getattr(config, option, False) if keywords.get(option) is None else keywords[option])


def is_recurrent(layer: Any) -> bool:
    return hasattr(layer, "update_recurrent_state")


def attending(layers: Sequence[Any]) -> list[Any]:
    """Those of a cache's layers that have keys and values."""
    return [layer for layer in layers if not is_recurrent(layer)]


def cached_length(cache: Any) -> Any:
    """Asks a layer with keys, since a recurrent one keeps its count on the device."""
    layers = getattr(cache, "layers", ())
    return cache.get_seq_length(next((i for i, layer in enumerate(layers) if not is_recurrent(layer)), 0))


def states_of(layer: Any) -> list[Any]:
    """A recurrent layer's: the convolution's, and the recurrence's."""
    return tree_leaves([layer.conv_states, layer.recurrent_states])


def set_recurrent_length(cache: Any, length: int) -> None:
    """In the releases whose recurrent layers count their tokens."""
    for layer in cache.layers:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)


def why_not_a_plain_cache(cache: Any) -> Refusal | None:
    caches = sys.modules["transformers.cache_utils"]
    if type(cache) is not caches.DynamicCache:
        return Refusal("unsupported", "the cache", f"is a {type(cache).__name__}, and accel supports only DynamicCache")
    if cache.offloading:
        return Refusal("sharded", "the cache", "is offloaded")
    for layer in cache.layers:
        if type(layer) not in (caches.DynamicLayer, getattr(caches, "LinearAttentionLayer", None)):
            return Refusal("unsupported", "the cache", f"has a {type(layer).__name__}, which accel does not support")
        if getattr(layer, "record_past", False):
            return Refusal("unsupported", "the cache", "keeps its past states (record_past is set)")
    if cache.layers and not attending(cache.layers):
        return Refusal("unsupported", "the cache", "has no layer with keys and values")
    return None
