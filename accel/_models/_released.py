"""The released Qwen3-VL models' sizes, and smaller cuts of them."""

from typing import Any

from accel._models._families import BY_TYPE, FAMILIES

MODEL_TYPES = tuple(family.model_type for family in FAMILIES if family.commands)
Description = dict[str, Any]  # what a config.json holds


def _released(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, expert_mlp: int = 0) -> Description:
    small = not expert_mlp and hidden < 4096
    text = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": small,
    }
    if expert_mlp:
        text |= {"moe_intermediate_size": expert_mlp, "num_experts": 128, "num_experts_per_tok": 8}
    vision = {
        "hidden_size": 1024 if small else 1152,
        "intermediate_size": 4096 if small else 4304,
        "depth": 24 if small else 27,
        "deepstack_visual_indexes": [5, 11, 17] if small else [8, 16, 24],
        "num_heads": 16,
        "out_hidden_size": hidden,
        "in_channels": 3,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
    }
    model_type = "qwen3_vl_moe" if expert_mlp else "qwen3_vl"
    return {"model_type": model_type, "text_config": text, "vision_config": vision, "tie_word_embeddings": small}


RELEASED = {
    "Qwen3-VL-2B": _released(2048, 6144, 28, 16, 8),
    "Qwen3-VL-4B": _released(2560, 9728, 36, 32, 8),
    "Qwen3-VL-8B": _released(4096, 12288, 36, 32, 8),
    "Qwen3-VL-32B": _released(5120, 25600, 64, 64, 8),
    "Qwen3-VL-30B-A3B": _released(2048, 6144, 48, 32, 4, expert_mlp=768),
    "Qwen3-VL-235B-A22B": _released(4096, 12288, 94, 64, 4, expert_mlp=1536),
}


def has_experts(description: Description) -> bool:
    return BY_TYPE[description["model_type"]].moe


def resized(
    description: Description, *, layers: int | None = None, blocks: int | None = None, vocab: int | None = None
) -> Description:
    """A copy with other depths or a smaller vocabulary, whose last four tokens are then the special ones."""
    text, vision = dict(description["text_config"]), dict(description["vision_config"])
    description = description | {"text_config": text, "vision_config": vision}
    if layers:
        text["num_hidden_layers"] = layers
        text.pop("layer_types", None)
    if blocks:
        vision["depth"] = blocks
    # Each DeepStack level takes a vision block and feeds a text layer.
    levels = vision.get("deepstack_visual_indexes", [])
    if any(index >= vision["depth"] for index in levels) or len(levels) > text["num_hidden_layers"]:
        vision["deepstack_visual_indexes"] = list(
            range(min(len(levels), vision["depth"] - 1, text["num_hidden_layers"]))
        )
    if vocab:
        text |= {"vocab_size": vocab, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
        special = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
        description |= dict(zip(special, range(vocab - 4, vocab), strict=True))
    return description
