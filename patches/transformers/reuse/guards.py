"""When `reuse` falls back. A hit skips every module, and a miss runs them on only a part of the batch."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from accel._internal import allowance, capture, is_container, refusal_in, transform, trusted_base, why_not_all_tolerated
from accel.ops._digest import digest_rows
from accel.patches.transformers.attention_guards import why_any_dropout
from accel.patches.transformers.module_guards import why_not_known
from accel.plugin import Refusal, Unavailable

_NO_BUDGET = Refusal("switched off", "the budget", "for reuse is 0, or the device has no free memory")
_FOR_OTHERS = {"use_cache", "return_dict", "tokenizer", "logits_to_keep", "num_items_in_batch", "mm_token_type_ids"}
_PER_TOKEN = ("output_attentions", "output_hidden_states")


def why_not_now(device: torch.device) -> Refusal | None:
    if refusal := transform() or capture(device):
        return refusal
    if device.type != "cpu":
        api: Any = getattr(torch, device.type, None)
        if not all(hasattr(api, name) for name in ("default_stream", "mem_get_info")):
            return Refusal("absent", "the device", "does not report how much memory is free")
        if api.current_stream(device) != api.default_stream(device):
            return Refusal(
                "unsupported", "the stream", "in use is not the default stream, on which reuse stores its results"
            )
    return _why_no_digest(device) if allowance(device) else _NO_BUDGET


@functools.cache
def _why_no_digest(device: torch.device) -> Refusal | None:
    try:
        digest_rows(torch.zeros(1, 4, device=device))
    except Unavailable as error:
        return refusal_in(error, "the digest")
    return None


def why_not_reusable(model: nn.Module, but: object = None) -> Refusal | None:
    """The first also finds FSDP and ZeRO-3, where a rank that skipped a layer would leave the others waiting."""
    refusal = why_not_all_tolerated(model, "replay", but) or why_not_known(model, "reshape", but)
    return refusal or why_any_dropout(model)


def why_not_reusable_with_a_blank(tower: nn.Module) -> Refusal | None:
    """Each module is then still called once, so hooks that only fetch its weights may stay, as may checkpointing."""
    for module in tower.modules():
        only_wraps = is_container(module) or "_checkpoint_wrapped_module" in module._modules
        if not (only_wraps or trusted_base(type(module), "replay")):
            return Refusal("unsupported", type(module).__name__, "is a module class that accel does not support")
    return why_not_known(tower, "reshape", tower) or why_any_dropout(tower)


def relevant_options(config: Any, options: Mapping[str, Any], handled: Collection[str]) -> dict[str, object]:
    """The keywords of a call that an entry's key has to include. Raises `Unavailable` for one that it cannot."""
    for name in _PER_TOKEN:
        asked_for = getattr(config, name, None) if options.get(name) is None else options[name]
        if asked_for is not None and asked_for is not False:  # it may be the index of a layer
            raise Unavailable(Refusal("unsupported", name, "is set"))
    ignored = {*_FOR_OTHERS, *_PER_TOKEN, "output_router_logits", *handled}
    given = {name: value for name, value in options.items() if value is not None and name not in ignored}
    for name, value in given.items():
        if not isinstance(value, bool | int | float | str):
            raise Unavailable(
                Refusal(
                    "unsupported",
                    name,
                    "is passed to the model, and accel cannot tell how it affects each sequence or image",
                )
            )
    return given
