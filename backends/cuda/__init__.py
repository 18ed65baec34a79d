"""Triton kernels for NVIDIA GPUs."""

import importlib.util
from functools import partial

import torch

from accel.ops.layouts import LORA_KERNEL
from accel.plugin import Backend, Kernel, Unavailable, capture_stream, hookimpl


@hookimpl
def accel_backends() -> list[Backend]:
    graphs = partial(capture_stream, lambda: torch.cuda.CUDAGraph())
    return [Backend("cuda", "cuda", _load, graphs=graphs, tf32=_tf32)]


def _tf32() -> list[tuple[object, str]]:
    return [(torch.backends.cudnn, "allow_tf32"), (torch.backends.cuda.matmul, "allow_tf32")]


def _load() -> list[Kernel]:
    # torch_npu's `transfer_to_npu` makes torch.cuda answer for the NPU, so the build is asked first.
    if not (torch.version.cuda or torch.version.hip):
        raise Unavailable("this build of PyTorch has no CUDA")
    # Unlike is_available(), this leaves the process able to fork.
    if not torch.cuda.device_count():
        raise Unavailable("no CUDA device is visible")
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed")
    return kernels()


def kernels() -> list[Kernel]:
    from accel.backends.cuda import (
        attention,
        cross_entropy,
        decode_attention,
        delta_step,
        digest,
        dropout_mask,
        experts,
        experts_decode,
        linear_choice,
        linear_gelu,
        lora_add,
        lora_down,
        norm,
        norm_rotary,
        partial_rotary,
        rotary,
        routing_weights,
        swiglu,
    )

    return [
        *norm.KERNELS,
        swiglu.KERNEL,
        *rotary.KERNELS,
        norm_rotary.KERNEL,
        partial_rotary.KERNEL,
        *attention.kernels(),
        decode_attention.KERNEL,
        decode_attention.SHARED_KERNEL,
        *delta_step.KERNELS,
        cross_entropy.KERNEL,
        routing_weights.KERNEL,
        experts_decode.KERNEL,
        experts.KERNEL,
        LORA_KERNEL,
        *lora_add.KERNELS,
        *lora_down.KERNELS,
        *dropout_mask.KERNELS,
        *linear_choice.KERNELS,
        linear_gelu.KERNEL,
        digest.KERNEL,
    ]
