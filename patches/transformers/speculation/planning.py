"""Which calls of `generate` accel speculates on, and with which drafter. transformers' own arguments ask for each.

This can go once transformers' assisted decoding takes batches and images, and these drafters.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from accel._internal import current, entered, is_on, mtp_family, refusal_in
from accel.patches.transformers.caches import cache_in, cached_length
from accel.patches.transformers.calls import GENERATION
from accel.patches.transformers.generate.guards import OUTPUTS
from accel.patches.transformers.speculation.assistant import Assistant
from accel.patches.transformers.speculation.dflash import DFlash, is_dflash
from accel.patches.transformers.speculation.drafter import Drafter
from accel.patches.transformers.speculation.lookup import LONGEST_MATCH, Lookup
from accel.patches.transformers.speculation.mtp import Mtp
from accel.patches.transformers.speculation.rounds import Speculation
from accel.patches.transformers.speculation.runner import why_not_a_runner
from accel.plugin import Patch, Refusal, Unavailable, note_refusal, reroute, rewrite

_USUAL_DRAFT = 4  # tokens
_STOCKS_DRAFT = 20  # its default, which it cuts short by reading the drafter's confidence on the host
_LIMITS_OF_STOCK = ("num_return_sequences has to be 1", "not supported with stateful models")


@dataclass
class _Request:
    """Entered around `generate`."""

    given: Mapping[str, Any]
    """Its keywords, with the pixels that the loop no longer gets."""
    objection: ValueError | None = None
    """Stock's, to a call that only accel can serve."""


def _requested(keywords: Mapping[str, Any]) -> AbstractContextManager[None]:
    return nullcontext() if is_dynamo_compiling() else entered(_Request(dict(keywords)))


def _validate(validate: Callable[..., Any], *args: Any, **options: Any) -> None:
    try:
        validate(*args, **options)
    except ValueError as error:
        request = current(_Request)
        if not (request and is_on("generate") and any(limit in str(error) for limit in _LIMITS_OF_STOCK)):
            raise
        request.objection = error


def plan_speculation(loop: Callable[..., Any], owner: Any, options: Mapping[str, Any]) -> Speculation | None:
    """None if the loop is to run as it is."""
    request = current(_Request)
    if request is None:
        return None
    objection, request.objection = request.objection, None
    if getattr(loop, "__name__", "") == "_assisted_decoding":
        try:
            if refusal := _why_not(owner, options):
                raise Unavailable(refusal)
            drafter = _drafter(owner, options, request.given)
            return Speculation(owner, drafter, options, is_given=cache_in(request.given) is not None)
        except Unavailable as error:
            note_refusal("speculation", refusal := refusal_in(error, "the drafter"))
            if is_dflash(options.get("assistant_model")):  # which stock cannot run
                raise ValueError(f"accel cannot use the DFlash draft, since {refusal}") from error
            if _asks_for_mtp(options["generation_config"]) and _has_only_our_head(owner):
                raise ValueError(f"accel cannot use the MTP head, since {refusal}") from error
    if objection:
        raise objection
    return None


def _has_only_our_head(owner: Any) -> bool:
    return bool(mtp_family(owner)) and getattr(owner.config.get_text_config(), "num_mtp_layers", None) is None


def _asks_for_mtp(config: Any) -> bool:
    """Prompt lookup comes first."""
    return bool(getattr(config, "use_mtp", None)) and config.prompt_lookup_num_tokens is None


def _why_not(owner: Any, options: Mapping[str, Any]) -> Refusal | None:
    config, cache = options["generation_config"], cache_in(options)
    for name in ("assistant_early_exit", "assistant_ensemble_weight", *OUTPUTS):
        if getattr(config, name, None):
            return Refusal("unsupported", name, "is set")
    for name in ("synced_gpus", "assistant_tokenizer", "inputs_embeds"):
        if options.get(name) is not None and options[name] is not False:
            return Refusal("sharded" if name == "synced_gpus" else "unsupported", name, "is passed")
    if cache is None or not options.get("use_cache", True):
        return Refusal("unsupported", "use_cache", "is off")
    if torch.is_grad_enabled():
        return Refusal("unsupported", "gradients", "are enabled")
    if isinstance(options.get("logits_to_keep"), Tensor):
        return Refusal("unsupported", "logits_to_keep", "is a tensor of positions instead of a number")
    if refusal := why_not_a_runner(owner, cache, options):
        return refusal
    mask = options.get("attention_mask")  # from which some releases work out the positions after padding
    return (
        None
        if mask is None or mask[:, -1].all()
        else Refusal("unsupported", "a sequence", "of the batch is padded on the right (pad on the left)")
    )


def _drafter(owner: Any, options: Mapping[str, Any], given: Mapping[str, Any]) -> Drafter:
    """In stock's order of precedence. Raises `Unavailable`."""
    config, assistant = options["generation_config"], options.get("assistant_model")
    if (most := config.prompt_lookup_num_tokens) is not None:
        longest_match = config.max_matching_ngram_size or LONGEST_MATCH
        if min(most, longest_match) < 1:
            raise ValueError("prompt_lookup_num_tokens and max_matching_ngram_size must be at least 1")
        return Lookup(most, longest_match)
    configs = config, getattr(assistant, "generation_config", None)
    lengths = [getattr(each, "num_assistant_tokens", None) for each in configs]
    asked_for = next((max(int(length), 1) for length in lengths if length not in (None, _STOCKS_DRAFT)), None)
    if not getattr(config, "use_mtp", None) and is_dflash(assistant):
        return DFlash(assistant, owner, asked_for)
    if getattr(config, "use_mtp", None):
        return Mtp(owner, asked_for)
    if getattr(config, "speculation_type", None):
        raise Unavailable(Refusal("unsupported", "speculation_type", "is set"))
    given = {} if cached_length(cache_in(options)) else given  # whose pixels may be those of the new tokens alone
    return Assistant(assistant, owner, asked_for or _USUAL_DRAFT, given, config.num_return_sequences or 1)


def _take_requests(module: ModuleType) -> None:
    path = "GenerationMixin.generate"
    rewrite(module, path, template="with requested(kwargs): ...", helpers={"requested": _requested})
    reroute(module, path, {"self._validate_generation_mode": _validate})


PATCHES = [Patch("speculation", GENERATION, _take_requests, ops=("decode_attention",), label="decoding")]
