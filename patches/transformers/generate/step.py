"""What the layers of a text model need to know during a step, which has one token for each row or a few."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from accel._internal import entered
from accel.ops._decode_attention import decode_attention, shared_decode_attention
from accel.patches.transformers.generate.cache import InPlaceCache
from accel.plugin import Refusal, Unavailable

_NO_SLOTS = "accel: speculative decoding cannot continue, since {}. Use patch_all(skip='speculation')"


class Step:
    """It is entered in the context around the text model."""

    def __init__(self, layers: Sequence[Any], cache: InPlaceCache) -> None:
        self.cache, self.next_layer = cache, dict(pairwise(layers))
        attentions = [layer.self_attn for layer in layers if hasattr(layer, "self_attn")]
        self.waiting = dict(zip(attentions, cache.buffers, strict=True))
        """The attention modules that have yet to run, each with its keys and values."""
        self.unserved = set(cache.slots)
        """The indices of the recurrent layers that have yet to take their slots of states."""
        self.starts = cache.key_padding_mask.float().argmin(1)
        self.normed: dict[tuple[object, int], Tensor] = {}
        """By a norm and the id of its input: the result, which the layer before made with its residual sum."""
        self.owes_an_update = False
        """Whether the attention in progress has left its keys and values to `attend`. A hook may run any model."""

    def attend(
        self, attention: Any, q: Tensor, k: Tensor, v: Tensor, *_: object, scaling: float, **__: object
    ) -> tuple[Tensor, None]:
        """Stands in for the cache's `update` and the attention function. Tensors are [rows, heads, tokens, width]."""
        buffers, cache, self.owes_an_update = self.waiting.pop(attention), self.cache, False
        buffers.take_back()
        keys, values = buffers.keys, buffers.values
        tokens = q.shape[2]
        q, k, v = (t.squeeze(2) if tokens == 1 else t.transpose(1, 2) for t in (q, k, v))
        own = q, k.to(keys.dtype), v.to(values.dtype), keys, values, cache.key_padding_mask, self.starts, cache.position
        if cache.prefixes:
            out = shared_decode_attention(*own, *cache.prefixes.of_layer(buffers.index), scaling)
        else:
            out = decode_attention(*own, scaling)
        buffers.show(cache.length + tokens)
        return out.unsqueeze(1) if tokens == 1 else out, None

    def take_slots(self, delta_net: Any, refusal: Refusal | None) -> tuple[Any, ...]:
        """Its slots, and where each row starts. Stock cannot take over, since it would start from other states."""
        if refusal or delta_net.layer_idx not in self.unserved:
            raise RuntimeError(_NO_SLOTS.format(refusal or "a linear attention layer ran twice in one step"))
        self.unserved.remove(delta_net.layer_idx)
        return *self.cache.slots[delta_net.layer_idx], self.cache.last


def run_step(model: Any, cache: InPlaceCache, inputs: Mapping[str, Any]) -> Any:
    """An eager call of a text model. Raises `Unavailable` if stock has to take the step again."""
    step = Step(model.layers, cache)
    with entered(step):
        output = model(**inputs, attention_mask=cache.no_mask)
    if step.unserved:
        raise RuntimeError(_NO_SLOTS.format("a linear attention layer did not run accel's decoding step"))
    if step.waiting and cache.recurrent:  # whose states have moved on, so that stock cannot take the step again
        raise RuntimeError(
            "accel: a decoder layer did not call accel's attention during a decoding step. Use "
            "patch_all(skip='generate')"
        )
    if step.waiting:
        cache.show(cache.length)  # which takes back what stock's `update` has appended
        raise Unavailable(Refusal("replaced", "a layer", "did not call accel's attention"))
    return output
