"""`generate` with its cache written in place, and its steps replayed from a graph.

Only the call of the text model changes. The loop, with its sampling, stopping and streaming, stays transformers', and
so does all that wraps the model. This can go once transformers decodes images and text like this by itself.
"""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import (
    Status,
    Superseded,
    assign,
    contains,
    current,
    entered,
    graphs_for,
    is_on,
    refusal_in,
    require_statements,
    using,
)
from accel.patches.transformers.caches import cache_in, cached_length, why_not_a_plain_cache
from accel.patches.transformers.calls import GENERATION
from accel.patches.transformers.generate.call import Generation
from accel.patches.transformers.generate.casts import keeping_casts
from accel.patches.transformers.generate.decoder import Length
from accel.patches.transformers.generate.guards import StepGuard, is_one_token, step_guards, why_not_the_call
from accel.patches.transformers.generate.step import Step
from accel.patches.transformers.modeling import Modeling, per_family
from accel.patches.transformers.reuse.advice import note_prompts
from accel.patches.transformers.reuse.call import Reusing
from accel.patches.transformers.speculation.planning import plan_speculation
from accel.patches.transformers.speculation.runner import Runner
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, reroute, rewrite

_GRADIENTS = Refusal("unsupported", "gradients", "are enabled, so the KV cache cannot be written in place")
_OTHER_MODEL = Refusal("replaced", "the text model", "was swapped for another one after the first decoding step")
_SKIPPED = Refusal(
    "switched off", "the patch generate", "is off, and reuse needs it to keep the KV cache between calls"
)
_new_caches: weakref.WeakSet[Any] = weakref.WeakSet()  # from when `generate` makes one until its loop begins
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


class _Streamer:
    """The caller's streamer. Whoever waits for its end in another thread goes on to use the cache."""

    def __init__(self, streamer: Any, call: Generation) -> None:
        self._streamer, self._call = streamer, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def end(self) -> Any:
        self._call.keep_answers()
        self._call.end()
        return self._streamer.end()


