"""The released Qwen3-VL models' sizes, and what the commands need in order to run one with random weights."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from accel._models._families import BY_TYPE, FAMILIES
from accel._support._runtime import require, synchronize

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


def transformers_release() -> tuple[int, ...]:
    return tuple(map(int, require("transformers").__version__.split(".")[:2]))


def new_config(description: Description) -> Any:
    settings = dict(description)
    model_type = settings.pop("model_type")
    family = BY_TYPE[model_type]
    require(family.module)
    text = settings["text_config"] = dict(settings["text_config"])
    if family.moe:
        text.setdefault("norm_topk_prob", True)  # transformers always does so, and vLLM asks
    if not (text.get("rope_parameters") or text.get("rope_scaling")):
        mrope = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, **mrope}
    if transformers_release() < (5, 0) and "rope_parameters" in text:
        text["rope_scaling"] = dict(text.pop("rope_parameters"))
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    return require("transformers").AutoConfig.for_model(model_type, **settings)


def new_model(description: Description, **options: Any) -> Any:
    return require("transformers").AutoModelForImageTextToText.from_config(new_config(description), **options)


def token_types(ids: Tensor, image: int, video: int) -> dict[str, Tensor]:
    """The input that tells text from images and video, on the releases that take one."""
    return {"mm_token_type_ids": (ids == image) + 2 * (ids == video)} if transformers_release() >= (5, 3) else {}


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    logits: tuple[Tensor, ...]
    prefill_seconds: float
    seconds_per_token: float


def timed_generation(
    model: Any, inputs: Any, new_tokens: int, steer: Callable[[Tensor], Tensor] | None = None
) -> Generation:
    """Greedy, for one prompt. `steer` gets the scores of each step and returns those to choose by."""
    times: list[float] = []

    def clock(ids: Tensor, scores: Tensor) -> Tensor:
        synchronize(scores.device)
        times.append(time.perf_counter())
        return steer(scores) if steer else scores

    synchronize(model.device)
    start = time.perf_counter()
    output = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        do_sample=False,
        logits_processor=[clock],
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return Generation(tokens, output.logits, times[0] - start, (times[-1] - times[0]) / max(1, len(times) - 1))
