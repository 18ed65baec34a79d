"""What a draft's config.json says. z-lab and Model-Optimizer put some of it in different places."""

from dataclasses import dataclass
from typing import Any

from accel._support._runtime import require

_ARCHITECTURE = "DFlashDraftModel"
_KEYS = {"block_size", "mask_token_id", "target_layer_ids", "causal", "use_swa", "swa_window_size"}
# These would change the drafts, and no tensor's name or shape would show it.
_NEUTRAL = {"input_embedding_scale": 1, "attention_sink_bias": False, "quantization_config": None}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_STATIC_ROPE = ("default", "linear", "yarn", "llama3")


@dataclass(frozen=True)
class Attention:
    """Which keys the tokens of a block see in one layer."""

    is_causal: bool
    window: int | None


@dataclass(frozen=True)
class Settings:
    block_size: int
    """The last accepted token, and the masks behind it."""
    mask_token_id: int
    target_layer_ids: tuple[int, ...]
    num_target_layers: int
    attention: tuple[Attention, ...]


def read(written: dict[str, Any]) -> tuple[Any, Settings]:
    """The config for Qwen3's layers, and the rest. Raises `ValueError` for all that accel would not compute."""
    own = written.get("dflash_config") or {}
    if (found := written.get("architectures")) != [_ARCHITECTURE]:
        raise ValueError(f"its architectures are {found}, but only {_ARCHITECTURE} is supported (DFlash 2 is not)")
    if (found := written.get("model_type")) != "qwen3":
        raise ValueError(f"its model_type is {found!r}, but only 'qwen3' is supported")
    unknown = [f"dflash_config.{key}" for key in own.keys() - _KEYS]
    unknown += [key for key, neutral in _NEUTRAL.items() if written.get(key, neutral) != neutral]
    if unknown:
        raise ValueError(f"its config has {', '.join(sorted(unknown))}, which accel does not support")
    rope = written.get("rope_scaling") or written.get("rope_parameters") or {}
    if (found := rope.get("rope_type", rope.get("type", "default"))) not in _STATIC_ROPE:
        raise ValueError(f"its rope_type is {found!r}, but only {', '.join(_STATIC_ROPE)} are supported")
    if (theta := rope.get("rope_theta") or written.get("rope_theta")) is None:
        raise ValueError("its config lacks rope_theta")

    # All releases of transformers read this spelling.
    plain = {key: value for key, value in written.items() if key != "rope_parameters"}
    plain |= {"rope_theta": theta, "rope_scaling": None if found == "default" else dict(rope)}
    config, values = require("transformers").Qwen3Config(**plain), written | own
    layers = _integer("num_target_layers", values.get("num_target_layers"), 1)
    if not (isinstance(ids := values.get("target_layer_ids"), list) and ids):
        raise ValueError("its config lacks a list of target_layer_ids")
    return config, Settings(
        block_size=_integer("block_size", values.get("block_size"), 2),
        mask_token_id=_integer("mask_token_id", values.get("mask_token_id"), 0, config.vocab_size),
        target_layer_ids=tuple(_integer("target_layer_ids", each, 0, layers) for each in ids),
        num_target_layers=layers,
        attention=_attention(config, own, written.get("is_causal")),
    )


def _integer(name: str, value: object, least: int, limit: int | None = None) -> int:
    if value is None:
        raise ValueError(f"its config lacks {name}")
    if type(value) is not int or value < least or (limit is not None and value >= limit):
        allowed = f"of at least {least}" if limit is None else f"from {least} to {limit - 1}"
        raise ValueError(f"its {name} has {value!r}, which is not an integer {allowed}")
    return value


def _attention(config: Any, own: dict[str, Any], is_causal: bool | None) -> tuple[Attention, ...]:
    """Unless the config says otherwise, the layers that it lists as sliding are causal, and the others are not."""
    kinds = config.layer_types
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        raise ValueError(f"its layer_types have {min(unknown)}, which accel does not support")
    is_causal = own.get("causal") if is_causal is None else is_causal
    all_slide = own.get("use_swa") and _SLIDING not in kinds
    window = None
    if all_slide or _SLIDING in kinds:
        window = own.get("swa_window_size", config.sliding_window)
        window = _integer("sliding_window (under use_sliding_window)", window, 1)
    return tuple(
        Attention(
            kind == _SLIDING if is_causal is None else is_causal, window if all_slide or kind == _SLIDING else None
        )
        for kind in kinds
    )
