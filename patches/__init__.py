"""The built-in patches. They know models and no device."""

from collections.abc import Iterator
from functools import partial

from accel import Patch, hookimpl
from accel.patches import text_layer, vision_tower, vllm
from accel.patches.families import FAMILIES

_PATCHES = [
    ("text_norm", text_layer.fuse_norm, "rms_norm"),
    ("text_mlp", text_layer.fuse_mlp, "swiglu"),
    ("text_rotary", text_layer.fuse_rotary, "rotary_qk"),
    ("vision_rotary", vision_tower.fuse_rotary, "rotary_qk"),
]


@hookimpl
def accel_patches() -> Iterator[Patch]:
    for family in FAMILIES:
        for name, fuse, op in _PATCHES:
            yield Patch(name, family.module, partial(fuse, family), ops=(op,))
    yield from vllm.patches()
