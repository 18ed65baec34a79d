"""Builds a user's config without storage, so that a bad setting is named before any worker has started."""

import copy
import json
import reprlib
from functools import cache
from typing import Any

import torch

from accel._models._building import new_config, new_model
from accel._models._released import Description, has_experts, resized
from accel._support._log import describe
from accel.flops._config import SIZES

_PARTS = ("text_config", "vision_config")
_TOKENS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")


def as_built(description: Description) -> Description:
    """With the sizes that it leaves to transformers filled in. Raises ValueError with the setting at fault."""
    return dict(json.loads(_as_built(json.dumps(description))))


@cache  # each suite asks
def _as_built(config_json: str) -> str:
    description = json.loads(config_json)
    if problem := _why_not(description):
        raise ValueError(f"transformers cannot build {_at_fault(description, problem)} ({problem[:150]})")
    config = new_config(copy.deepcopy(description))
    _check_what_a_step_needs(config)
    text, built = description["text_config"], config.text_config
    # The counts read the description, and their defaults are not those of transformers.
    sizes = {"head_dim": getattr(built, "head_dim", None) or built.hidden_size // built.num_attention_heads}
    if has_experts(description):
        sizes["num_experts"] = built.num_experts
        if text.get("num_experts", built.num_experts) != text.get("num_local_experts", built.num_experts):
            raise ValueError("the config's num_experts and num_local_experts differ")
        if 0 < built.num_experts < built.num_experts_per_tok:
            raise ValueError(f"the config's num_experts_per_tok exceeds its num_experts, {built.num_experts}")
    return json.dumps(description | {"text_config": text | sizes})


def _why_not(description: Description) -> str | None:
    try:
        new_config(copy.deepcopy(description))  # config classes write to the dicts that they are given
        with torch.device("meta"):
            model = new_model(resized(copy.deepcopy(description), layers=1, blocks=1))
        # Some of RoPE's settings are not read until it runs, which takes real tensors.
        rotary = type(model.model.language_model.rotary_emb)(model.config.text_config)
        rotary(torch.zeros(1), torch.zeros(3, 1, 1, dtype=torch.long))
    except Exception as error:
        return describe(error)
    return None


def _at_fault(description: Description, problem: str) -> str:
    """Takes out one setting after another, until the problem is gone. The sizes have been checked, and stay."""
    rest = copy.deepcopy(description)
    for prefix, part in [("", rest), *((f"{name}.", rest[name]) for name in _PARTS)]:
        for name in [name for name in part if name not in (*SIZES, *_PARTS, "model_type")]:
            value = part.pop(name)
            if _why_not(rest) != problem:
                return f"{prefix}{name} = {reprlib.repr(value)}"
    return "a model with these sizes"


def _check_what_a_step_needs(config: Any) -> None:
    text, vision = config.text_config, config.vision_config
    tokens = [getattr(config, name) for name in _TOKENS]
    for name, token in zip(_TOKENS, tokens, strict=True):
        if token not in range(1, text.vocab_size) or tokens.count(token) > 1:
            wanted = f"a token id that no other special token has, from 1 to {text.vocab_size - 1}"
            raise ValueError(f"the config's {name} must be {wanted}, not {reprlib.repr(token)}")
    if not (isinstance(text.attention_dropout, int | float) and 0 <= text.attention_dropout <= 1):
        raise ValueError("the config's attention_dropout must be from 0 to 1")
    if not isinstance(text.rms_norm_eps, int | float) or not text.rms_norm_eps >= 0:
        raise ValueError("the config's rms_norm_eps must be a number of at least 0")
    if not vision.num_position_embeddings:
        raise ValueError("the config's num_position_embeddings cannot be 0")
    if not all(part.return_dict for part in (config, text, vision)):
        raise ValueError("the config's return_dict must be true")
