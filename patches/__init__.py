"""The built-in patches. They know models and no device."""

from accel.patches import deepspeed, libraries, peft, replacements, trainers, transformers, vllm
from accel.plugin import Patch, hookimpl

libraries.declare()
deepspeed.declare()


@hookimpl
def accel_patches() -> list[Patch]:
    return [*transformers.PATCHES, *replacements.PATCHES, *peft.PATCHES, *trainers.PATCHES, *vllm.PATCHES]
