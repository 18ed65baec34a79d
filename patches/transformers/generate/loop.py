"""`generate` with its cache written in place, and its steps replayed from a graph.

Only the call of the text model changes. The loop, with its sampling, stopping and streaming, stays transformers', and
so does all that wraps the model. This can go once transformers decodes images and text like this by itself.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import Status, Superseded, assign, current, entered, graphs_for, refusal_in, using
from accel.patches.transformers.caches import attending, cache_in, cached_length, why_not_a_plain_cache
from accel.patches.transformers.calls import GENERATION
from accel.patches.transformers.generate.decoder import Decoder
from accel.patches.transformers.generate.guards import StepGuard, is_one_token, why_not_the_call
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.modeling import Modeling, per_family
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, reroute, rewrite

_ENDED = Refusal("absent", "the call", "has ended")
_GRADIENTS = Refusal("unsupported", "gradients", "are enabled, and autograd keeps each step's keys and values")
_OTHER_MODEL = Refusal("replaced", "the text model", "is not the one that took the first step")
_guards: dict[str, StepGuard] = {}  # by the module of each family whose attention is patched
_CHOICES_OF_ATTENTION = [
    """
    attention_interface: Callable = ALL_ATTENTION_FUNCTIONS.get_interface(
        self.config._attn_implementation, eager_attention_forward
    )
    """,
    """
    attention_interface: Callable = eager_attention_forward
    if self.config._attn_implementation != "eager":
        ...
    """,
]


@dataclass
class _Generation:
    """One call of `generate`."""

    cache: Any
    most_steps: int
    refusal: Refusal | None
    """Why the rest of it is left to stock."""
    began_empty: bool
    is_prefilled: bool = False
    decoder: Decoder | None = None

    def end(self) -> None:
        """From here on the cache is the caller's."""
        decoder, self.decoder, self.refusal = self.decoder, None, _ENDED
        if decoder:
            decoder.close()


class _Streamer:
    """The caller's streamer. Whoever waits for its end in another thread goes on to use the cache."""

    def __init__(self, streamer: Any, call: _Generation) -> None:
        self._streamer, self._call = streamer, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> Any:
        self._call.end()
        return self._streamer.end()


def _loop(loop: Callable[..., Any], model: Any, input_ids: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling():
        return loop(model, input_ids, **options)
    most_steps = (options["generation_config"].max_length or 1 << 30) - input_ids.shape[1] - 1
    cache, refusal = cache_in(options), why_not_the_call(loop, options)
    call = _Generation(cache, most_steps, refusal, began_empty=not (refusal or cached_length(cache)))
    if options.get("streamer") is not None and not refusal:
        options["streamer"] = _Streamer(options["streamer"], call)
    # To the very end, since a wait for the device would break another call's capture.
    with using(model.device), entered(call):
        try:
            return loop(model, input_ids, **options)
        finally:
            call.end()


def _watch_calls(module: ModuleType) -> None:
    reroute(module, "GenerationMixin.generate", {"decoding_method": _loop})


def _text_model(guard: StepGuard, model: Any, **inputs: Any) -> Any:
    call = current(_Generation)
    if call is None or current(Step) is not None:  # a hook may call any model
        return model(**inputs)
    if not call.is_prefilled and call.began_empty and cached_length(call.cache):
        call.is_prefilled = True  # by `compact`, which calls the text model itself
    cache = cache_in(inputs)
    if not call.is_prefilled:
        _note_prefill(call, cache)
    elif cache is call.cache:  # a logits processor may call a model too
        if note_refusal("generate", _why_not_this_step(call, model)):
            return model(**inputs)
        if not call.refusal and is_one_token(inputs, cache):
            try:
                return _step(guard, call, model, dict(inputs))
            except Unavailable as error:
                call.refusal = refusal_in(error, "the step")
        note_refusal("generate", call.refusal)
    return model(**inputs)


def text_model_of(family_module: str, model: Any, **inputs: Any) -> Any:
    """For a call of the text model in another library's forward."""
    guard = _guards.get(family_module)
    return _text_model(guard, model, **inputs) if guard else model(**inputs)


def _why_not_this_step(call: _Generation, model: Any) -> Refusal | None:
    if torch.is_grad_enabled():
        return _GRADIENTS
    return _OTHER_MODEL if call.decoder and call.decoder.model is not model else None


def _note_prefill(call: _Generation, cache: Any) -> None:
    if call.began_empty and cache is not None:  # PEFT's prefix tuning puts a cache of its own in the empty one's place
        call.cache, call.refusal = cache, why_not_a_plain_cache(cache)
    call.is_prefilled = cache is call.cache


def _step(guard: StepGuard, call: _Generation, model: Any, inputs: dict[str, Any]) -> Any:
    attention_mask = inputs.pop("attention_mask", None)
    if inputs.get("position_ids") is None and inputs.get("cache_position") is None:  # as with PEFT's prompt tuning
        inputs["position_ids"] = _next_positions(attending(call.cache.layers)[0].keys)
    call.decoder = call.decoder or Decoder(guard, model, call.cache, call.most_steps)
    return call.decoder.replay(inputs, attention_mask) or call.decoder.run(inputs, attention_mask)


def _next_positions(keys: Tensor) -> Tensor:
    """The text model would take these from the cache's length, which a graph would keep."""
    rows, _, length, _ = keys.shape
    return keys.new_full((rows, 1), length, dtype=torch.int64)


def _update(update: Any, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    """In a step, the attention writes k and v."""
    step = current(Step)
    if not (step and getattr(update, "__self__", None) is step.cache.source):
        return update(k, v, *rest, **options)
    step.owes_an_update = True
    return k, v


def _attention(interface: Any, attention: Any) -> Any:
    step = current(Step)
    return step.attend if step and step.owes_an_update and attention in step.waiting else interface


def _take_the_steps(model: Modeling) -> None:
    attention = model.forward("attention")
    reroute(model.module, attention, dict.fromkeys(["cache.update", "past_key_values.update"], _update))
    rewrite(
        model.module,
        attention,
        pattern=_CHOICES_OF_ATTENTION,
        template="...\nattention_interface = in_step(attention_interface, self)",
        helpers={"in_step": _attention},
    )
    path, text_model = model.text_model_call()
    guard = StepGuard(model)
    assign(_guards, model.family.module, guard)
    with contextlib.suppress(Superseded):  # by a forward that gets `text_model_of`
        reroute(model.module, path, {text_model: partial(_text_model, guard)})


def _advice(status: Status) -> str:
    has_graphs = any(graphs_for(model.device.partition(":")[0]) for model in status.models)
    for fallback in status.fallbacks:
        if has_graphs and fallback.name in ("generate", "decode_graph"):
            return f"A call of generate ran without a graph, since {fallback.reason}."
    return ""


_OPS = "decode_attention", "linear_qkv"
PATCHES = [
    Patch("generate", GENERATION, _watch_calls, ops=_OPS, label="decoding", advice=_advice),
    Patch("decode_graph", GENERATION, _watch_calls),  # the decoder asks whether it is on
    *per_family("generate", _take_the_steps, ops=_OPS),
]
