"""ms-swift concatenates the pixels of images and videos, whose rows differ in width under `uint8_pixels`."""

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from accel.patches.trainers.releases import MS_SWIFT
from accel.patches.transformers.vision.pixels import normalised
from accel.plugin import Patch, rewrite


def _both_normalised(tower: Any, images: Tensor, videos: Tensor) -> tuple[Tensor, Tensor]:
    return normalised(tower, images), normalised(tower, videos)


def _normalise_before_joining(path: str, tower: str, module: ModuleType) -> None:
    rewrite(
        module,
        path,
        pattern="MIXED = torch.concat([pixel_values, pixel_values_videos], dim=0)",
        template=f"pixel_values, pixel_values_videos = both({tower}, pixel_values, pixel_values_videos)\n...",
        helpers={"both": _both_normalised},
    )


_PLACES = {  # by module: the function, and its name for the vision encoder
    "swift.template.base": ("Template._get_inputs_embeds_hf", "visual"),
    "swift.model.models.qwen": ("_forward_qwen3_vl_or_qwen3_omni", "self.visual"),
}
_patch = partial(
    Patch, "uint8_pixels", tested_with=MS_SWIFT, without="a batch with both images and videos raises an error"
)
PATCHES = [_patch(module, partial(_normalise_before_joining, *place)) for module, place in _PLACES.items()]
