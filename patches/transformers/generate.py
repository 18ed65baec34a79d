"""`generate` with its cache written in place, and its steps replayed from a graph.

Only the call of the text model changes. The loop, with its sampling, stopping and streaming, stays transformers', and
so does all that wraps the model. This can go once transformers decodes images and text like this by itself.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._decode._cache import attending, cached_length
from accel._decode._decoder import Decoder
from accel._decode._graph import generating
from accel._decode._step import current_step
from accel._models._families import Family
from accel._splicing._splice import Splice, reroute, rewrite
from accel._support._log import Unavailable, note_fallback
from accel.patches.transformers.callees import text_model_call
from accel.patches.transformers.generate_guards import (
    StepGuard,
    cache_in,
    is_one_token,
    why_cache_is_stock,
    why_call_is_stock,
)
from accel.patches.transformers.splicers import Splicer, Together, Undo

LOOPS = "transformers.generation.utils"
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
_use_graphs = False


@dataclass
class _Call:
    """One of `generate`."""

    cache: Any
    most_steps: int
    reason: str | None
    """Why the rest of it is left to stock."""
    has_prefilled: bool = False
    began_empty: bool = False
    decoder: Decoder | None = None

    def claims(self, cache: Any) -> bool:
        """PEFT's prefix tuning puts a cache of its own in the place of the empty one."""
        if self.began_empty and cached_length(self.cache):  # `compact` may have made the prefill
            self.has_prefilled, self.began_empty = True, False
        if not (self.has_prefilled or self.reason or cache is None or cached_length(self.cache)):
            self.cache, self.reason, self.began_empty = cache, why_cache_is_stock(cache), False
        return cache is self.cache


class _Current(threading.local):
    call: _Call | None = None


_current = _Current()


def _loop(loop: Callable[..., Any], model: Any, input_ids: Tensor, **options: Any) -> Any:
    if is_dynamo_compiling():
        return loop(model, input_ids, **options)
    most_steps = (options["generation_config"].max_length or 1 << 30) - input_ids.shape[1] - 1
    call = _Call(cache_in(options), most_steps, why_call_is_stock(loop, options))
    call.began_empty = not (call.reason or cached_length(call.cache))
    with generating(model.device):  # to the very end, since a wait for the device would break another call's capture
        outer, _current.call = _current.call, call
        try:
            return loop(model, input_ids, **options)
        finally:
            _current.call = outer
            if call.decoder:
                call.decoder.close()


def watch_calls(module: ModuleType) -> Splice:
    return reroute(module, "GenerationMixin.generate", {"decoding_method": _loop})


def allow_graphs(_: ModuleType) -> Undo:
    def switch(on: bool) -> None:
        global _use_graphs
        _use_graphs = on

    switch(True)
    return partial(switch, False)


def _text_model(guard: StepGuard, model: Any, **inputs: Any) -> Any:
    call = None if is_dynamo_compiling() else _current.call
    if call is None or not call.claims(cache_in(inputs)):  # a logits processor may call the model too
        return model(**inputs)
    if call.has_prefilled:
        if not call.reason and is_one_token(inputs, call.cache):
            try:
                return _step(guard, call, model, dict(inputs))
            except Unavailable as error:
                call.reason = str(error)
        if call.reason:
            note_fallback("generate", "", call.reason)
    call.has_prefilled = True
    return model(**inputs)


def _step(guard: StepGuard, call: _Call, model: Any, inputs: dict[str, Any]) -> Any:
    attention_mask = inputs.pop("attention_mask", None)
    if inputs.get("position_ids") is None and inputs.get("cache_position") is None:  # as with PEFT's prompt tuning
        inputs["position_ids"] = _next_positions(attending(call.cache.layers)[0].keys)
    if call.decoder and (output := call.decoder.replay(inputs, attention_mask)):
        return output
    if reason := guard.objection(model, call.cache, inputs):
        raise Unavailable(reason)
    call.decoder = call.decoder or Decoder(model, call.cache.layers, call.most_steps, use_graphs=_use_graphs)
    return call.decoder.run(inputs, attention_mask)


def _next_positions(keys: Tensor) -> Tensor:
    """The text model would take these from the cache's length, which a graph would keep."""
    rows, _, length, _ = keys.shape
    return keys.new_full((rows, 1), length, dtype=torch.int64)


def _take_the_steps(family: Family, module: ModuleType) -> Splice:
    path, callee = text_model_call(family, module)
    return reroute(module, path, {callee: partial(_text_model, StepGuard(family, module))})


def _update(update: Any, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
    """In a step, the attention writes k and v."""
    step = current_step()
    return (k, v) if step and step.is_on(getattr(update, "__self__", None)) else update(k, v, *rest, **options)


def _hold_back_the_update(family: Family, module: ModuleType) -> Splice:
    helpers = dict.fromkeys(["cache.update", "past_key_values.update"], _update)
    return reroute(module, f"{family.name('attention', module)}.forward", helpers)


def _attention(interface: Any, attention: Any) -> Any:
    step = current_step()
    return step.attend if step and attention in step.waiting else interface


def _attend_in_place(family: Family, module: ModuleType) -> Splice:
    return rewrite(
        module,
        f"{family.name('attention', module)}.forward",
        pattern=_CHOICES_OF_ATTENTION,
        template="""
            ...
            attention_interface = in_step(attention_interface, self)
        """,
        helpers={"in_step": _attention},
    )


SPLICERS: list[Splicer] = [Together(_hold_back_the_update, _attend_in_place, _take_the_steps)]
