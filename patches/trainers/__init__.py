"""Trainers that take log-probs by themselves, which `fused_loss` then reaches."""

from accel._internal import declare_dependencies
from accel.patches.trainers import (
    groups,
    llamafactory,
    ms_swift,
    ms_swift_pixels,
    ms_swift_wrappers,
    trl,
    verl,
    verl_model,
)

PATCHES = [
    *trl.PATCHES,
    *verl.PATCHES,
    *verl_model.PATCHES,
    *llamafactory.PATCHES,
    *ms_swift.PATCHES,
    *ms_swift_pixels.PATCHES,
    *ms_swift_wrappers.PATCHES,
    *groups.PATCHES,
]

declare_dependencies("verl", "tensordict", "flash_attn")
declare_dependencies("swift", "trl")
llamafactory.declare()
verl_model.declare()
