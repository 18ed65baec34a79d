"""Qwen3.5's MTP head as the drafter. After the first drafted token it reads its own output for the model's."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from accel._internal import attached_head, head_input, loaded_head, mtp_family, place_of
from accel.patches.transformers.generate.guards import guard_of
from accel.patches.transformers.layers.matmul import call_layer
from accel.patches.transformers.speculation.drafter import Autoregressive, Prompt
from accel.patches.transformers.speculation.ragged import RaggedDecoder
from accel.patches.transformers.speculation.runner import LAST, why_not_ragged
from accel.plugin import Refusal, Unavailable

_USUAL_DRAFT = 3  # tokens
_loaded: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # the head of each model that has drafted


class Mtp(Autoregressive):
    """Raises `Unavailable` for a model that is left to stock."""

    hidden_layers = LAST

    def __init__(self, target: Any, most: int | None) -> None:
        if not mtp_family(target):
            raise Unavailable(Refusal("unsupported", "use_mtp", "is set for a model other than Qwen3.5"))
        self.most, self._target, self._head = most or _USUAL_DRAFT, target, _head_of(target)
        self._cache = sys.modules["transformers.cache_utils"].DynamicCache(config=self._head.config)
        if refusal := why_not_ragged(self._head, self._cache, {}):
            raise Unavailable(refusal._replace(predicate=f"{refusal.predicate}, in the MTP head"))

    def start(self, prompt: Prompt) -> None:
        """Each hidden state goes with the next token, and that token's position, as in transformers' `MtpModel`."""
        assert prompt.hidden is not None
        length = min(prompt.hidden.shape[1], prompt.input_ids.shape[1])  # without the tokens in the caller's cache
        hidden, ids = prompt.hidden[:, -length:-1], prompt.input_ids[:, -length:][:, 1:]
        positions, mask = prompt.positions[..., -length:][..., 1:], prompt.mask
        mask = None if mask is None else mask[:, -length:-1] * mask[:, -length:][:, 1:]
        if not ids.shape[1]:  # a cache cannot be empty, so it begins with padding
            hidden, ids, positions = prompt.hidden[:, -1:], prompt.input_ids[:, -1:], prompt.positions[..., -1:]
            mask = torch.zeros_like(ids)
        head, guard = self._head, guard_of(self._head)
        assert guard
        inputs = self._inputs(ids, hidden) | {guard.cache_name: self._cache}
        device = inputs["inputs_embeds"].device
        mask, positions = None if mask is None else mask.to(device), positions.to(device)
        head(**inputs, attention_mask=mask, position_ids=positions)
        last = positions[..., -1:]
        self.decoder = RaggedDecoder(guard, head, self._cache, mask, last, self.most + 1, prompt.may_change)

    def step(self, input_ids: Tensor, hidden: Tensor | None) -> Tensor:
        assert hidden is not None
        result: Tensor = self.decoder.step(self._inputs(input_ids, hidden)).last_hidden_state
        return result

    def logits(self, result: Tensor) -> Tensor:
        logits: Tensor = call_layer(self._target.lm_head, result)
        return logits

    def _inputs(self, input_ids: Tensor, hidden: Tensor) -> dict[str, Any]:
        embeds = self._target.get_input_embeddings()(input_ids)
        return {"inputs_embeds": head_input(self._head, embeds, hidden, call_layer), "use_cache": True}


def _head_of(target: Any) -> Any:
    if (head := attached_head(target)) is not None:
        _loaded.pop(target, None)
        return head
    if target in _loaded and (_loaded[target].device, _loaded[target].dtype) != place_of(target):
        del _loaded[target]  # a cast would keep the rounding of the earlier dtype
    if target not in _loaded:
        try:
            with torch.inference_mode(False):
                _loaded[target] = loaded_head(target).eval().requires_grad_(False)
        except Unavailable as error:
            raise ValueError(f"use_mtp=True needs an MTP head, but {error}") from error
    return _loaded[target]
