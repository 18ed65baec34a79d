"""The built-in patches. They know models and no device."""

from accel import Patch, hookimpl
from accel.patches import peft, trainers, transformers, vllm


@hookimpl
def accel_patches() -> list[Patch]:
    return [*transformers.patches(), *peft.patches(), *trainers.patches(), *vllm.patches()]
