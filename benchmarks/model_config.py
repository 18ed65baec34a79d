"""Check a user's config.json, so that a mistake is named before a worker has started."""

from accel import flops
from accel._models._released import Description, has_experts
from accel.flops._config import SIZES, get

# What the suites read beyond what `flops.count` does, or need to be above 0.
_TEXT = ["num_hidden_layers", "num_key_value_heads"]
_DENSE, _EXPERTS = ["intermediate_size"], ["moe_intermediate_size", "num_experts_per_tok"]
_VISION = ["depth", "num_heads", "intermediate_size"]


def checked(config: Description) -> Description:
    """With each size as an integer. Raises ValueError for sizes that no model can have."""
    flops.count(config, [1])
    text = _sizes(config["text_config"], _TEXT + (_EXPERTS if has_experts(config) else _DENSE))
    vision = _sizes(config["vision_config"], _VISION)
    for part, whole, divisor in [
        (text, "num_attention_heads", "num_key_value_heads"),
        (vision, "hidden_size", "num_heads"),
    ]:
        if part[whole] % part[divisor]:
            raise ValueError(f"the config's {whole}, {part[whole]}, is no multiple of its {divisor}, {part[divisor]}")
    return config | {"text_config": text, "vision_config": vision}


def _sizes(part: Description, needed: list[str]) -> Description:
    for name in needed:
        if not get(part, name):
            raise ValueError(f"the config's {name} cannot be 0")
    return part | {name: get(part, name, None) for name in SIZES if name in part}
