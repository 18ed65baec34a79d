"""When a call of `generate`, or a step of it, falls back to stock, and when a step is not replayed."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from accel._internal import author_of, has_forward_of, transform
from accel.patches.transformers.attention_guards import TextModelGuard, why_not_static_rope
from accel.patches.transformers.caches import (
    ATTENTION_OPTIONS,
    CACHE_NAMES,
    attending,
    cache_in,
    cached_length,
    is_set,
    tokens_in,
    why_not_a_plain_cache,
)
from accel.patches.transformers.modeling import Modeling
from accel.patches.transformers.module_guards import why_noisy, why_not_a_known_tensor, why_not_known
from accel.plugin import Bypassed, Refusal, is_plain, why_not_tolerated

_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}
OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# The methods of a model that run between two steps, and whose code they may be.
LOOP_METHODS = (
    *("_sample", "_has_unfinished_sequences"),
    *("_update_model_kwargs_for_generation", "prepare_inputs_for_generation"),
)
_HOMES_OF_METHODS = ("transformers.", "peft.peft_model", "torch.utils._contextlib")
_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer")
# Unless they are given other code to call, the classes in these see only tokens and scores.
_HOMES_OF_CALLBACKS = (
    "transformers.generation.logits_process",
    "transformers.generation.stopping_criteria",
    "transformers.generation.streamers",
    "transformers.cli.serving.utils",
)


def why_not_the_call(loop: Callable[..., Any], options: Mapping[str, Any]) -> Refusal | None:
    name = "_assisted_decoding" if options["generation_config"].is_assistant else getattr(loop, "__name__", "")
    if name != "_sample":
        return Refusal(
            "unsupported", _LOOPS.get(name, "a custom loop"), "may change the KV cache between decoding steps"
        )
    if options.get("synced_gpus"):
        return Refusal("sharded", "synced_gpus", "is set")
    if not options.get("use_cache", True):
        return Refusal("unsupported", "use_cache", "is off")
    if cache_in(options) is None:
        return Refusal("unsupported", "the model", "creates its own KV cache instead of using one from generate")
    return why_not_a_plain_cache(cache_in(options))


def is_one_token(inputs: Mapping[str, Any], cache: Any, count_rows: Callable[[], int]) -> bool:
    """Whether the text model gets one token of text for each row of the cache. A chunk of a prefill may have more."""
    new = tokens_in(inputs)
    if new is None or not cached_length(cache) or inputs.get("visual_pos_masks") is not None:
        return False
    rows, length = count_rows(), cached_length(cache)
    mask = inputs.get("attention_mask")
    return new.shape[:2] == (rows, 1) and (mask is None or getattr(mask, "shape", None) == (rows, length + 1))


class StepGuard(TextModelGuard):
    """A step also goes around the cache's `update`. A recurrent layer has a guard of its own."""

    def __init__(self, model: Modeling) -> None:
        super().__init__(model)
        parts = [part for part in ("head", "body") if part in model.family.parts]
        self.cache_name = next(name for name in CACHE_NAMES if name in model.variables(model.forward("text_model")))
        self._around = [Bypassed(model.kind(part), policy="replay") for part in parts]

    def why_not(self, model: Any, cache: Any, inputs: Mapping[str, Any]) -> Refusal | None:
        return (
            self.why_not_the_code(model, cache)
            or _why_not_the_inputs(model.config, inputs)
            or self.why_not_the_model(model)
            or why_not_the_states(cache, len(model.layers))
        )

    def why_not_the_model(self, model: Any) -> Refusal | None:
        parts = ["text_model", "layer", "attention"]
        return why_not_the_callers(model) or self.why_not_layers(model, list(model.layers), parts)

    def why_not_the_code(self, model: Any, cache: Any) -> Refusal | None:
        """What can be replaced outside the model, and a graph would not notice."""
        return transform() or self.why_not_attention(model.config) or self.why_not_the_cache(cache)

    def why_not_an_extra_forward(self, owner: Any) -> Refusal | None:
        """Whoever has code around the text model, or in the LM head, would see one forward more than stock makes."""
        if refusal := self.why_not_the_forwards(owner):
            return refusal
        parts = owner.get_input_embeddings(), owner.get_output_embeddings()
        return next(filter(None, (why_not_known(part, "replay") for part in parts)), None)

    def why_not_the_forwards(self, owner: Any, *methods: str) -> Refusal | None:
        """Those around the text model, the loop's methods, and any further ones."""
        if refusal := why_not_its_own(owner, *LOOP_METHODS, *methods):
            return refusal
        for module, stock in zip((owner, owner.base_model), self._around, strict=False):
            if not has_forward_of(type(module), stock.kind):
                return Refusal("replaced", type(module).__name__, "overrides the forward that accel knows")
            if refusal := why_not_tolerated(module, "repeat") or stock.code.why_not_stock(module):
                return refusal
        return None


step_guards: dict[str, StepGuard] = {}  # by the module of each family whose attention is patched


