"""A whole model in a speculative call: the one that checks, or an assistant.

Its prefill is stock's loop, stopped after one token, so it takes images as in any release. Each step is a call of the
model's own forward, in which only the call of the text model changes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from accel._internal import entered, why_not_all_tolerated
from accel.patches.transformers.attention_guards import why_no_cache_is_filled, why_not_static_rope
from accel.patches.transformers.caches import cached_length, is_set, tokens_in, why_not_a_plain_cache
from accel.patches.transformers.generate.guards import OUTPUTS, decoder_of, guard_of
from accel.patches.transformers.layers.delta_step import why_not_all_served
from accel.patches.transformers.module_guards import why_every_token_counts
from accel.patches.transformers.speculation.ragged import RaggedDecoder, recording
from accel.plugin import Refusal

T = TypeVar("T")
LAST = (-1,)  # as `hidden_layers`: the text model's output, after its final norm
_NOT_REACHED = (
    "accel: speculative decoding cannot continue, since the model has replaced its KV cache, as prefix tuning does"
)


def why_not_ragged(model: Any, cache: Any, options: Mapping[str, Any]) -> Refusal | None:
    """For a text model, before its prefill."""
    guard = guard_of(model)
    if guard is None:
        return Refusal("unsupported", type(model).__name__, "is not a text model that accel's decoding supports")
    for name in OUTPUTS:
        if is_set(name, model.config, options):
            return Refusal("unsupported", name, "is set")
    if len(cache.layers) not in (0, len(model.layers)):
        return Refusal("unsupported", "the cache", "has a different number of layers from the model")
    if len({weight.device for weight in model.parameters()}) > 1:
        return Refusal("sharded", "the weights", "are on several devices")
    if refusal := why_no_cache_is_filled(model):
        return refusal
    refusal = guard.why_not_the_code(model, cache) or guard.why_not_the_model(model) or why_not_all_served(model, cache)
    # A hook on any part may treat the last position apart, as aLoRA does.
    refusal = refusal or why_not_all_tolerated(model, "reshape")
    return refusal or why_not_static_rope(model) or why_every_token_counts(model)


def why_not_a_runner(owner: Any, cache: Any, options: Mapping[str, Any]) -> Refusal | None:
    """Its steps give the model's forward nothing but ids, and call none of the loop's methods."""
    model = decoder_of(owner)
    refusal, guard = why_not_a_plain_cache(cache) or why_not_ragged(model, cache, options), guard_of(model)
    if refusal or not guard:
        return refusal
    owner = getattr(owner, "get_base_model", lambda: owner)()  # beneath PEFT
    if any(each._compiled_call_impl is not None for each in (owner, owner.base_model)):
        return Refusal("compiling", type(owner).__name__, "is compiled")
    return guard.why_not_the_forwards(owner, "_assisted_decoding", "_get_candidate_generator")


class Runner:
    """Of `owner`, which has passed `why_not_a_runner`. It is entered in the context around each forward.

    With `hidden_layers`, `hidden` has the hidden states at those indices side by side, for the latest call's tokens.
    """

    decoder: RaggedDecoder
    mask: Tensor | None
    positions: Tensor
    """Those of the prefill."""

    def __init__(self, owner: Any, cache: Any, hidden_layers: Sequence[int] = ()) -> None:
        self.owner, self.cache, self._hidden_layers = owner, cache, tuple(hidden_layers)
        self._recorded = () if self._hidden_layers == LAST else self._hidden_layers
        self.hidden: Tensor | None = None
        self._model: Any = None
        self._is_prefilled = False

    def prefill(self, run: Callable[[], T]) -> T:
        with entered(self):
            result = run()
        if self._model is None:
            raise RuntimeError(_NOT_REACHED)
        return result

    def repeat_rows(self, times: int) -> None:
        """After the prefill, as `num_return_sequences` does before it."""
        rows = torch.arange(self.positions.shape[-2], device=self.positions.device).repeat_interleave(times)
        self.cache.reorder_cache(rows)
        self.positions = self.positions.index_select(-2, rows)
        self.mask = None if self.mask is None else self.mask.index_select(0, rows)

    def begin_steps(self, widest: int, may_change: bool) -> None:
        guard = guard_of(self._model)
        assert guard
        last = self.positions[..., -1:]
        self.decoder = RaggedDecoder(guard, self._model, self.cache, self.mask, last, widest, may_change)
        self._is_prefilled = True

    def logits(self, input_ids: Tensor) -> Tensor:
        """[rows, tokens, vocabulary], for tokens that follow each row's accepted ones."""
        # With position ids, the forward computes none. The decoder puts its own in their place.
        inputs = {"position_ids": self.decoder.offsets, self.decoder.guard.cache_name: self.cache}
        with entered(self):
            logits: Tensor = self.owner(input_ids=input_ids, **inputs, use_cache=True, return_dict=True).logits
        return logits

    def call_text_model(self, model: Any, inputs: dict[str, Any], as_usual: Callable[[dict[str, Any]], Any]) -> Any:
        if not self._is_prefilled:
            return self._prefill(model, inputs, as_usual)
        names = "input_ids", "inputs_embeds", "use_cache"
        output = self.decoder.step({name: inputs.get(name) for name in names}, self._recorded)
        self.hidden = self._take_hidden(output)
        return output

    def _prefill(self, model: Any, inputs: dict[str, Any], as_usual: Callable[[dict[str, Any]], Any]) -> Any:
        """Or one chunk of it."""
        tokens = tokens_in(inputs)
        positions = inputs.get("position_ids")
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None] + cached_length(self.cache)
        positions = positions.expand(*positions.shape[:-2], *tokens.shape[:2])
        is_first = self._model is None
        self.positions = positions if is_first else torch.cat([self.positions, positions], -1)
        self._model, self.mask = model, inputs.get("attention_mask")
        if not self._hidden_layers:
            return as_usual(inputs)
        # A drafter needs them for every position, so no prefix is reused.
        output = recording(lambda given: model(**given), inputs, self._recorded)
        hidden = self._take_hidden(output)
        self.hidden = hidden if is_first else torch.cat([self.hidden, hidden], 1)  # type: ignore[list-item]
        return output

    def _take_hidden(self, output: Any) -> Tensor | None:
        if self._recorded:
            return torch.cat(output.hidden_states, -1)
        return output.last_hidden_state if self._hidden_layers else None
