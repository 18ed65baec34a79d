"""PEFT's LoRA layers."""

from collections.abc import Iterator

from accel import Patch
from accel.patches.peft import lora

_OPS = ("lora_linear", "dropout_mask", "lora_down", "lora_down_grad")


def patches() -> Iterator[Patch]:
    yield Patch("lora", lora.PLAIN, lora.fuse, ops=_OPS)
    yield Patch("lora", lora.QUANTIZED, lora.fuse_4bit, ops=_OPS)
    yield Patch("linear", lora.PLAIN, lora.reroute_the_base, ops=("linear",))