def decoder_of(model: Any) -> Any:
    """Its text model. In some releases, `get_decoder` of Omni's thinker returns the thinker."""
    found = model.get_decoder()
    return getattr(found, "model", found)


def guard_of(model: Any) -> StepGuard | None:
    """For a text model."""
    return next((each for each in step_guards.values() if isinstance(model, each.kinds["text_model"].kind)), None)


def why_not_its_own(module: Any, *names: str) -> Refusal | None:
    """Whether one of these methods is the caller's code. A wrapper of an instance's `forward` is left to a policy."""
    own = {name: vars(module).get(name) for name in names if name != "forward"}
    tables = [own, *(vars(kind) for kind in type(module).__mro__ if kind is not nn.Module)]
    for name, table in itertools.product(names, tables):
        method = table.get(name)
        while method is not None:
            if not author_of(method).startswith(_HOMES_OF_METHODS):
                return Refusal(
                    "replaced",
                    name,
                    f"has been replaced by code from {author_of(method)}, which runs between decoding steps",
                )
            method = getattr(method, "__wrapped__", None)
    return None


def why_not_fewer_rows(model: nn.Module) -> Refusal | None:
    return why_not_known(model, "reshape") or why_noisy(model) or why_not_static_rope(model)


def why_not_the_callers(model: Any) -> Refusal | None:
    """Those that lead to the attention function would see the step's stand-in for a mask, even in an eager step."""
    if refusal := why_not_tolerated(model, "replay"):
        return refusal
    for index, layer in enumerate(model.layers):
        attention = layer._modules.get("self_attn")
        if refusal := why_not_tolerated(layer, "replay") or (attention and why_not_tolerated(attention, "replay")):
            return refusal
        if getattr(attention, "layer_idx", index) != index:
            return Refusal(
                "unsupported", "the layers", "have layer_idx values that do not match their order in the model"
            )
    return None


def why_not_the_states(cache: Any, layers: int) -> Refusal | None:
    tensors = [states for layer in attending(cache.layers) for states in (layer.keys, layer.values)]
    if len(cache.layers) != layers or not all(isinstance(t, Tensor) and is_plain(t) for t in tensors):
        return Refusal("unsupported", "the cache", "does not hold plain tensors of keys and values for every layer")
    if len({t.device for t in tensors}) > 1:
        return Refusal("sharded", "the cache", "is on several devices")
    if len({t.shape for t in tensors}) > 1:
        return Refusal("unsupported", "the layers of the cache", "differ in shape")
    return None


def _why_not_the_inputs(config: Any, inputs: Mapping[str, Any]) -> Refusal | None:
    for name in OUTPUTS:
        if is_set(name, config, inputs):
            return Refusal("unsupported", name, "is set")
    if not inputs.get("return_dict", config.return_dict):
        return Refusal("unsupported", "return_dict", "is off")
    for name, value in inputs.items():
        is_simple = name in CACHE_NAMES or isinstance(value, Tensor | bool | int | float)
        if value is not None and (name in ATTENTION_OPTIONS or not is_simple):
            return Refusal(
                "unsupported", name, "is passed to the text model, and accel's decoding step does not support it"
            )
    return None


def why_not_replayable(model: nn.Module) -> Refusal | None:
    """A replay skips every module, so each must be stock."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if refusal := why_not_a_known_tensor(name, tensor, "replay"):
            return refusal
    if refusal := why_not_known(model, "replay"):
        return refusal
    if len({t.device for t in (*model.parameters(), *model.buffers())}) > 1:
        return Refusal("sharded", "the weights", "are on several devices")
    return None


def why_callbacks_may_write(options: Mapping[str, Any]) -> Refusal | None:
    """`options` are the loop's."""
    return next(filter(None, (_why_not_a_known_callback(options.get(name)) for name in _CALLBACKS)), None)


def _why_not_a_known_callback(callback: Any) -> Refusal | None:
    if callback is None:
        return None
    held = [*getattr(callback, "__dict__", {}).values(), *(callback if isinstance(callback, list) else ())]
    kinds = [kind for kind in type(callback).__mro__ if kind.__module__ not in ("builtins", "abc")]
    code = [*(kinds or [callback]), *(each for kind in kinds for each in vars(kind).values() if callable(each))]
    if type(callback) is not list and not all(author_of(each).startswith(_HOMES_OF_CALLBACKS) for each in code):
        name = getattr(callback, "__name__", type(callback).__name__)
        return Refusal("hooked", name, "is custom code that runs between decoding steps and could change the weights")
    called = [each for each in held if (callable(each) and not _is_a_tokenizer(each)) or isinstance(each, list)]
    return next(filter(None, map(_why_not_a_known_callback, called)), None)


def _is_a_tokenizer(value: object) -> bool:
    """Or a processor, which a streamer may have in its place."""
    return author_of(value).startswith("transformers.") and hasattr(value, "batch_decode")
