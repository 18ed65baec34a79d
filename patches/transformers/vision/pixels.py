"""Under `uint8_pixels`, the vision encoder normalises the processor's bytes just before it embeds them.

This can go once transformers normalises on the device itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from accel._internal import FAMILIES, decode_pixels, has_encoded_width, note_run
from accel.patches.transformers.modeling import Modeling, for_family
from accel.plugin import Patch, rewrite, splice, why_not_tolerated


def _is_encoded(tower: Any, pixels: object) -> bool:
    config = tower.config
    return isinstance(pixels, Tensor) and has_encoded_width(pixels, config.temporal_patch_size, config.patch_size)


def normalised(tower: Any, pixels: Tensor) -> Tensor:
    """Stock's floats are returned as they are."""
    if not _is_encoded(tower, pixels):
        return pixels
    note_run("uint8_pixels")
    return decode_pixels(pixels, tower.config.temporal_patch_size, tower.config.patch_size, tower.dtype)


def _normalise_before_embedding(model: Modeling) -> None:
    rewrite(
        model.module,
        model.forward("tower"),
        pattern="X = self.patch_embed(X)",
        template="X = normalised(self, X)\n...",
        helpers={"normalised": normalised},
    )


def _keep_the_bytes(medium: str, model: Modeling) -> None:
    """Stock's cast would widen them, and hide an earlier cast to a narrower float."""
    splice(
        model.module,
        f"{model.name('body')}.get_{medium}_features",
        pattern="PIXELS = PIXELS.type(self.visual.dtype)",
        guard="is_encoded(self.visual, PIXELS)",
        fused="PIXELS = for_the_tower(self.visual, PIXELS)",
        helpers={"is_encoded": _is_encoded, "for_the_tower": _for_the_tower},
        optional=True,  # some families hand their videos to the method for images
    )


def _for_the_tower(tower: Any, pixels: Tensor) -> Tensor:
    """A hook or wrapper on it may read the pixels, so it gets stock's."""
    return normalised(tower, pixels) if why_not_tolerated(tower, "reshape") else pixels


_SPLICERS: list[Callable[[Modeling], None]] = [
    _normalise_before_embedding,
    partial(_keep_the_bytes, "image"),
    partial(_keep_the_bytes, "video"),
]
PATCHES = [
    Patch("uint8_pixels", family.module, for_family(family, splicer), opt_in=True)
    for family in FAMILIES
    if family.vision
    for splicer in _SPLICERS
]
