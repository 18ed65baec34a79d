"""Ascend NPUs, through torch_npu's fused operators, which bring their own tracing and most of their backwards."""

import importlib.util
import sys
from functools import partial

import torch

from accel.ops.layouts import LORA_KERNEL
from accel.plugin import Backend, Kernel, Unavailable, capture_stream, hookimpl


@hookimpl
def accel_backends() -> list[Backend]:
    graphs = partial(capture_stream, lambda: torch.get_device_module("npu").NPUGraph())
    return [Backend("npu", "npu", _load, note=_note, graphs=graphs, tf32=_hf32)]


def _hf32() -> list[tuple[object, str]]:
    npu = torch.get_device_module("npu")
    return [(npu.conv, "allow_hf32"), (npu.matmul, "allow_hf32")]


def _note() -> str:
    from accel.backends.npu.chips import unlisted

    return "; ".join(
        f"{name} is an unlisted chip, so accel tries each kernel and uses those that pass their first-use check"
        for name in unlisted
    )


def _load() -> list[Kernel]:
    if not sys.modules.get("torch_npu"):
        if importlib.util.find_spec("torch_npu") is None:
            raise Unavailable("torch_npu is not installed")
        if torch.version.cuda:  # the import would abort the process, which nothing can catch
            raise Unavailable("torch_npu needs the CPU build of PyTorch, and this is a CUDA build")
    try:
        import torch_npu
    except Exception as error:
        raise Unavailable(f"torch_npu failed to import: {type(error).__name__}: {error}") from error
    if not torch_npu.npu.device_count():
        raise Unavailable("no NPU is visible")

    from accel.backends.npu import (
        attention,
        cross_entropy,
        decode_attention,
        experts,
        linear_cross_entropy,
        norm,
        rotary,
        swiglu,
    )

    return [
        *norm.KERNELS,
        *swiglu.KERNELS,
        *rotary.KERNELS,
        *attention.KERNELS,
        decode_attention.KERNEL,
        cross_entropy.KERNEL,
        linear_cross_entropy.KERNEL,
        experts.KERNEL,
        LORA_KERNEL,
    ]