def _loop(loop: Callable[..., Any], model: Any, input_ids: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling():
        return loop(model, input_ids, **options)
    if speculation := plan_speculation(loop, model, options):
        return speculation.run(_loop, input_ids)
    cache, config, criteria = cache_in(options), options["generation_config"], options["stopping_criteria"]
    call = Generation(model, cache, Length.of(config, criteria, input_ids.shape[1]), why_not_the_call(loop, options))
    if not call.refusal:
        call.shows_the_cache = bool(config.return_dict_in_generate) or cache not in _new_caches
        _new_caches.discard(cache)
        call.pads_finished_rows = any(hasattr(each, "eos_token_id") for each in criteria)
        call.streamer = options.get("streamer")
    if is_on("reuse"):
        call.reusing = Reusing(model, options, call.refusal if is_on("generate") else _SKIPPED)
    elif call.began_empty:
        note_prompts(model, input_ids, options.get("attention_mask"))
    casts = keeping_casts(model, len(input_ids), dict(options))  # which looks at the caller's own streamer
    if call.streamer is not None:
        options["streamer"] = _Streamer(call.streamer, call)
    # To the very end, since a wait for the device would break another call's capture.
    with using(model.device), casts, entered(call):
        try:
            result = loop(model, input_ids, **options)
            call.keep_answers()
            return result
        finally:
            call.end()


def _prepare_cache(prepare: Callable[..., Any], config: Any, options: Any, *args: Any, **more: Any) -> Any:
    is_given = cache_in(options) is not None
    result = prepare(config, options, *args, **more)
    if not (is_given or is_dynamo_compiling() or config.cache_implementation or cache_in(options) is None):
        _new_caches.add(cache_in(options))
    return result


def _watch_calls(module: ModuleType) -> None:
    helpers = {"decoding_method": _loop, "self._prepare_cache_for_generation": _prepare_cache}
    reroute(module, "GenerationMixin.generate", helpers)  # type: ignore[arg-type]


def _text_model(guard: StepGuard, model: Any, **inputs: Any) -> Any:
    runner = current(Runner)
    if runner and cache_in(inputs) is runner.cache:
        return runner.call_text_model(model, inputs, partial(_prefill_or_step, guard, model))
    return _prefill_or_step(guard, model, inputs)


def _prefill_or_step(guard: StepGuard, model: Any, inputs: dict[str, Any]) -> Any:
    call = current(Generation)
    if call is None or current(Step) is not None:  # a hook may call any model
        return model(**inputs)
    if not call.is_prefilled and call.began_empty and cached_length(call.cache):
        call.is_prefilled = True  # by `compact`, which calls the text model itself
    cache = cache_in(inputs)
    if not call.is_prefilled:
        _note_prefill(call, cache)
        if prefill := call.resumable(model, inputs):
            return prefill.run(inputs)
    elif cache is call.cache:  # a logits processor may call a model too
        if call.reusing:
            call.reusing.note_step(model, inputs, has_a_graph=bool(call.decoder and call.decoder.replays.capture))
        refusal = _why_not_this_step(call, model)
        if not (refusal or call.refusal) and is_one_token(inputs, cache, call.rows):
            try:
                return call.step(guard, model, dict(inputs))
            except Unavailable as error:
                call.refusal = refusal_in(error, "the step")
        note_refusal("generate", refusal or call.refusal)
        return call.unless_stopped() or model(**inputs)
    return model(**inputs)


def text_model_of(family_module: str, model: Any, **inputs: Any) -> Any:
    """For a call of the text model in another library's forward."""
    guard = step_guards.get(family_module)
    return _text_model(guard, model, **inputs) if guard else model(**inputs)


def _why_not_this_step(call: Generation, model: Any) -> Refusal | None:
    if torch.is_grad_enabled():
        return _GRADIENTS
    return _OTHER_MODEL if call.decoder and call.decoder.model is not model else None


def _note_prefill(call: Generation, cache: Any) -> None:
    if call.began_empty and cache is not None:  # PEFT's prefix tuning puts a cache of its own in the empty one's place
        call.shows_the_cache |= cache is not call.cache
        call.cache, call.refusal = cache, why_not_a_plain_cache(cache)
    call.is_prefilled = cache is call.cache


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
    assign(step_guards, model.family.module, guard)
    with contextlib.suppress(Superseded):  # by a forward that gets `text_model_of`
        reroute(model.module, path, {text_model: partial(_text_model, guard)})


def _check(stop_check: Any, unfinished: Tensor, tokens: Tensor, length: int) -> Any:
    call = current(Generation)
    if call is None or type(stop_check).__name__ != "StopCheck":  # transformers' other kind is deferred already
        return stop_check(unfinished, tokens, length)
    return call.check(lambda *tensors: stop_check(*tensors, length), unfinished, tokens)


def _checked(has_finished: Tensor, unfinished: Tensor) -> Any:
    """In releases whose loop makes the check itself."""
    call = current(Generation)
    return call.check(lambda flags: flags.max() == 0, unfinished) if call else has_finished


def _has_stopped() -> bool:
    call = current(Generation)
    return call is not None and call.has_stopped()


def _watch_the_stop_check(module: ModuleType) -> None:
    path, check = "GenerationMixin._sample", "this_peer_finished = unfinished_sequences.max() == 0"
    if contains(module, path, check):
        template = "...\nthis_peer_finished = checked(this_peer_finished, unfinished_sequences)"
        rewrite(module, path, pattern=check, template=template, helpers={"checked": _checked})
    else:
        check = "this_peer_finished = stop_check(unfinished_sequences, next_tokens, input_ids.shape[1])"
        require_statements(module, path, check)
        reroute(module, path, {"stop_check": _check})
    after_the_forward = "if synced_gpus and this_peer_finished:\n    continue"
    template = "if has_stopped(): break\n..."
    rewrite(module, path, pattern=after_the_forward, template=template, helpers={"has_stopped": _has_stopped})


def _advice(status: Status) -> str:
    has_graphs = any(map(graphs_for, {model.device.partition(":")[0] for model in status.models} - {"cpu"}))
    for fallback in status.fallbacks:
        if has_graphs and fallback.name in ("generate", "decode_graph"):
            return f"A call of generate ran without a graph, since {fallback.reason}."
    return ""


_OPS = "decode_attention", "shared_decode_attention", "linear_qkv"
PATCHES = [
    Patch("generate", GENERATION, _watch_calls, ops=_OPS, label="decoding", advice=_advice),
    Patch("decode_graph", GENERATION, _watch_calls),  # the decoder asks whether it is on
    Patch("generate", GENERATION, _watch_the_stop_check, ops=_OPS),
    Patch("stop_check", GENERATION, _watch_the_stop_check),  # and the call whether this is
    Patch("decode_casts", GENERATION, _watch_calls),  # and `keeping_casts` whether this is
    *per_family("generate", _take_the_steps, ops=_OPS),
]
