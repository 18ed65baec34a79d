"""C++ kernels, compiled at first use for this processor and threaded by torch's thread count."""

from accel.backends.cpu.graph import capture
from accel.ops.layouts import LORA_KERNEL
from accel.plugin import Backend, Kernel, hookimpl


@hookimpl
def accel_backends() -> list[Backend]:
    return [Backend("cpu", "cpu", _load, graphs=capture)]


def _load() -> list[Kernel]:
    from accel.backends.cpu import (
        attention,
        build,
        cross_entropy,
        decode_attention,
        delta_step,
        digest,
        dropout_mask,
        experts,
        linear,
        lora_add,
        norm,
        norm_rotary,
        rotary,
        swiglu,
    )

    kernels = [*norm.KERNELS, swiglu.KERNEL, *rotary.KERNELS, *norm_rotary.KERNELS, cross_entropy.KERNEL]
    kernels += [experts.DECODING_KERNEL, experts.KERNEL, decode_attention.KERNEL, LORA_KERNEL, dropout_mask.KERNEL]
    kernels += [decode_attention.SHARED_KERNEL, *delta_step.KERNELS, *lora_add.KERNELS, digest.KERNEL]
    if build.has_native_bf16():  # PyTorch's own bf16 matmul and attention are then the faster
        return [*kernels, linear.DECODING_KERNEL]
    return [*kernels, linear.KERNEL, *attention.KERNELS]
