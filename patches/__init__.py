"""The built-in patches. They know models and no device."""

from accel.patches import (
    compressed_tensors,
    deepspeed,
    expanded,
    libraries,
    peft,
    quantised,
    replacements,
    trainers,
    transformers,
    vllm,
)
from accel.plugin import Patch, hookimpl

libraries.declare()
deepspeed.declare()
quantised.declare()


@hookimpl
def accel_patches() -> list[Patch]:
    parts = transformers, replacements, peft, compressed_tensors, expanded, trainers, vllm
    return [patch for part in parts for patch in part.PATCHES]
