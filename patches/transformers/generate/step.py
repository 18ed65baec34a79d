"""What the layers of a text model need to know during a one-token step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from accel.ops._decode_attention import decode_attention, shared_decode_attention
from accel.patches.transformers.generate.cache import InPlaceCache


class Step:
    """It is entered in the context around the text model."""

    def __init__(self, layers: Sequence[Any], cache: InPlaceCache) -> None:
        self.cache, self.next_layer = cache, dict(pairwise(layers))
        attentions = [layer.self_attn for layer in layers if hasattr(layer, "self_attn")]
        self.waiting = dict(zip(attentions, cache.buffers, strict=True))
        """The attention modules that have yet to run, each with its keys and values."""
        self.starts = cache.key_padding_mask.float().argmin(1)
        self.normed: dict[tuple[object, int], Tensor] = {}
        """By a norm and the id of its input: the result, which the layer before made with its residual sum."""
        self.owes_an_update = False
        """Whether the attention in progress has left its keys and values to `attend`. A hook may run any model."""

    def attend(
        self, attention: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, scaling: float, **__: object
    ) -> tuple[Tensor, None]:
        """Stands in for the cache's `update` and for the attention function. Tensors are [rows, heads, 1, head_dim]."""
        buffers, cache, self.owes_an_update = self.waiting.pop(attention), self.cache, False
        buffers.take_back()
        keys, values = buffers.keys, buffers.values
        new = q.squeeze(2), k.squeeze(2).to(keys.dtype), v.squeeze(2).to(values.dtype)
        own = *new, keys, values, cache.key_padding_mask, self.starts, cache.position
        if cache.prefixes:
            out = shared_decode_attention(*own, *cache.prefixes.of_layer(buffers.index), scaling)
        else:
            out = decode_attention(*own, scaling)
        buffers.show(cache.length + 1)
        return out.unsqueeze(1), None
