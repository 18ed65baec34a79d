"""PyTorch's own variable-length FlashAttention, which needs no other package."""

import functools
import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel import Kernel
from accel._dispatching._op import OPS


@functools.cache
def _varlen_attn() -> Callable[..., Tensor] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn if {"scale", "window_size"} <= inspect.signature(varlen_attn).parameters.keys() else None  # type: ignore[return-value]


def _forward(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], scale: float, causal: bool
) -> Tensor:
    varlen_attn = _varlen_attn()
    if not (varlen_attn and torch.backends.cuda.flash_sdp_enabled()):  # as under `sdpa_kernel(MATH)`
        return OPS["varlen_attention"].reference(q, k, v, offsets, lengths, scale, causal)  # type: ignore[no-any-return]
    options = {}
    if q.shape[1] != k.shape[1]:
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:
            options["enable_gqa"] = True
        else:
            k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    q, k, v = (t if _is_aligned(t) else t.clone(memory_format=torch.contiguous_format) for t in (q, k, v))
    offsets, longest, window = offsets.to(torch.int32).contiguous(), max(lengths), (-1, 0 if causal else -1)
    return varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=window, **options)


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and all(x.stride()) and not any(n % 8 for n in (*x.stride()[:2], x.storage_offset()))


def _refuses(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: Sequence[int], *_: object) -> str | None:
    if not _varlen_attn():
        return "it needs PyTorch 2.11"
    if q.dtype == torch.float32:
        return "FlashAttention takes bf16 and fp16"
    if q.shape[2] % 8 or q.shape[2] > 128 or min(lengths) == 0:
        return "it takes heads of up to 128, in multiples of 8, and no empty sequence"
    if q.is_cuda and torch.cuda.get_device_capability(q.device) < (8, 0):
        return "FlashAttention needs Ampere or later"
    return None


KERNEL = Kernel("varlen_attention", _forward, refuses=_refuses, composite=True)
