"""A config, a model and its inputs from a description, on any release of transformers."""

from typing import Any

from torch import Tensor

from accel._models._families import BY_TYPE
from accel._models._released import Description
from accel._support._runtime import require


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
